"""Run `outsize serve` as a child process on loopback, and talk to it as any client would."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from outsize.errors import OutsizeError

_HOST = "127.0.0.1"
_PATIENCE = 120  # seconds


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes], port: int, name: str):
        self.url = f"http://{_HOST}:{port}/v1/models/{name}"
        self._process = process
        self._log = log
        self._route = f"/v1/models/{name}"
        self._connection = http.client.HTTPConnection(_HOST, port, timeout=_PATIENCE)

    def close(self) -> None:
        self._connection.close()
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def wait_for(self, version: int) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not self._serves(version):
            if self._process.poll() is not None:
                raise self._error(f"stopped with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self._error(f"did not load version {version} in {_PATIENCE} s")
            time.sleep(0.05)

    def predict(self, instances: Sequence[Mapping[str, object]]) -> list[float]:
        reply = self._call("POST", ":predict", json.dumps({"instances": instances}))
        return list(reply["predictions"])

    def _serves(self, version: int) -> bool:
        try:
            statuses = self._call("GET", "", None)["model_version_status"]
        except OutsizeError:
            return False
        return any((s["version"], s["state"]) == (str(version), "AVAILABLE") for s in statuses)

    def _call(self, method: str, verb: str, body: str | None) -> Any:
        try:
            self._connection.request(method, self._route + verb, body and body.encode())
            response = self._connection.getresponse()
            reply = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise self._error(f"did not answer ({error})") from None
        if response.status != 200:
            raise self._error(f"answered {response.status} {reply}")
        return json.loads(reply)

    def _error(self, what: str) -> OutsizeError:
        last = Path(self._log.name).read_text(errors="replace").strip().splitlines()[-1:]
        return OutsizeError(" Its last line: ".join([f"the server {what}.", *last]))


@contextmanager
def serving(name: str, base_path: Path) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "outsize", "serve", f"--model_name={name}"),
        *(f"--model_base_path={base_path}", f"--rest_api_port={port}", f"--host={_HOST}"),
        "--port=0",
    ]
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile())
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        yield stack.enter_context(closing(Server(process, log, port, name)))
