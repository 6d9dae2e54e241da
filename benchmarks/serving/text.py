"""A pretrained text classifier from raw strings, against Triton. Every answer is checked.

The model takes far longer than a client does, so the clients are plain threads.
"""

import contextlib
import itertools
import json
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.serving import load, servers

NAME, ROUNDS = "text", 5
# The connections, and the requests in a turn.
TURNS = {16: 128, 1: 24}
PORTS = (
    'input [{ name: "text" data_type: TYPE_STRING dims: [1] }] '
    'output [{ name: "label" data_type: TYPE_STRING dims: [1] }, '
    '{ name: "probabilities" data_type: TYPE_FP32 dims: [2] }]'
)


def text(folder: Path) -> Iterator[tuple[str, str, str]]:
    from examples.pretrained import Text, own_answer  # The other cases do without transformers.

    task, theirs = Text(), folder / "repository" / NAME / "1"
    answers = {sample: own_answer(task, sample) for sample in task.SAMPLES}
    task.save(folder / NAME / "1")
    task.model.save_pretrained(theirs)
    shutil.copy(folder / NAME / "1/tokenizer.json", theirs)
    servers.add_to_triton(theirs.parent, "triton_text.py", PORTS)
    results = defaultdict(list)
    with (
        servers.outsize(folder, (NAME,), threads=0) as ours,
        servers.triton_on(theirs.parents[1]) as triton,
    ):
        # Triton puts the batch's axis before a request's own.
        contenders = [("Outsize", ours, [1]), ("Triton", triton, [1, 1])]
        for _, server, shape in contenders:  # Past our first checks of batches, too.
            _ask(server, shape, answers, 16, 160)
        for turn, (connections, count) in itertools.product(range(ROUNDS), TURNS.items()):
            for name, server, shape in contenders[:: -1 if turn % 2 else 1]:
                speed = _ask(server, shape, answers, connections, count)
                results[name, connections].append(speed[connections == 1])
    for connections in TURNS:
        form = "median {:.1f} ms" if connections == 1 else "{:,.1f} a second"
        figures = results["Outsize", connections], results["Triton", connections]
        ratios = [a / b for a, b in zip(*figures, strict=True)]
        own, other = (form.format(statistics.median(each)) for each in figures)
        spread = f"rounds {min(ratios):.2f} to {max(ratios):.2f}"
        measure = f"DistilBERT from text, {connections} connection{'s' * (connections > 1)}"
        yield measure, own, f"{statistics.median(ratios):.2f}× Triton ({other}; {spread})"


def _ask(
    server: servers.Server, shape: list[int], answers: dict, connections: int, count: int
) -> load.Speed:
    def client(first: int) -> list[float]:
        seconds, turns = [], range(first, first + count // connections)
        with contextlib.closing(load.connect(server)) as connection:
            for sample in (list(answers)[turn % len(answers)] for turn in turns):
                tensor = {"name": "text", "datatype": "BYTES", "shape": shape, "data": [sample]}
                body, start = json.dumps({"inputs": [tensor]}).encode(), time.perf_counter()
                connection.request("POST", f"/v2/models/{NAME}/infer", body)
                outputs = {o["name"]: o for o in json.load(connection.getresponse())["outputs"]}
                seconds.append(time.perf_counter() - start)
                assert np.allclose(outputs["probabilities"]["data"], answers[sample], atol=1e-4)
        return seconds

    with ThreadPoolExecutor(connections) as pool:
        start = time.perf_counter()
        seconds = list(itertools.chain(*pool.map(client, range(connections))))
    return load.Speed(count / (time.perf_counter() - start), statistics.median(seconds) * 1e3)
