"""The built-in DLRM on Criteo's columns, a perceptron, and their twins in onnxruntime."""

import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize import bundles
from outsize.bundles.tensors import read_weights

NUMERIC = [f"i{number}" for number in range(13)]
CATEGORICAL = [f"c{number}" for number in range(26)]


def criteo_file() -> Path:
    if not (folder := os.environ.get("OUTSIZE_TEST_DATA")):
        sys.exit("set OUTSIZE_TEST_DATA to the folder of data sets that CONTRIBUTING.md describes.")
    return Path(folder) / "criteo/train.tsv"


def raw_columns(rows: int) -> dict[str, list[Any]]:
    """As JSON would give them: texts, numbers and None."""
    lines = criteo_file().read_text().splitlines()[:rows]
    _, *cells = zip(*(line.split("\t") for line in lines), strict=True)
    numbers = [[float(cell) if cell else None for cell in column] for column in cells[:13]]
    return dict(zip(NUMERIC + CATEGORICAL, [*numbers, *map(list, cells[13:])], strict=True))


def train_dlrm(base: Path) -> bundles.Bundle:
    command = [sys.executable, "-m", "outsize", "train", criteo_file(), "--out", base]
    command += ["--columns", ",".join(["label", *NUMERIC, *CATEGORICAL]), "--label", "label"]
    command += ["--numeric", ",".join(NUMERIC), "--categorical", ",".join(CATEGORICAL)]
    subprocess.run([*command, "--model", "dlrm", "--epochs", "1"], check=True, capture_output=True)
    return bundles.load(base)


class Twin(nn.Module):
    """The bundle's own graph, with one gather of ready row numbers for each kind of table."""

    def __init__(self, bundle: bundles.Bundle) -> None:
        super().__init__()
        self._encoding = bundle.encoding
        state, self.graph = read_weights(bundle.path), bundle.program.exported.module()
        self.keys = [state[f"factors.embedding_bags.{name}.keys"] for name in CATEGORICAL]
        nodes, (ids, _) = (
            list(self.graph.graph.nodes),
            self.graph.graph.find_nodes(op="placeholder"),
        )
        stacks = (node for node in nodes if node.target is torch.ops.aten.stack.default)
        for kind, stack in zip(("biases", "factors"), stacks, strict=True):
            parts = [state[f"{kind}.embedding_bags.{name}.weight"] for name in CATEGORICAL]
            orders = [state[f"{kind}.embedding_bags.{name}.keys"].argsort() for name in CATEGORICAL]
            rows = [part[order] for part, order in zip(parts, orders, strict=True)]
            self.graph.register_buffer(f"all_{kind}", torch.cat([*rows, 0 * rows[0][:1]]))
            with self.graph.graph.inserting_before(stack):
                arguments = self.graph.graph.get_attr(f"all_{kind}"), ids
                found = self.graph.graph.call_function(torch.ops.aten.embedding.default, arguments)
            stack.replace_all_uses_with(found)
        for node in nodes:  # In the forms that ONNX has, and runs fastest.
            if node.target is torch.ops.aten.mT.default:
                node.target, node.args = torch.transpose, (*node.args, 1, 2)
            elif node.target is torch.ops.aten.gather.default:
                node.target, node.args = torch.index_select, (*node.args[:2], node.args[2].args[0])
        for node in reversed(list(self.graph.graph.nodes)):
            if not node.users and node.op not in ("output", "placeholder"):
                self.graph.graph.erase_node(node)
        self.graph.recompile()

    def ready(self, raw: dict[str, list[Any]]) -> dict[str, Tensor]:
        """Row numbers. The last row, of zeros, is for a key that the model has not seen."""
        categorical, numeric = self._encoding.encode(raw).values()
        columns, first = [], 0
        for keys, asked in zip(self.keys, categorical.T.contiguous(), strict=True):
            places = torch.searchsorted(known := keys.sort().values, asked).clamp(max=len(keys) - 1)
            columns.append(torch.where(known[places] == asked, places + first, -1))
            first += len(keys)
        return {"ids": torch.stack(columns, 1) % (first + 1), "numeric": numeric}

    def export(self, path: Path) -> None:
        example = self.ready(raw_columns(2))
        to_onnx(self, example.values(), list(example), path)

    def train(self, mode: bool = True) -> "Twin":
        return self  # The graph's mode is fixed.

    def forward(self, ids: Tensor, numeric: Tensor) -> Tensor:
        return self.graph.forward(ids, numeric)["prediction"]


def to_onnx(model: nn.Module, example: Sequence[Tensor], names: Sequence[str], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {name: {0: "rows"} for name in names}
        options = {"input_names": names, "output_names": ["y"], "dynamic_axes": axes}
        torch.onnx.export(model, tuple(example), path, dynamo=False, **options)


def session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
