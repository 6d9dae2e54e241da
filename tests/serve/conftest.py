"""A real server on a thread of the test's process, and clients that are not ours."""

import asyncio
import contextlib
import functools
import http.client
import importlib
import json
import os
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import uvloop

from outsize.serve.formats import FORMATS, Format
from outsize.serve.processes.children import Launcher
from outsize.serve.servable import ModelSpec
from outsize.serve.server import serving
from outsize.serve.settings import Limits, ModelSettings, Network, Settings

WAIT = 60


class Server:
    """Unless told to poll, it looks at the disk only when `refresh` is called."""

    def __init__(self, loop, launcher, models, limits=None, network=None, **settings):
        if isinstance(models, dict):
            models = [ModelSettings(name, path) for name, path in models.items()]
        settings = Settings(
            tuple(models),
            limits=Limits(**limits or {}),
            network=Network(**{"rest_port": 0, "grpc_port": 0} | (network or {})),
            **{"poll_seconds": 0, "startup_seconds": WAIT} | settings,
        )
        self.begin = functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)
        self._stack = contextlib.AsyncExitStack()
        running = self.begin(self._stack.enter_async_context(serving(settings, launcher)))
        self.service, self.address, grpc_address = running.result(WAIT)
        self.url, self.target = (f"{host}:{port}" for host, port in (self.address, grpc_address))
        self.channel = grpc.insecure_channel(self.target)
        self._stopping = None

    def refresh(self):
        self.begin(self.service.refresh()).result(WAIT)

    def begin_stopping(self):
        self._stopping = self._stopping or self.begin(self._stack.aclose())
        return self._stopping

    def close(self):
        self.channel.close()
        self.begin_stopping().result(WAIT)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(*self.address, timeout=WAIT))

    def text(self, path, body=None, headers=None):
        """A `path` without a leading slash is under /v1/models."""
        if isinstance(body, dict):
            body = json.dumps(body)
        with self.connect() as connection:
            url = path if path.startswith("/") else f"/v1/models/{path}"
            connection.request("GET" if body is None else "POST", url, body, headers or {})
            reply = connection.getresponse()
            assert path.startswith("/") or reply.getheader("Content-Type") == "application/json"
            return reply.status, reply.read().decode().strip()

    def json(self, path, body=None, headers=None):
        status, text = self.text(path, body, headers)
        return status, json.loads(text)

    def states(self, model="m"):
        statuses = self.json(model)[1].get("model_version_status", [])
        return {int(status["version"]): status["state"] for status in statuses}

    def failure(self, model, version=1):
        (found,) = self.json(f"{model}/versions/{version}")[1]["model_version_status"]
        assert found["state"] == "END"
        return found["status"]["error_code"], found["status"]["error_message"]


class Stage:
    """A model "m" in the format of plugins/staged_format.py, and the gate that holds it."""

    HELD, FAULTY, REFUSED, FATAL = -1, -2, -3, -4

    def __init__(self, folder, stack, start_server):
        self.folder, self.base, self._start_server = folder, folder / "m", start_server
        self._stack = stack
        self._pool = stack.enter_context(ThreadPoolExecutor(16))
        self._gate = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._gate.bind(str(folder / "gate"))
        self._gate.listen()
        self._gate.settimeout(WAIT)

    def start(self, *others, model=None, **settings):
        models = [ModelSettings("m", self.base, **model or {})]
        models += [ModelSettings(name, self.folder / name) for name in others]
        self.server = self._start_server(models, **settings)
        return self.server

    def write(self, version, factor, *marks, model="m"):
        folder = self.folder / model / str(version)
        folder.mkdir(parents=True, exist_ok=True)
        for mark in marks:
            (folder / mark).touch()
        (self.folder / "next").write_text(str(factor))
        (self.folder / "next").rename(folder / "factor")
        return folder

    def held(self):
        """Waits until a process is held. Returns its id, and a function that lets it go."""
        connection = self._stack.enter_context(self._gate.accept()[0])
        return int(connection.recv(10)), connection.close

    def predict(self, x=1, model="m", **more):
        """A list gets a list, a number gets a number, and a failure is a status and a message."""
        body = {"inputs": x if isinstance(x, list) else [x], **more}
        status, reply = self.server.json(f"{model}:predict", body)
        if status != 200:
            return status, reply["error"]
        return reply["outputs"] if isinstance(x, list) else reply["outputs"][0]

    def send(self, *args, **kwargs):
        return self._pool.submit(self.predict, *args, **kwargs)

    def occupy(self):
        """Keeps an instance busy until the returned function is called."""
        self.send(self.HELD)
        return self.held()[1]

    def enqueue(self, *requests, **more):
        """Sends each once the one before is in the queue. The instances must be busy."""
        answers = []
        for request in requests:
            before = self.queued()
            answers.append(self.send(request, **more))
            self.until(lambda before=before: self.queued() > before)
        return answers

    def queued(self):
        return len(self.server.service.find(ModelSpec("m")).scheduler._queue)

    def calls(self):
        """The batches that have run, but for those that `occupy` sent."""
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call != [self.HELD]]

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + WAIT
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)


@pytest.fixture(scope="package")
def new_server():
    """The servers share a launcher, so that each framework is imported once."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Launcher()) as launcher:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("plugins")), prepend=os.pathsep)
        patch.setitem(FORMATS, "factor", Format("staged_format", "numpy"))
        yield lambda *args, **kw: contextlib.closing(Server(loop, launcher, *args, **kw))
    loop.call_soon_threadsafe(loop.stop)
    thread.join(WAIT)


@pytest.fixture(scope="package")
def tfs():
    """TensorFlow and TensorFlow Serving's own client, which are too slow to import at the top."""
    names = "classification get_model_metadata get_model_status inference model_management predict"
    modules = {
        name: importlib.import_module(f"tensorflow_serving.apis.{name}_pb2")
        for name in (*names.split(), "prediction_log", "regression")
    }
    from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    tf = importlib.import_module("tensorflow")

    def request(inputs, output_filter=(), **spec):
        tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
        spec = {"name": "m"} | spec
        kind = modules["predict"].PredictRequest
        return kind(model_spec=spec, inputs=tensors, output_filter=output_filter)

    stubs = {"Prediction": PredictionServiceStub, "Model": ModelServiceStub}
    return SimpleNamespace(tf=tf, request=request, **stubs, **modules)


@pytest.fixture
def refused():
    """Makes a gRPC call that must fail, and returns the code's name and the message."""

    def call(method, request, **options):
        with pytest.raises(grpc.RpcError) as raised:
            method(request, **{"timeout": WAIT} | options)
        return raised.value.code().name, raised.value.details()

    return call


@pytest.fixture
def start_server(new_server):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kw: stack.enter_context(new_server(*args, **kw))


@pytest.fixture
def stage(start_server):
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Stage(Path(folder), stack, start_server)
