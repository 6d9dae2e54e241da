"""The built-in DLRM from a row of raw values, against Triton with its twin and ready ids."""

import contextlib
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.answers import twins
from benchmarks.serving import load, servers

NAME, ROUNDS = "dlrm", 7
PORTS = (
    'input [{ name: "ids" data_type: TYPE_INT64 dims: [26] }, '
    '{ name: "numeric" data_type: TYPE_FP32 dims: [13] }] '
    'output [{ name: "y" data_type: TYPE_FP32 dims: [1] }]'
)


def dlrm(folder: Path) -> Iterator[tuple[str, str, str]]:
    twin = twins.Twin(bundle := twins.train_dlrm(folder / NAME))
    (theirs := folder / "repository" / NAME / "1").mkdir(parents=True)
    twin.export(theirs / "twin.onnx")
    servers.add_to_triton(theirs.parent, "triton_twin.py", PORTS)
    row = twins.raw_columns(1)
    tensors = [
        {"name": name, "datatype": kind, "shape": [*tensor.shape], "data": tensor[0].tolist()}
        for (name, tensor), kind in zip(twin.ready(row).items(), ("INT64", "FP32"), strict=True)
    ]
    instance = {name: cells[0] for name, cells in row.items()}
    routes = {
        "Outsize": (f"/v1/models/{NAME}:predict", json.dumps({"instances": [instance]})),
        "Triton": (f"/v2/models/{NAME}/infer", json.dumps({"inputs": tensors})),
    }
    rates: dict[str, list[float]] = {name: [] for name in routes}
    with servers.outsize(folder, (NAME,)) as ours, servers.triton_on(theirs.parents[1]) as triton:
        running = {"Outsize": ours, "Triton": triton}
        answers = [
            _ask(ours, routes["Outsize"])["predictions"][0],
            _ask(triton, routes["Triton"])["outputs"][0]["data"][0],
        ]
        wanted = bundle.predict(row)["prediction"][0]
        assert all(math.isclose(answer, wanted, rel_tol=1e-4) for answer in answers)
        for turn in range(ROUNDS + 1):
            for name in list(running)[:: -1 if turn % 2 else 1]:
                rates[name].append(load.over_rest(running[name], 64, 2, routes[name]).per_second)
    own, other = (each[1:] for each in rates.values())  # The first turn warms up.
    ratios = [a / b for a, b in zip(own, other, strict=True)]
    spread = f"rounds {min(ratios):.2f} to {max(ratios):.2f}"
    yield (
        "`dlrm` from raw values, 64 connections",
        f"{statistics.median(own):,.0f} a second",
        f"{statistics.median(ratios):.2f}× Triton "
        f"({statistics.median(other):,.0f} a second; {spread})",
    )


def _ask(server: servers.Server, route: tuple[str, str]) -> dict:
    with contextlib.closing(load.connect(server)) as client:
        client.request("POST", route[0], route[1].encode())
        return json.load(client.getresponse())
