"""Print a Markdown table. Both sides have one thread, and take turns in one process."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.answers import twins
from benchmarks.tables.timing import interleave
from outsize.serve.formats import pytorch
from outsize.serve.servable import DEFAULT_SIGNATURE
from outsize.serve.settings import Loading


def compare(measure: str, ours: Callable[[], object], theirs: Callable[[], object]) -> str:
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-4, atol=1e-5)
    seconds = interleave({"ours": lambda _: ours(), "theirs": lambda _: theirs()}, 30, 12)
    times = " | ".join(f"{each * 1e6:,.0f} µs" for each in seconds.values())
    return f"| {measure} | {times} | {seconds['ours'] / seconds['theirs']:.2f}× |"


def dlrm(folder: Path) -> Iterator[str]:
    bundle = twins.train_dlrm(folder / "dlrm")
    twin = twins.Twin(bundle)
    twin.export(folder / "twin.onnx")
    session = twins.session(folder / "twin.onnx")
    for rows in (1, 500):
        columns = twins.raw_columns(rows)
        arrays = {name: tensor.numpy() for name, tensor in twin.ready(columns).items()}
        yield compare(
            f"`predict` of `dlrm`, {rows} raw",
            lambda columns=columns: bundle.predict(columns)["prediction"],
            lambda arrays=arrays: session.run(None, arrays)[0],
        )


def perceptron(folder: Path) -> Iterator[str]:
    """What a server's process does with a batch."""
    layers = [part for _ in range(2) for part in (nn.Linear(1024, 1024), nn.ReLU())]
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), *layers, nn.Linear(1024, 10)).eval()
    example = (torch.randn(2, 64),)
    program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, folder / "model.pt2")
    (servable := pytorch.load(folder, Loading(threads=1))).warm()
    twins.to_onnx(model, example, ["input"], folder / "twin.onnx")
    session = twins.session(folder / "twin.onnx")
    for rows in (1, 8, 12, 16, 24, 32, 256):
        arrays = {"input": torch.randn(rows, 64).numpy()}
        yield compare(
            f"A perceptron as `.pt2`, {rows} at once",
            lambda a=arrays: servable.predict(DEFAULT_SIGNATURE, a, ("output_0",))["output_0"],
            lambda a=arrays: session.run(None, a)[0],
        )


def main() -> None:
    cases = {"dlrm": dlrm, "perceptron": perceptron}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    names = parser.parse_args().cases or list(cases)
    if unknown := set(names) - set(cases):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Rows | Outsize | onnxruntime | Our time over its |\n|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for line in cases[name](Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
