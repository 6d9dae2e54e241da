"""Version changes, crashes and shutdown, staged with a model that can be held still."""

import asyncio
import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from outsize.serve.codes import invalid
from outsize.serve.formats import FORMATS, Format
from outsize.serve.settings import Execution, ModelSettings, Policy
from outsize.serve.versions.source import FolderSource

WAIT = 60


def test_the_server_starts_without_versions_and_finds_the_first_by_polling(stage):
    server = stage.start(poll_seconds=0.01)
    assert stage.predict() == (404, 'model "m" has no available version.')
    assert server.json("m") == (404, {"error": 'model "m" has no versions yet.'})
    assert server.json("/v2/health/ready") == (400, {"ready": False})
    stage.write("00000123", 5, "slow")
    _, release = stage.held()
    assert server.states() == {123: "LOADING"}
    release()
    stage.until(lambda: stage.predict() == 5)
    assert server.json("/v2/health/ready") == (200, {"ready": True})


def test_the_old_version_answers_until_its_replacement_is_warm(stage):
    stage.write(9, 9)
    server = stage.start()
    stage.write(10, 10, "slow")
    refreshing = server.begin(server.service.refresh())
    _, release = stage.held()
    assert server.states() == {10: "LOADING", 9: "AVAILABLE"}
    assert stage.predict() == 9
    release()
    refreshing.result(WAIT)
    stage.until(lambda: server.states() == {10: "AVAILABLE", 9: "END"})
    assert stage.predict() == stage.predict(model="m/versions/10") == 10
    assert stage.predict(model="m/versions/9") == (
        404,
        'model "m" has no available version 9. Available: 10.',
    )


def test_requests_finish_on_the_version_they_began_with_and_then_its_process_ends(stage):
    stage.write(1, 1)
    server = stage.start()
    held = stage.send(stage.HELD)
    pid, release = stage.held()
    (queued,) = stage.enqueue(7)
    stage.write(2, 2)
    server.refresh()
    assert server.states() == {2: "AVAILABLE", 1: "UNLOADING"}
    assert stage.predict() == 2
    release()
    assert (held.result(WAIT), queued.result(WAIT)) == (stage.HELD, 7)
    stage.until(lambda: server.states()[1] == "END")
    assert not Path(f"/proc/{pid}").exists()


def test_a_broken_version_displaces_nothing_and_loads_once_it_is_mended(stage):
    stage.write(1, 1)
    stage.write(2, "half-copied")
    server = stage.start()
    assert stage.predict() == 1
    code, message = server.failure("m", 2)
    assert (code, "half-copied" in message) == ("UNKNOWN", True)
    shutil.rmtree(stage.base / "1")
    server.refresh()
    assert stage.predict() == 1
    stage.write(2, 2)
    server.refresh()
    assert stage.predict() == 2


def test_a_version_whose_files_change_while_it_loads_does_not_serve(stage):
    stage.write(1, 1)
    server = stage.start()
    folder = stage.write(2, 2, "slow")
    refreshing = server.begin(server.service.refresh())
    _, release = stage.held()
    (folder / "slow").unlink()
    stage.write(2, 200)
    release()
    refreshing.result(WAIT)
    assert (stage.predict(), server.failure("m", 2)[0]) == (1, "ABORTED")
    server.refresh()
    assert stage.predict() == 200


def test_a_failed_load_is_retried_as_often_as_allowed(stage, caplog):
    stage.write(1, "broken")
    server = stage.start(load_retries=2, retry_seconds=0.01)
    stage.until(lambda: caplog.text.count("failed to load") == 3)
    server.refresh()
    assert caplog.text.count("failed to load") == 3


def test_deleting_a_failed_version_does_not_turn_polling_on(stage, monkeypatch):
    stage.write(1, 1)
    broken = stage.write(2, "broken")
    server = stage.start(load_retries=10**6, retry_seconds=0.005)
    shutil.rmtree(broken)
    server.refresh()
    scans = []
    scan = FolderSource.scan
    monkeypatch.setattr(FolderSource, "scan", lambda *args: scans.append(args) or scan(*args))
    time.sleep(0.2)
    assert len(scans) <= 2, "one that had begun, and the last retry"


def test_a_tflite_file_is_preferred_on_request(stage):
    folder = stage.write(1, 1, "model.onnx", "model.tflite")
    assert f"{folder}/model.tflite" in stage.start(prefer_tflite=True).failure("m")[1]


def test_deleting_and_rewriting_folders(stage):
    stage.write(1, 1)
    stage.write(2, 2)
    server = stage.start()
    shutil.rmtree(stage.base / "2")
    server.refresh()
    assert stage.predict() == 1, "deleting the newest version rolls back"
    shutil.rmtree(stage.base)
    server.refresh()
    assert stage.predict() == 1, "a missing base path unloads nothing"
    stage.write(1, 100)
    server.refresh()
    assert stage.predict() == 100, "a number that is used again is loaded again"
    stage.until(lambda: server.states() == {2: "END", 1: "AVAILABLE"})
    shutil.rmtree(stage.base / "1")
    server.refresh()
    assert stage.predict()[0] == 404, "an emptied base path unloads everything"


def test_policies_and_labels_choose_the_version(stage, start_server):
    for number in (1, 2, 3):
        stage.write(number, number)
    stage.server = server = start_server(
        [
            ModelSettings("two", stage.base, Policy(2)),
            ModelSettings("all", stage.base, Policy(None), {"stable": 1, "é": 1, "next": 4}),
            ModelSettings("named", stage.base, Policy(None, frozenset({1, 2}))),
        ],
        allow_early_labels=True,
    )
    loaded = [list(server.states(name)) for name in ("two", "all", "named")]
    assert loaded == [[3, 2], [3, 2, 1], [2, 1]]
    asked = ("all", "all/versions/2", "all/labels/stable", "all/labels/%C3%A9", "named")
    assert [stage.predict(model=model) for model in asked] == [3, 2, 1, 1, 2]
    assert stage.predict(model="all/labels/next")[0] == 404
    assert server.states("all/labels/stable") == {1: "AVAILABLE"}


def test_a_load_that_hangs_is_given_up(stage):
    stage.write(1, 1, "slow")
    assert stage.start(limits={"load_seconds": 0.05}).failure("m")[0] == "DEADLINE_EXCEEDED"


def test_an_unexpected_failure_goes_to_the_log_and_not_to_the_client(stage, caplog):
    stage.write(1, 1)
    stage.start()
    hidden = "the server failed unexpectedly. Its log has the cause."
    assert stage.predict(stage.FAULTY) == (500, hidden)
    assert "a private detail" in caplog.text
    assert stage.predict() == 1


def test_a_model_that_crashes_is_restarted_and_others_go_on(stage):
    stage.write(1, 2)
    stage.write(1, 3, model="other")
    server = stage.start("other")
    held = stage.send(stage.HELD)
    pid, _ = stage.held()
    (queued,) = stage.enqueue(5)
    assert stage.predict(model="other") == 3, "a busy model starves no other"
    os.kill(pid, signal.SIGKILL)
    os.kill(stage.held()[0], signal.SIGKILL)  # A request gets one more try.
    assert held.result(WAIT) == (500, 'model "m": version 1: its process was killed by SIGKILL.')
    assert (queued.result(WAIT), stage.predict(model="other")) == (10, 3)
    metrics = server.text("/monitoring/prometheus/metrics")[1]
    assert 'outsize_restart_count{model_name="m"} 2.0' in metrics


def test_a_model_that_hangs_is_killed_and_restarted(stage):
    stage.write(1, 2)
    stage.start(limits={"run_seconds": 1})
    held = stage.send(stage.HELD)
    pid, _ = stage.held()
    status, message = held.result(WAIT)
    assert (status, "killed after 1 s without an answer" in message) == (504, True)
    assert not Path(f"/proc/{pid}").exists()
    assert stage.predict() == 2


def test_a_crashed_version_that_cannot_load_again_gives_way_to_an_older_one(stage):
    stage.write(1, 1)
    stage.write(2, 2)
    server = stage.start()
    stage.write(2, "overwritten")
    assert stage.predict(stage.FATAL)[0] == 503
    stage.until(lambda: server.states() == {2: "END", 1: "AVAILABLE"})
    assert stage.predict() == 1


def start_slowly(stage, instances):
    """Version 2, each of whose loads is held. Returns the ids of its processes."""
    stage.write(1, 1)
    server = stage.start(model={"execution": Execution(instances=instances)})
    stage.write(2, 2, "slow")
    refreshing, pids = server.begin(server.service.refresh()), []
    os.kill(stage.held()[0], signal.SIGKILL)  # Not even a first load fails by that.
    for _ in range(instances):
        pid, release = stage.held()
        pids.append(pid)
        release()
    refreshing.result(WAIT)
    return pids


@pytest.mark.parametrize("instances", [1, 2])
def test_killed_replacements_unload_nothing_and_roll_nothing_back(stage, monkeypatch, instances):
    monkeypatch.setattr("outsize.serve.versions.version._RESTART_SECONDS", 0.001)
    os.kill(start_slowly(stage, instances)[0], signal.SIGKILL)
    for _ in range(7):
        os.kill(stage.held()[0], signal.SIGKILL)
    _, release = stage.held()
    ready = stage.server.json("/v2/health/ready")[1]["ready"]
    down = (503, 'model "m": version 2 has crashed, and has not loaded again. Try later.')
    assert (ready, stage.predict()) == ((True, 2) if instances == 2 else (False, down))
    release()
    stage.until(lambda: stage.predict() == 2)
    assert stage.server.states()[2] == "AVAILABLE"


def test_a_healthy_instance_stays_though_its_files_no_longer_load(stage, caplog):
    pids = start_slowly(stage, 2)
    stage.write(2, "overwritten")
    os.kill(pids[0], signal.SIGKILL)
    stage.until(lambda: caplog.text.count("a process did not load") >= 2)
    assert stage.predict() == 2


def test_a_crash_while_the_base_path_is_away_is_waited_out(stage):
    stage.write(1, 1)
    stage.write(2, 2)
    stage.start()
    away = stage.base.rename(stage.folder / "away")
    assert stage.predict(stage.FATAL)[0] == 503
    away.rename(stage.base)
    stage.until(lambda: stage.predict() == 2)


def test_a_model_whose_only_version_is_lost_is_unavailable_and_not_unknown(stage):
    stage.write(1, 1)
    server = stage.start()
    stage.write(1, "overwritten")
    stage.predict(stage.FATAL)
    stage.until(lambda: server.states() == {1: "END"})
    assert stage.predict()[0] == 503


def test_a_version_that_is_lost_while_its_model_closes_loads_no_other(stage):
    stage.write(1, 1)
    stage.write(2, 2)
    server = stage.start()
    model = server.service.models["m"]

    async def race():
        closing = asyncio.create_task(model.close())
        await asyncio.sleep(0)
        model._lose(*model._loaded, invalid("it does not load again."))
        await closing
        await asyncio.gather(*model._tasks)

    server.begin(race()).result(WAIT)
    assert not model.available


def test_models_come_back_after_their_template_is_killed(stage):
    stage.write(1, 2)
    stage.start()
    held = stage.send(stage.HELD)
    pid, _ = stage.held()
    template = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(template, signal.SIGKILL)
    stage.held()[1]()
    assert held.result(WAIT) == 2 * stage.HELD
    assert stage.predict() == 2


def test_a_version_that_gets_no_process_costs_the_others_nothing(stage, monkeypatch):
    monkeypatch.setitem(FORMATS, "factor", Format("scarce_format", "numpy"))
    stage.write(1, 3)
    server = stage.start()
    stage.write(2, 4)
    server.refresh()
    assert server.failure("m", 2)[1] == f"its process could not start: {os.strerror(errno.EAGAIN)}."
    assert stage.predict() == 3
    assert server.service.models["m"].metrics.restarts == 0


def test_a_librarys_idle_thread_puts_no_warning_in_the_log(stage, monkeypatch, capfd):
    monkeypatch.setitem(FORMATS, "factor", Format("threaded_format", "numpy"))
    stage.write(1, 3)
    stage.start()
    assert stage.predict() == 3
    assert "Warning" not in capfd.readouterr().err


def test_instances_run_at_the_same_time(stage):
    stage.write(1, 1)
    stage.start(model={"execution": Execution(instances=3)})
    for _ in range(2):
        stage.send(stage.HELD)
    assert stage.held()[0] != stage.held()[0]
    assert stage.predict(4) == 4


def test_stopping_answers_connections_that_the_kernel_had_only_queued(stage, monkeypatch):
    stage.write(1, 3)
    monkeypatch.setattr("outsize.serve.listening.Listener._listen", lambda *_: None)
    monkeypatch.setattr("outsize.serve.rest.listener._FIRST_REQUEST_SECONDS", WAIT)
    server = stage.start()
    with server.connect() as one, server.connect() as two:
        for connection in (one, two):
            connection.request("POST", "/v1/models/m:predict", '{"inputs": [2]}')
        server.begin_stopping()
        assert [json.load(c.getresponse()) for c in (one, two)] == [{"outputs": [6]}] * 2


def test_stopping_waits_for_requests_that_are_queued_running_or_still_arriving(stage):
    stage.write(1, 3)
    server = stage.start()
    release = stage.occupy()
    (queued,) = stage.enqueue(5)
    body = b'{"inputs": [2]}'
    with server.connect() as connection, server.connect() as idle:
        idle.connect()
        connection.putrequest("POST", "/v1/models/m:predict")
        connection.putheader("Content-Length", len(body))
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        stopping = server.begin_stopping()
        assert idle.sock.recv(1) == b""
        release()
        connection.send(body)
        reply = connection.getresponse()
        assert (json.load(reply), reply.getheader("Connection")) == ({"outputs": [6]}, "close")
    assert queued.result(WAIT) == 15
    stopping.result(WAIT)
