"""Version changes, deadlines and shutdown, staged with a model that can be held still."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from outsize import bundles
from outsize.serve.servable import Port, Signature

WAIT = 60
HELD = -1
FAULTY = -2


class Gate:
    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def hold(self):
        self.reached.set()
        assert self.opened.wait(WAIT)


class Multiplier:
    """Multiplies by the number in its folder. The input HELD, or a file `slow`, holds it."""

    def __init__(self, folder, gate, calls):
        port = Port("x", "int64", (None,))
        self.signatures = {"serving_default": Signature((port,), (port,))}
        self.factor = int((folder / "factor").read_text())
        self.slow, self.gate, self.calls = (folder / "slow").exists(), gate, calls

    def warm(self):
        if self.slow:
            self.gate.hold()

    def predict(self, signature, inputs):
        self.calls.append(inputs["x"][0])
        if inputs["x"][0] == HELD:
            self.gate.hold()
        if inputs["x"][0] == FAULTY:
            raise KeyError("a private detail")
        return {"x": inputs["x"] * self.factor}


class Stage:
    def __init__(self, base, start_server):
        self.base, self.gate, self.calls, self._start_server = base, Gate(), [], start_server

    def start(self, **settings):
        self.server = self._start_server({"m": self.base}, self._load, **settings)

    def _load(self, folder):
        return Multiplier(folder, self.gate, self.calls)

    def write(self, name, factor, slow=False):
        (self.base / name).mkdir(parents=True, exist_ok=True)
        (self.base / name / "factor").write_text(str(factor))
        if slow:
            (self.base / name / "slow").touch()

    def predict(self, x=1, version=""):
        status, reply = self.server.json(f"m{version}:predict", {"inputs": [x]})
        return reply["outputs"][0] if status == 200 else (status, reply["error"])

    def states(self):
        statuses = self.server.json("m")[1]["model_version_status"]
        return {status["version"]: status["state"] for status in statuses}


@pytest.fixture
def stage(tmp_path, start_server):
    stage = Stage(tmp_path / "m", start_server)
    yield stage
    stage.gate.opened.set()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_the_server_starts_without_versions_and_finds_the_first_by_polling(stage):
    stage.start(poll_seconds=0.01)
    assert stage.predict() == (404, 'model "m" has no available version.')
    assert stage.server.json("m") == (404, {"error": 'model "m" has no versions yet.'})
    stage.write("00000123", 5, slow=True)
    watching = stage.server.begin(stage.server.service.watch())
    assert stage.gate.reached.wait(WAIT)
    assert stage.states() == {"123": "LOADING"}
    watching.cancel()


def test_the_old_version_answers_until_its_replacement_is_warm(stage):
    stage.write("9", 9)
    stage.start()
    stage.write("10", 10, slow=True)
    refreshing = stage.server.begin(stage.server.service.refresh())
    assert stage.gate.reached.wait(WAIT)
    assert stage.states() == {"10": "LOADING", "9": "AVAILABLE"}
    assert stage.predict() == 9
    stage.gate.opened.set()
    refreshing.result(WAIT)
    assert stage.states() == {"10": "AVAILABLE", "9": "END"}
    assert stage.predict() == stage.predict(version="/versions/10") == 10
    assert stage.predict(version="/versions/9") == (
        404,
        'model "m" has no available version 9. Available: 10.',
    )


def test_a_request_in_progress_finishes_on_the_version_it_began_with(stage, pool):
    stage.write("1", 1)
    stage.start()
    held = pool.submit(stage.predict, HELD)
    assert stage.gate.reached.wait(WAIT)
    stage.write("2", 2)
    refreshing = stage.server.begin(stage.server.service.refresh())
    assert any(stage.states()["1"] == "UNLOADING" for _ in range(10_000))
    assert stage.predict() == 2
    stage.gate.opened.set()
    assert held.result(WAIT) == HELD
    refreshing.result(WAIT)


def test_a_broken_version_displaces_nothing_and_loads_once_it_is_mended(stage):
    stage.write("1", 1)
    stage.write("2", "half-copied")
    stage.start()
    assert stage.predict() == 1
    (broken,) = stage.server.json("m/versions/2")[1]["model_version_status"]
    assert (broken["state"], broken["status"]["error_code"]) == ("END", "UNKNOWN")
    assert "half-copied" in broken["status"]["error_message"]
    shutil.rmtree(stage.base / "1")
    stage.server.refresh()
    assert stage.predict() == 1
    stage.write("2", 2)
    stage.server.refresh()
    assert stage.predict() == 2


def test_deleting_and_rewriting_folders(stage):
    stage.write("1", 1)
    stage.write("2", 2)
    stage.start()
    shutil.rmtree(stage.base / "2")
    stage.server.refresh()
    assert stage.predict() == 1, "deleting the newest version rolls back"
    shutil.rmtree(stage.base)
    stage.server.refresh()
    assert stage.predict() == 1, "a missing base path unloads nothing"
    stage.write("1", 100)
    stage.server.refresh()
    assert stage.predict() == 100, "a number that is used again is loaded again"
    assert stage.states() == {"2": "END", "1": "AVAILABLE"}
    shutil.rmtree(stage.base / "1")
    stage.server.refresh()
    assert stage.predict()[0] == 404, "an emptied base path unloads everything"


def test_no_request_fails_or_is_mixed_up_during_swaps(stage, pool):
    stage.write("1", 1)
    stage.start()
    inputs = [10**6 + index for index in range(400)]
    answers = [pool.submit(stage.predict, x) for x in inputs]
    for number in range(2, 6):
        answers[number * 60].result(WAIT)
        stage.write(str(number), number)
        stage.server.refresh()
    for x, answer in zip(inputs, answers, strict=True):
        assert answer.result(WAIT) in [x * number for number in range(1, 6)]


def test_a_request_that_misses_its_deadline_in_the_queue_is_never_run(stage):
    stage.write("1", 1)
    stage.start(request_seconds=0.3)
    assert stage.predict(HELD) == (504, "gave up after 0.3 s of waiting for the model.")
    assert stage.predict(7)[0] == 504
    stage.gate.opened.set()
    assert any(stage.predict(8) == 8 for _ in range(100))
    assert 7 not in stage.calls


def test_a_load_that_hangs_is_given_up(stage):
    stage.write("1", 1, slow=True)
    stage.start(load_seconds=0.05)
    (hung,) = stage.server.json("m")[1]["model_version_status"]
    assert (hung["state"], hung["status"]["error_code"]) == ("END", "DEADLINE_EXCEEDED")


def test_an_unexpected_failure_goes_to_the_log_and_not_to_the_client(stage, caplog):
    stage.write("1", 1)
    stage.start()
    assert stage.predict(FAULTY) == (500, "the server failed unexpectedly. Its log has the cause.")
    assert "a private detail" in caplog.text
    assert stage.predict() == 1


def test_stopping_waits_for_a_request_whose_body_is_still_coming(stage):
    stage.write("1", 3)
    stage.start()
    body = b'{"inputs": [2]}'
    with stage.server.connect() as connection:
        connection.putrequest("POST", "/v1/models/m:predict")
        connection.putheader("Content-Length", len(body))
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        stopping = stage.server.begin_stopping()
        connection.send(body)
        assert json.load(connection.getresponse()) == {"outputs": [6]}
    stopping.result(WAIT)


def test_a_damaged_bundle_is_reported_and_an_unloaded_one_is_unmapped(tmp_path, start_server):
    first = bundles.save(torch.nn.Embedding(5, 2), (torch.tensor([1, 2]),), tmp_path)
    server = start_server({"m": tmp_path})
    table = "tables/0.safetensors"
    second = shutil.copytree(first, tmp_path / "2")
    (second / table).write_bytes(b"")
    server.refresh()
    broken, good = server.json("m")[1]["model_version_status"]
    assert (broken["status"]["error_code"], good["state"]) == ("DATA_LOSS", "AVAILABLE")
    assert f"{table} has 0 bytes" in broken["status"]["error_message"]
    assert server.json("m:predict", {"instances": [5]})[0] == 400
    shutil.copy(first / table, second / table)
    server.refresh()
    maps = Path("/proc/self/maps").read_text()
    assert str(second / table) in maps
    assert str(first / table) not in maps
