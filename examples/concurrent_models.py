"""Three models, 64 clients and 20 version swaps: does every answer belong to its request?

Every request has an input of its own, and every version has weights of its own. The clients use
both protocols over both REST and gRPC, and check each answer against float64. Two models take a
number. The third takes JPEG bytes, and runs two networks in turn. With `--gpu`, all share GPU 0,
which is where TensorFlow Serving mixed up their answers.
"""

import argparse
import asyncio
import base64
import contextlib
import http.client
import io
import itertools
import json
import math
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import torch
from PIL import Image

from outsize import bundles
from outsize.serve.schema import message_class  # Saves installing the protocols' own clients.

HOST, CLIENTS, MODELS = "127.0.0.1", 64, ("left", "right")
PHOTOS, IMAGES = "photos", 251
SERVED = (*MODELS, PHOTOS)
CONFIG = """model_config_list {
  config { name: "left" base_path: "left" batching_parameters { max_batch_size { value: 64 } } }
  config {
    name: "right" base_path: "right"
    batching_parameters { max_batch_size { value: 16 } batch_timeout_micros { value: 500 } }
  }
  config { name: "photos" base_path: "photos" batching_parameters { max_batch_size { value: 8 } } }
}"""


class Chain(torch.nn.Module):
    """1 → 1024 → 1024 → 1024 → 1, with random weights that multiply the input by about `gain`."""

    def __init__(self, gain: float) -> None:
        super().__init__()
        shapes = itertools.pairwise((1, 1024, 1024, 1024, 1))
        weights = [torch.rand(shape) * 2 / shape[0] * gain**0.25 for shape in shapes]
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        for weight in self.weights:
            x = x @ weight
        return {"y": x}


class Brightness(torch.nn.Module):
    """The first stage for photos: a convolution with positive weights, and its mean."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(4, 3, 4, 4) / 4096)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pixels = image.permute(0, 3, 1, 2).to(self.weight.dtype)
        return torch.nn.functional.conv2d(pixels, self.weight, stride=4).mean((1, 2, 3))[:, None]


def photo(index: int) -> bytes:
    """Noise, and each has a brightness of its own."""
    noise = np.random.default_rng(index).random((32, 32, 3)) * 0.2 + 0.8
    Image.fromarray((noise * (index + 5)).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class Client:
    """Each way of asking returns the answer, and its version if the protocol tells."""

    async def connect(self, stack: contextlib.AsyncExitStack, rest: int, rpc: int) -> None:
        self.reader, self.writer = await asyncio.open_connection(HOST, rest)
        stack.callback(self.writer.close)
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.aio.insecure_channel(f"{HOST}:{rpc}", own_connection)
        self.channel = await stack.enter_async_context(channel)

    async def post(self, path: str, request: dict, binary: bytes = b"") -> dict:
        body = json.dumps(request).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body + binary)}\r\n"
        head += f"Inference-Header-Content-Length: {len(body)}\r\n" * bool(binary)
        self.writer.write(f"{head}\r\n".encode() + body + binary)
        headers = await self.reader.readuntil(b"\r\n\r\n")
        length = int(headers.lower().split(b"content-length:")[1].split()[0])
        reply = json.loads(await self.reader.readexactly(length))
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    async def call(self, method: str, kind: str, **fields: object):
        request = message_class(f"{kind}Request")(**fields).SerializeToString()
        reply = await self.channel.unary_unary(method)(request, timeout=60)
        return message_class(f"{kind}Response").FromString(reply)

    async def rest_predict(self, model: str, x: float | bytes) -> tuple[float, int | None]:
        value = {"b64": base64.b64encode(x).decode()} if isinstance(x, bytes) else x
        reply = await self.post(f"/v1/models/{model}:predict", {"instances": [[value]]})
        return reply["predictions"][0][0], None

    async def rest_infer(self, model: str, x: float | bytes) -> tuple[float, int | None]:
        tensor, raw = inference_tensor(x)
        if isinstance(x, bytes):
            tensor["parameters"] = {"binary_data_size": len(raw)}
        else:
            tensor["data"], raw = [x], b""
        reply = await self.post(f"/v2/models/{model}/infer", {"inputs": [tensor]}, raw)
        return reply["outputs"][0]["data"][0], int(reply["model_version"])

    async def grpc_predict(self, model: str, x: float | bytes) -> tuple[float, int | None]:
        kind = "string" if isinstance(x, bytes) else "float"
        tensor = {"dtype": f"DT_{kind.upper()}", f"{kind}_val": [x]}
        reply = await self.call(
            "/tensorflow.serving.PredictionService/Predict",
            "tensorflow.serving.Predict",
            model_spec={"name": model},
            inputs={"x": tensor | {"tensor_shape": {"dim": [{"size": 1}] * 2}}},
        )
        return reply.outputs["y"].float_val[0], reply.model_spec.version.value

    async def grpc_infer(self, model: str, x: float | bytes) -> tuple[float, int | None]:
        tensor, raw = inference_tensor(x)
        reply = await self.call(
            "/inference.GRPCInferenceService/ModelInfer",
            "inference.ModelInfer",
            model_name=model,
            inputs=[tensor],
            raw_input_contents=[raw],
        )
        return struct.unpack("<f", reply.raw_output_contents[0])[0], int(reply.model_version)


def inference_tensor(x: float | bytes) -> tuple[dict, bytes]:
    """As the Open Inference Protocol describes it, and its raw contents."""
    if isinstance(x, bytes):
        return {"name": "x", "datatype": "BYTES", "shape": [1, 1]}, struct.pack("<I", len(x)) + x
    return {"name": "x", "datatype": "FP32", "shape": [1, 1]}, struct.pack("<f", x)


class Trial:
    def __init__(self, folder: Path, requests: int, swaps: int) -> None:
        self.folder, self.requests, self.swaps = folder, requests, swaps
        self.gains: dict[tuple[str, int], float] = {}
        self.published, self.seen = dict.fromkeys(SERVED, 0), dict.fromkeys(SERVED, 1)
        self.outcomes: Counter[str] = Counter()
        self.numbers = itertools.count()
        self.swapped = 0
        self.photos: list[tuple[bytes, float]] = []  # each with the first stage's answer

    def prepare(self) -> None:
        """Save every version beforehand, out of the server's sight."""
        first, waiting = Brightness(), self.folder / "waiting"
        bundles.save(first, (torch.ones(2, 32, 32, 3, dtype=torch.uint8),), waiting / "first")
        for data in map(photo, range(IMAGES)):
            pixels = torch.tensor(np.asarray(Image.open(io.BytesIO(data))))
            self.photos.append((data, first.double()(pixels[None]).item()))
        for index in range(self.swaps + len(SERVED)):
            name, model = SERVED[index % len(SERVED)], Chain(1.5**index)
            version = waiting / name / str(index // len(SERVED) + 1)
            if name == PHOTOS:
                shutil.copytree(waiting / "first", version / "first")
                shutil.copy(
                    Path(__file__).parent / "handlers/two_stages.py", version / "handler.py"
                )
            bundles.save(
                model, (torch.ones(2, 1),), version / "second" if name == PHOTOS else version.parent
            )
            exact = model.double()(torch.ones(1, 1, dtype=torch.float64))["y"]
            self.gains[name, int(version.name)] = exact.item()
        for name in SERVED:
            (self.folder / name).mkdir()
            self.publish(name)
        (self.folder / "models.config").write_text(CONFIG)

    def publish(self, name: str) -> None:
        self.published[name] += 1
        version = Path(name, str(self.published[name]))
        (self.folder / "waiting" / version).rename(self.folder / version)

    async def run(self, rest: int, rpc: int) -> None:
        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            for index in range(CLIENTS):
                await (client := Client()).connect(stack, rest, rpc)
                ways = (
                    client.rest_predict,
                    client.rest_infer,
                    client.grpc_predict,
                    client.grpc_infer,
                )
                group.create_task(self.keep_asking(ways[index % 4], SERVED[index // 4 % 3]))
            group.create_task(self.keep_swapping())

    async def keep_swapping(self) -> None:
        for name in itertools.islice(itertools.cycle(SERVED), self.swaps):
            while self.outcomes.total() < self.requests * (self.swapped + 1) / (self.swaps + 1):
                await asyncio.sleep(0.01)
            self.publish(name)
            async with asyncio.timeout(120):
                while self.seen[name] < self.published[name]:
                    await asyncio.sleep(0.01)
            self.swapped += 1

    async def keep_asking(self, ask, name: str) -> None:
        while (number := next(self.numbers)) < self.requests or self.swapped < self.swaps:
            # Multiples of the golden ratio: requests that are in flight together are far apart.
            x, oldest = 1 + number * 0.6180339887 % 1, self.seen[name]
            sent, x = self.photos[number % IMAGES] if name == PHOTOS else (x, x)
            try:
                async with asyncio.timeout(60):
                    y, told = await ask(name, sent)
            except (EOFError, OSError, RuntimeError, grpc.RpcError) as error:
                print(f"{ask.__name__} of {name} failed: {error}", file=sys.stderr)
                self.outcomes["failed"] += 1
                return
            # Once a version has answered, no request that is sent later may get an older one.
            fitting = [
                version
                for version in range(oldest, self.published[name] + 1)
                if told in (None, version)
                and math.isclose(y, x * self.gains[name, version], rel_tol=1e-5)
            ]
            self.outcomes["right" if fitting else "wrong"] += 1
            self.seen[name] = max([self.seen[name], *fitting])


def free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as one, socket.create_server((HOST, 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def wait_until_ready(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        probe = http.client.HTTPConnection(HOST, port, timeout=10)
        with contextlib.suppress(OSError), contextlib.closing(probe):
            probe.request("GET", "/v2/health/ready")
            if probe.getresponse().status == 200:
                return
        time.sleep(0.05)
    sys.exit("the server did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="at least this many")
    parser.add_argument("--swaps", type=int, default=20)
    parser.add_argument("--gpu", nargs="?", const="0", default="none", help="as for outsize serve")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder), options.requests, options.swaps)
        trial.prepare()
        rest, rpc = free_ports()
        flags = f"--model_config_file={folder}/models.config", f"--rest_api_port={rest}"
        flags += f"--port={rpc}", "--file_system_poll_wait_seconds=0.05", f"--gpu={options.gpu}"
        with subprocess.Popen([sys.executable, "-m", "outsize", "serve", *flags]) as server:
            try:
                wait_until_ready(server, rest)
                start = time.perf_counter()
                asyncio.run(trial.run(rest, rpc))
                seconds = time.perf_counter() - start
            finally:
                server.terminate()
    counts = trial.outcomes
    print(
        f"{counts.total():,} requests from {CLIENTS} clients through {trial.swapped} swaps in "
        f"{seconds:.0f} s: {counts['wrong']} wrong, {counts['failed']} failed"
    )
    sys.exit(counts["right"] != counts.total())


if __name__ == "__main__":
    main()
