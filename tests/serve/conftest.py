"""A real server on a thread of the test's process, and a client that is not ours."""

import asyncio
import contextlib
import http.client
import json
import threading

import pytest
import uvloop

from outsize.serve.formats import load_servable
from outsize.serve.server import serving
from outsize.serve.settings import ModelSettings, Settings

WAIT = 60


class Server:
    """It looks at the disk only when `refresh` is called, so tests need not sleep."""

    def __init__(self, models, loader=load_servable, **settings):
        models = tuple(ModelSettings(name, path) for name, path in models.items())
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stack = contextlib.AsyncExitStack()
        context = serving(Settings(models, rest_port=0, **settings), loader)
        self.service, rest = self.begin(self._stack.enter_async_context(context)).result(WAIT)
        (self.address,) = rest.addresses

    def begin(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def refresh(self):
        self.begin(self.service.refresh()).result(WAIT)

    def begin_stopping(self):
        return self.begin(self._stack.aclose())

    def close(self):
        self.begin_stopping().result(WAIT)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(WAIT)
        self._loop.close()

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(*self.address, timeout=WAIT))

    def text(self, path, body=None, headers=None):
        if isinstance(body, dict):
            body = json.dumps(body)
        with self.connect() as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, f"/v1/models/{path}", body, headers or {})
            reply = connection.getresponse()
            assert reply.getheader("Content-Type") == "application/json"
            return reply.status, reply.read().decode().strip()

    def json(self, path, body=None, headers=None):
        status, text = self.text(path, body, headers)
        return status, json.loads(text)


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kw: stack.enter_context(contextlib.closing(Server(*args, **kw)))


@pytest.fixture(scope="module")
def start_shared_server():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kw: stack.enter_context(contextlib.closing(Server(*args, **kw)))
