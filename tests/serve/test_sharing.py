"""What models share: the start, the connections, the codecs' processes and the event loop."""

import asyncio
import json
import tracemalloc

import numpy as np
import pytest

from outsize.serve.processes.frames import frame, uncopied, unframe
from outsize.serve.processes.offloading import Offloader, Turns

WAIT = 60


@pytest.fixture(autouse=True)
def two_models(stage):
    stage.write(1, 2)
    stage.write(1, 5, model="other")


def test_a_load_that_hangs_at_start_up_keeps_no_other_model_down(stage):
    stage.write(1, 2, "slow")
    server = stage.start("other", startup_seconds=0.01)
    _, release = stage.held()
    assert (stage.predict(model="other"), server.states()) == (5, {1: "LOADING"})
    assert server.json("/v2/health/ready")[0] == 400
    release()
    stage.until(lambda: stage.predict() == 2)


def test_the_ports_wait_for_as_long_as_there_is_nothing_to_serve(stage):
    assert stage.start(startup_seconds=1e-6).states() == {1: "AVAILABLE"}


def test_a_late_first_version_is_not_made_to_wait_a_second_time(stage, monkeypatch):
    timeouts, wait = [], asyncio.wait

    def spy(tasks, timeout=None):
        """The start-up's first wait runs out at once."""
        if timeout == 1000:
            timeouts.append(timeout)
            timeout = 0 if len(timeouts) == 1 else timeout
        return wait(tasks, timeout=timeout)

    monkeypatch.setattr(asyncio, "wait", spy)
    stage.write(1, 2, "slow")
    stage.start("other", startup_seconds=1000)
    assert (stage.predict(model="other"), timeouts) == (5, [1000])
    stage.held()[1]()


def test_a_slow_model_leaves_connections_to_the_others(stage, tfs, refused):
    server = stage.start("other", limits={"connections": 5})
    full = "the model is at its share of --max_connections. Try later."
    release = stage.occupy()
    (queued,) = stage.enqueue(1)
    with server.connect() as turned_away:
        turned_away.request("POST", "/v1/models/m:predict", '{"inputs": [1]}')
        reply = turned_away.getresponse()
        assert (json.load(reply), reply.getheader("Connection")) == ({"error": full}, "close")
    assert stage.predict(model="other") == 5

    predict, x = tfs.Prediction(server.channel).Predict, {"x": np.array([1])}
    calls = [predict.future(tfs.request(x), WAIT) for _ in range(2)]
    stage.until(lambda: stage.queued() == 3)
    assert refused(predict, tfs.request(x)) == ("UNAVAILABLE", full)
    assert predict(tfs.request(x, name="other"), WAIT).outputs["x"].int64_val == [5]
    release()
    assert [queued.result(WAIT), *(c.result().outputs["x"].int64_val[0] for c in calls)] == [2] * 3
    assert not server.service.calls.total()


def test_owners_take_turns_and_one_that_has_none_need_not_wait():
    async def main():
        turns, running, ends, tasks = Turns(2), [], {}, {}

        async def job(name):
            async with turns.take(name[0]):
                running.append(name)
                await ends[name].wait()
                running.remove(name)

        async def step(begin="", end="", cancel=""):
            for name in begin.split():
                ends[name], tasks[name] = asyncio.Event(), asyncio.create_task(job(name))
            for name in end.split():
                ends[name].set()
            for name in cancel.split():
                tasks[name].cancel()
            for _ in range(5):
                await asyncio.sleep(0)
            return " ".join(running)

        assert await step("a1 a2 a3 a4 a5") == "a1 a2"
        assert await step("b1 b2 c1 d1") == "a1 a2 b1 c1"
        assert await step(end="a1") == "a2 b1 c1 d1"
        assert await step(end="b1 c1 d1", cancel="a3") == "a2 b2"
        assert await step(end="a2 b2") == "a4 a5"

    asyncio.run(main())


def test_large_requests_and_large_declarations_leave_the_loop_in_their_models_turn(
    stage, tfs, monkeypatch
):
    owners, run = [], Offloader.run

    def spy(self, owner, function, *args):
        owners.append((owner, function.__name__))
        return run(self, owner, function, *args)

    monkeypatch.setattr(Offloader, "run", spy)
    server = stage.start("other")
    predict = tfs.Prediction(server.channel).Predict
    predict(tfs.request({"x": np.array([1])}), WAIT)
    assert not owners
    declared = tfs.request({"x": np.array([3])}, name="other", signature_name="sum")
    declared.inputs["x"].tensor_shape.dim[0].size = 50_000
    assert declared.ByteSize() < 100
    assert predict(declared, WAIT).outputs["total"].int64_val == [150_000]
    predict(tfs.request({"x": np.arange(50_000)}, signature_name="sum"), WAIT)
    assert predict.future(tfs.request({"x": np.arange(50_000)}, name="minted"), WAIT).exception()
    assert stage.predict(model="other", filler=" " * 500_000) == 5
    assert owners == [(name, "decode_within") for name in ("other", "m", "", "other")]


def test_the_server_copies_no_large_array_or_body_for_a_child():
    arrays = {"odd": np.ones(70_001, np.int8), "wide": np.arange(1e6), "small": np.arange(3)}
    body = bytearray(b"ab" * 500_000)
    assert unframe(bytearray(b"".join(frame(uncopied(body))))) == body
    whole = bytearray(b"".join(frame(arrays)))
    tracemalloc.start()
    try:
        _, found = frame((arrays, uncopied(body))), unframe(whole)
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()
    np.testing.assert_equal(found, arrays)
    assert found["wide"].flags.aligned
