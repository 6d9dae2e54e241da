"""Exported programs and ONNX sessions, as modules that take only the sizes that they declare."""

import copy
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from outsize.errors import ArgumentError
from outsize.torch_private import guards_of, pytree, schema_of, set_guards
from outsize.volumes.operators.calls import PADDING

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_ADVICE = (
    "Run it on patches of its size, with patch= or --patch, or export it with free sizes, as in "
    "dynamic_shapes=[{2: Dim.AUTO, 3: Dim.AUTO, 4: Dim.AUTO}]."
)
_ON_STRIDES = re.compile(r"\(*(torch\.sym_)?max\(1, .*%.* [=!]= .*size\(\)")
"""A guard that says whether a crop of a padded tensor is contiguous, which no tile depends on.

Without `max`, a guard of that form may come from a branch in the model, and so must stay.
"""


class Exported(nn.Module):
    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        names = program.graph_signature.user_inputs
        nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
        self.examples = [node.meta.get("val") for node in nodes if node.name in names]
        self._ranges, self._structure = program.range_constraints, program.call_spec.in_spec
        program = copy.copy(program)
        set_guards(program, [one for one in guards_of(program) if not _ON_STRIDES.match(one)])
        # Not a submodule, since its mode was fixed when it was exported.
        self._module = [program.module()]
        self.weights = nn.ParameterList(self._module[0].parameters())
        if any(map(_trains, program.graph.nodes)):
            warnings.warn(
                "the model was exported in training mode, and its dropout or batch norm stays so. "
                "Call model.eval() before exporting it.",
                stacklevel=2,
            )

    def forward(self, *volumes: Tensor) -> Any:
        if len(volumes) != self._structure.num_leaves:
            raise ArgumentError(
                f"the model takes {self._structure.num_leaves} inputs, but got {len(volumes)}."
            )
        for volume, example in zip(volumes, self.examples, strict=True):
            self._check(volume, example)
        args, kwargs = pytree.tree_unflatten(volumes, self._structure)
        try:
            # `forward` holds torch's guards, which know how the sizes must relate.
            return self._module[0].forward(*args, **kwargs)
        except AssertionError as error:
            shapes = " and ".join(str(list(volume.shape)) for volume in volumes)
            raise ArgumentError(
                f"the model was not exported for {shapes} ({error}). {PADDING}"
            ) from None

    def _check(self, volume: Tensor, example: Tensor) -> None:
        allowed = [self._bounds(size) for size in example.shape]
        sizes = zip(volume.shape, allowed, strict=False)
        if volume.ndim != example.ndim or not all(low <= n <= high for n, (low, high) in sizes):
            declared = ", ".join(_spell(*bounds) for bounds in allowed)
            raise ArgumentError(
                f"the model was exported for [{declared}], but the input is {list(volume.shape)}. "
                + _ADVICE
            )

    def _bounds(self, size: int | torch.SymInt) -> tuple[float, float]:
        if isinstance(size, int):
            return size, size
        bounds = self._ranges.get(size.node.expr)
        if bounds is None:
            return 1, float("inf")
        # Export assumes 2 or more of every free size, but holds for 1 too.
        return float(bounds.lower) if bounds.lower > 2 else 1, float(bounds.upper)


class Onnx(nn.Module):
    """An `onnxruntime.InferenceSession`, which runs where its providers say."""

    def __init__(self, session: Any) -> None:
        super().__init__()
        self._session, self.inputs = session, session.get_inputs()

    def forward(self, *volumes: Tensor) -> Tensor | tuple[Tensor, ...]:
        if len(volumes) != len(self.inputs):
            raise ArgumentError(
                f"the model takes {len(self.inputs)} inputs, but got {len(volumes)}."
            )
        feed = {}
        for node, volume in zip(self.inputs, volumes, strict=True):
            sizes = zip(node.shape, volume.shape, strict=False)
            fixed = any(isinstance(size, int) and size != given for size, given in sizes)
            if fixed or len(node.shape) not in (0, volume.ndim):
                raise ArgumentError(
                    f"the model was exported for {node.shape}, but a patch is {[*volume.shape]}."
                )
            name = node.type.removeprefix("tensor(").removesuffix(")")
            feed[node.name] = volume.cpu().numpy().astype(_NUMPY_NAMES.get(name, name), copy=False)
        results = tuple(map(torch.from_numpy, self._session.run(None, feed)))
        return results if len(results) > 1 else results[0]


def _trains(node: torch.fx.Node) -> bool:
    names = [one.name for one in getattr(schema_of(node.target), "arguments", ())]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    if given.get("running_mean") is not None:
        return bool(given.get("training") or given.get("use_input_stats"))
    return bool(given.get("train") and given.get("p"))


def _spell(low: float, high: float) -> str:
    if high == float("inf"):
        return "any" if low == 1 else f"{low:.0f} or more"
    return f"{low:.0f}" if low == high else f"{low:.0f} to {high:.0f}"
