"""Serve 500 small ONNX models: all loaded, and on demand under a memory limit.

python -m benchmarks.serving.many [MODELS]
"""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

WIDTH, CLIENTS, REQUESTS, LIMIT = 256, 4, 5000, "1GiB"


def save_models(folder: Path, count: int) -> None:
    """Model n multiplies by n, with a matrix of 256 KiB."""
    x, y = (helper.make_tensor_value_info(name, 1, ["rows", WIDTH]) for name in "xy")
    for n in range(count):
        weights = onnx.numpy_helper.from_array(np.eye(WIDTH, dtype="f") * n, "w")
        graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "g", [x], [y], [weights])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        (version := folder / f"m{n}" / "1").mkdir(parents=True)
        onnx.save(model, version / "model.onnx")
        config = 'backend: "onnxruntime" max_batch_size: 8 dynamic_batching {}'
        (version.parent / "config.pbtxt").write_text(config)


def call(port: int, path: str, body: object = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET" if body is None else "POST", path, body and json.dumps(body))
        reply = client.getresponse()
        return reply.status, reply.read()


def ask(port: int, n: int) -> float:
    started = time.perf_counter()
    status, reply = call(port, f"/v1/models/m{n}:predict", {"instances": [[1] * WIDTH]})
    seconds = time.perf_counter() - started
    assert (status, json.loads(reply)) == (200, {"predictions": [[n] * WIDTH]}), reply[:200]
    return seconds


def memory(pid: int) -> int:
    """Of a process and all below it, with shared pages counted once."""
    total = 0
    with contextlib.suppress(OSError, IndexError):
        total = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return (total << 10) + sum(memory(int(child)) for child in children)
    return total << 10


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(folder: Path, count: int, *flags: str) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "outsize", "serve", f"--model_repository={folder}", *flags]
    started = time.monotonic()
    server = subprocess.Popen(
        [*command, "--port=0", f"--rest_api_port={port}"], stderr=subprocess.DEVNULL
    )
    try:
        while True:
            assert server.poll() is None, "the server has ended"
            assert time.monotonic() < started + 300, "the server has not become ready"
            with contextlib.suppress(OSError):
                if call(port, "/v2/health/ready")[0] == 200:
                    break
            time.sleep(0.1)
        ready = time.monotonic() - started
        first = [ask(port, n) for n in range(count)]
        popularity = 1 / np.arange(1, count + 1)
        picks = np.random.default_rng(0).choice(count, REQUESTS, p=popularity / popularity.sum())
        times, peak = [], memory(server.pid)
        with ThreadPoolExecutor(CLIENTS) as pool:
            for part in np.array_split(picks, 5):
                times += pool.map(lambda n: ask(port, int(n)), part)
                peak = max(peak, memory(server.pid))
        loaded = json.loads(call(port, "/v2/repository/index", {"ready": True})[1])
        before = cpu_seconds(server.pid)
        time.sleep(5)
        return {
            "Ready after": f"{ready:.1f} s",
            "Models loaded": str(len(loaded)),
            "Memory of all processes": f"{peak / 2**30:.2f} GiB",
            "A model's first request, median": f"{np.median(first) * 1000:.1f} ms",
            "Later requests, median": f"{np.median(times) * 1000:.1f} ms",
            "Later requests, 99th percentile": f"{np.percentile(times, 99) * 1000:.0f} ms",
            "Front process when idle": f"{(cpu_seconds(server.pid) - before) / 5:.0%} of a core",
        }
    finally:
        server.terminate()
        server.wait(120)


def main(count: int = 500) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder), count)
        whole = measure(Path(folder), count)
        limited = measure(Path(folder), count, f"--max_model_memory={LIMIT}")
    print(f"| {count} models | All loaded | `--max_model_memory={LIMIT}` |\n|---|---|---|")
    for name in whole:
        print(f"| {name} | {whole[name]} | {limited[name]} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
