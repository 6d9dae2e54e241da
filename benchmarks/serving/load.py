"""Closed-loop load from wrk and h2load. Each request is one row, and half go to each model."""

import contextlib
import http.client
import json
import math
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import grpc

from benchmarks.serving.servers import Server
from examples.concurrent_models import HOST, MODELS
from outsize.serve.schema import message_class

TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 1]}
INFER = "/v2/models/{}/infer", json.dumps({"inputs": [TENSOR | {"data": [1.0]}]})
PREDICT = "/v1/models/{}:predict", json.dumps({"instances": [[1.0]]})
_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_HEADERS = {"Content-Type": "application/json"}
_SCRIPT = """
local requests, turn = {}, 0
function init()
  for i, path in ipairs({%s}) do
    requests[i] = wrk.format("POST", path, {["Content-Type"] = "application/json"}, [==[%s]==])
  end
end
function request() turn = turn + 1 return requests[turn %% #requests + 1] end
function done(summary, latency)
  local e = summary.errors
  print("result", summary.requests / summary.duration * 1e6, latency:percentile(50),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Speed(NamedTuple):
    per_second: float
    median_ms: float


def check_answers(server: Server, answers: dict[str, float]) -> None:
    for name, wanted in answers.items():
        with contextlib.closing(connect(server)) as client:
            over_rest = post(client, name)["outputs"][0]["data"][0]
        reply = message_class("inference.ModelInferResponse").FromString(_call(server, name))
        (over_grpc,) = struct.unpack("<f", reply.raw_output_contents[0])
        assert all(math.isclose(got, wanted, rel_tol=1e-4) for got in (over_rest, over_grpc))


def connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(HOST, server.rest, timeout=60)


def post(client: http.client.HTTPConnection, model: str) -> dict:
    client.request("POST", INFER[0].format(model), INFER[1].encode(), _HEADERS)
    reply = client.getresponse()
    assert reply.status == 200, reply.read()
    return json.load(reply)


def over_rest(server: Server, connections: int, seconds: int, route=INFER) -> Speed:
    paths = ", ".join(f'"{route[0].format(name)}"' for name in MODELS)
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(_SCRIPT % (paths, route[1]), file=script, flush=True)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-s", script.name]
        output = subprocess.check_output([*command, f"http://{HOST}:{server.rest}"], text=True)
    rate, median, errors = map(float, output.split("result")[-1].split())
    assert not errors, output
    return Speed(rate, median / 1000)


def over_grpc(server: Server, connections: int, seconds: int) -> Speed:
    """Runs are counted, not timed: MLServer stops answering after calls that a client abandons."""
    trial = _grpc_calls(server, connections, 512)
    return _grpc_calls(server, connections, int(trial.per_second * seconds))


def _grpc_calls(server: Server, connections: int, count: int) -> Speed:
    """A gRPC request names its model in its body, so each model gets a generator of its own."""
    names, runs, starts, microseconds = MODELS[:connections], [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            body, log, request = Path(scratch, name), Path(scratch, f"{name}.log"), _request(name)
            body.write_bytes(struct.pack(">BI", 0, len(request)) + request)
            command = ["h2load", f"-c{connections // len(names)}", f"-n{count // len(names)}"]
            command += ["-d", body]
            command += ["-Hcontent-type: application/grpc", "-Hte: trailers", f"--log-file={log}"]
            command.append(f"http://{HOST}:{server.grpc}{_METHOD}")
            runs.append((name, log, subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
        outputs = [process.communicate(timeout=60)[0] for *_, process in runs]
        for (name, log, _), output in zip(runs, outputs, strict=True):
            calls = [line.split() for line in log.read_text().splitlines()]
            starts += [int(call[0]) for call in calls]
            times = [int(call[2]) for call in calls]
            # A gRPC error has status 200 too, but no data.
            data = int(re.search(r"\((\d+)\) data", output)[1])
            assert data >= len(times) * (len(_call(server, name)) + 5) > 0, output
            microseconds += times
    seconds = (max(map(sum, zip(starts, microseconds, strict=True))) - min(starts)) / 1e6
    return Speed(len(microseconds) / seconds, sorted(microseconds)[len(microseconds) // 2] / 1000)


def _request(model: str) -> bytes:
    return message_class("inference.ModelInferRequest")(
        model_name=model, inputs=[TENSOR], raw_input_contents=[struct.pack("<f", 1)]
    ).SerializeToString()


def _call(server: Server, model: str) -> bytes:
    with grpc.insecure_channel(f"{HOST}:{server.grpc}") as channel:
        return channel.unary_unary(_METHOD)(_request(model), timeout=60)
