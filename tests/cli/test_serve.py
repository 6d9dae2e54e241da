import contextlib
import http.client
import json
import queue
import signal
import socket
import subprocess
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

from outsize import bundles

WAIT = 120
SERVE = [sys.executable, "-m", "outsize", "serve"]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*flags):
    """Yields the process, and a function that returns its log up to a given text."""
    lines = queue.Queue()

    def log_until(text):
        log = ""
        while text not in log:
            line = lines.get(timeout=WAIT)
            assert line is not None, f"the server ended: {log}"
            log += line
        return log

    def forward():
        for line in process.stderr:
            lines.put(line)
        lines.put(None)

    with subprocess.Popen([*SERVE, *flags], stderr=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=forward)
        reader.start()
        try:
            yield process, log_until
        finally:
            process.kill()
            reader.join(WAIT)


def predict(port, x):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT)) as client:
        client.request("POST", "/v1/models/ratings:predict", json.dumps({"instances": x.tolist()}))
        return torch.tensor(json.load(client.getresponse())["predictions"])


def test_it_serves_follows_new_versions_and_ends_on_sigterm(tmp_path, port):
    old, new, x = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1), torch.rand(3, 2)
    bundles.save(old, (x,), tmp_path)
    with running(
        "--model_name=ratings",
        f"--model_base_path={tmp_path}",
        "--port=8500",
        f"--rest_api_port={port}",
        "--file_system_poll_wait_seconds=0.05",
    ) as (process, log_until):
        log = log_until(f"http://127.0.0.1:{port}, for this machine only")
        assert log.count("WARNING") == log.count("nothing listens on --port=8500") == 1
        assert_close(predict(port, x), old(x))
        bundles.save(new, (x,), tmp_path)
        log_until("version 2 is available")
        assert_close(predict(port, x), new(x))
        process.terminate()
        assert process.wait(WAIT) == 0


def test_it_starts_before_the_model_exists_and_ends_on_ctrl_c(tmp_path, port):
    flags = f"--model_base_path={tmp_path / 'later'}", f"--rest_api_port={port}"
    with running(*flags) as (process, log_until):
        assert "later: No such file or directory" in log_until("REST is at")
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT) == 0


def refusal(*flags):
    ended = subprocess.run([*SERVE, *flags], capture_output=True, text=True, timeout=WAIT)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    return line


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(f"--model_base_path={tmp_path}", f"--rest_api_port={port}") == (
            f"error: cannot listen on 127.0.0.1, port {port}: Address already in use. "
            "Choose another --rest_api_port."
        )


def test_flags_that_could_never_serve_are_refused(tmp_path):
    assert "nothing to serve" in refusal(f"--model_base_path={tmp_path}", "--rest_api_port=0")
    (tmp_path / "bundle.json").touch()
    assert "holds the numbered versions" in refusal(f"--model_base_path={tmp_path}")
