"""Batches are staged: the model is held while requests queue, then let go."""

import asyncio
import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.serve.batching import audit, scheduler
from outsize.serve.batching.batches import count_rows, next_batch, overlapping
from outsize.serve.codes import ServingError
from outsize.serve.metrics import ModelMetrics
from outsize.serve.servable import Interface, Port, Signature
from outsize.serve.settings import Batching, Execution, Limits

WAIT = 60


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """So that the calls are the batches alone. test_audit.py has the checks."""
    monkeypatch.setattr(audit, "FIRST_BATCHES", 0)


def run_together(stage, *requests, **more):
    release = stage.occupy()
    answers = stage.enqueue(*requests, **more)
    release()
    return [answer.result(WAIT) for answer in answers]


@pytest.mark.parametrize(
    ("marks", "settings", "calls"),
    [
        ((), {}, [[1], [2, 3], [4]]),
        (("independent",), {}, [[1, 2, 3, 4]]),
        ((), {"batching": Batching()}, [[1, 2, 3, 4]]),
        (
            (),
            {"batching": Batching(), "model": {"execution": Execution(Batching(3))}},
            [[1, 2, 3], [4]],
        ),
        ((), {"batching": Batching(8, allowed_sizes=(1, 6, 8))}, [[1, 2, 3, 4, 4, 4]]),
        ((), {"batching": Batching(), "batching_by_version": True}, [[1], [2, 3], [4]]),
    ],
)
def test_requests_are_joined_only_where_someone_has_said_so(stage, marks, settings, calls):
    stage.write(1, 10, *marks)
    stage.start(**settings)
    assert run_together(stage, [1], [2, 3], [4]) == [[10], [20, 30], [40]]
    assert stage.calls() == calls


@pytest.mark.parametrize(
    ("size", "waiting", "seconds", "taken"),
    [(64, 64, 0.001, 32), (64, 64, 0.005, 64), (64, 100, 0.001, 64), (16, 16, 0, 16)],
)
def test_a_quick_model_takes_a_crowd_in_halves(size, waiting, seconds, taken):
    assert overlapping(range(size), waiting, seconds) == range(taken)


def test_a_version_may_bring_its_own_parameters(stage):
    (stage.write(1, 1) / "batching_params.pbtxt").write_text("max_batch_size { value: 2 }")
    stage.start(batching_by_version=True)
    run_together(stage, 1, 2, 3)
    assert stage.calls() == [[1, 2], [3]]
    assert stage.predict([1, 2, 3]) == (400, "the request has 3 rows, but max_batch_size is 2.")


def test_other_shapes_get_batches_of_their_own_unless_padding_is_on(stage):
    stage.write(1, 1)
    stage.start(batching=Batching())
    assert run_together(stage, [[1]], [[2, 3]], [[4]]) == [[[1]], [[2, 3]], [[4]]]
    stage.start(batching=Batching(pad=True))
    assert run_together(stage, [[5]], [[6, 7]]) == [[[5]], [[6, 7]]]
    assert stage.calls()[:3] == [[[1], [4]], [[2, 3]], [[5, 0], [6, 7]]]


def test_neither_joining_nor_padding_makes_a_batch_of_any_size(stage):
    stage.write(1, 1)
    stage.start(batching=Batching(pad=True), limits={"body_bytes": 200, "queued_bytes": 300})
    wide = [[9] * 20]
    assert run_together(stage, wide, [[1]], [[2]]) == [wide, [[1]], [[2]]]
    assert run_together(stage, [3] * 15, [4] * 15) == [[3] * 15, [4] * 15]
    assert stage.calls() == [wide, [[1], [2]], [3] * 15, [4] * 15]


def test_a_large_request_is_split_or_run_whole(stage):
    stage.write(1, 2)
    stage.start(batching=Batching(batch_rows=2, request_rows=5))
    assert stage.predict([1, 2, 3, 4, 5]) == [2, 4, 6, 8, 10]
    stage.start(batching=Batching(batch_rows=2))
    assert stage.predict([6, 7, 8]) == [12, 14, 16]
    assert stage.calls() == [[1, 2], [3, 4], [5], [6, 7, 8]]


@pytest.mark.parametrize("second", [[7, 8, 9], [0, 1, 2]])
def test_max_batch_size_holds_whatever_the_values_are(second):
    signature = Signature((Port("a", "int64", None), Port("b", "int64", None)), ())
    interface = Interface("any", {"s": signature})
    queue = scheduler.Scheduler(interface, Batching(2, 2), Limits(), ModelMetrics())
    queue.close("it was admitted.")
    with pytest.raises(ServingError, match="3 rows, but max_batch_size is 2"):
        asyncio.run(queue.predict("s", {"a": np.array([4, 5, 6]), "b": np.array(second)}))


def test_with_a_timeout_a_batch_waits_until_it_is_full_or_due(stage):
    stage.write(1, 1)
    stage.start(batching=Batching(3, wait_seconds=3600))
    answers = [*stage.enqueue(1, 2), stage.send(3)]
    assert [answer.result(WAIT) for answer in answers] == [1, 2, 3]
    stage.start(batching=Batching(3, wait_seconds=0.01))
    assert stage.predict(4) == 4
    assert stage.calls() == [[1, 2, 3], [4]]


def test_overlapping_requests_gather_but_a_lone_one_never_waits(monkeypatch):
    for name in ("_SHORT_RUN_SECONDS", "_GATHER_SECONDS_EACH", "_GATHER_SECONDS"):
        monkeypatch.setattr(scheduler, name, 3600)
    ports, batches, answers = (Port("x", "int64", None),), [], []
    interface = Interface("", {"s": Signature(ports, ports)})
    queue = scheduler.Scheduler(interface, Batching(), Limits(), ModelMetrics())

    async def arrive():
        answers.append(asyncio.create_task(queue.predict("s", {"x": np.array([len(answers)])})))
        await asyncio.sleep(0)

    async def run(signature, inputs, outputs):
        batches.append(inputs["x"].tolist())
        if batches[-1] == [1]:
            await arrive()
        return inputs

    async def main():
        worker = asyncio.create_task(queue.work(run, lambda: True))
        for _ in range(4):
            await arrive()
            await asyncio.wait_for(answers[-1], WAIT)
        worker.cancel()

    asyncio.run(main())
    assert batches == [[0], [1], [2, 3], [4]]


def test_a_bad_request_fails_alone_and_learns_nothing_of_the_others(stage):
    stage.write(1, 2, "independent")
    stage.start()
    answers = run_together(stage, 1, 2, stage.REFUSED, 4, 5)
    assert answers == [2, 4, (400, "refused [-3]"), 8, 10]


def test_a_request_that_crashes_the_model_fails_alone(stage):
    stage.write(1, 2, "independent")
    stage.start()
    first, fatal, last = run_together(stage, 1, stage.FATAL, 3)
    assert (first, fatal[0], last) == (2, 500, 6)


def test_outputs_that_are_not_rows_are_never_shared(stage):
    stage.write(1, 1)
    stage.start(batching=Batching(4, 8))
    assert run_together(stage, [1, 2], [3], signature_name="sum") == [3, 3]
    assert stage.predict([1] * 6, signature_name="sum") == 6


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"limits": {"queued_requests": 2}}, "--max_queued_requests"),
        ({"limits": {"queued_bytes": 20, "body_bytes": 1000}}, "--max_queued_bytes"),
        ({"batching": Batching(queue_rows=2)}, "max_enqueued_batches"),
    ],
)
def test_a_full_queue_refuses_at_once(stage, settings, limit):
    stage.write(1, 1)
    stage.start(**settings)
    release = stage.occupy()
    answers = stage.enqueue(1, 2)
    assert stage.predict(3) == (503, f"the model's queue is full ({limit}). Try later.")
    release()
    assert [answer.result(WAIT) for answer in answers] + [stage.predict(4)] == [1, 2, 4]


def test_a_request_that_misses_its_deadline_in_the_queue_is_never_run(stage):
    stage.write(1, 1)
    stage.start(network={"rest_seconds": 0.3})
    stage.send(stage.HELD)
    _, release = stage.held()
    assert stage.predict(7) == (504, "gave up after 0.3 s of waiting for the model.")
    release()
    stage.until(lambda: stage.predict(8) == 8)
    assert [7] not in stage.calls()


def test_a_request_whose_client_has_left_is_never_run(stage):
    stage.write(1, 1)
    server = stage.start()
    release = stage.occupy()
    with server.connect() as connection:
        connection.request("POST", "/v1/models/m:predict", json.dumps({"inputs": [7]}))
        stage.until(stage.queued)
    stage.until(lambda: not stage.queued())
    release()
    assert (stage.predict(8), stage.calls()) == (8, [[8]])


@pytest.mark.parametrize(
    ("ids", "second", "rows"),
    [
        ([5, 6], [7, 8], 2),
        ([5], [0], 1),
        ([5, 6], [0, 1], 2),
        ([5, 6], [[0], [1]], 2),
        ([5, 6, 7], [4, 4], 0),
        ([5, 6], [[0, 0], [0, 1]], 2),
        ([5, 6], [0.0, 1.0], 2),
        ([5], 3, 0),
    ],
)
def test_rows_are_counted_by_shapes_whatever_the_values(ids, second, rows):
    signature = Signature((Port("a", "int64", None), Port("b", "int64", None)), ())
    assert count_rows(signature, {"a": np.array(ids), "b": np.array(second)}, Batching()) == rows


@dataclass(eq=False)
class Waiting:
    key: int
    rows: int
    nbytes: int = 0
    due: float = 0


@given(st.lists(st.builds(Waiting, st.integers(0, 2), st.integers(1, 6)), min_size=1))
def test_a_batch_begins_with_the_oldest_and_holds_only_its_like_in_order(queue):
    batch = next_batch(queue, 0, 4, 1)
    alike = [request for request in queue if request.key == queue[0].key]
    assert batch == alike[: max(len(batch), 1)]
    assert len(batch) == 1 or sum(request.rows for request in batch) <= 4
    assert batch == alike or sum(request.rows for request in alike[: len(batch) + 1]) > 4
