from concurrent.futures import ThreadPoolExecutor

import pytest

from outsize.serve.versions import residency
from outsize.serve.versions.residency import Resident, evictions

MIB = 1 << 20


def test_the_least_recently_used_go_first_and_held_ones_stay():
    residents = [Resident(3, 9, False), Resident(4, 1, True), Resident(2, 5, False)]
    assert [evictions(residents, room) for room in (9, 8, 6, 3)] == [[], [2], [2, 0], None]


@pytest.fixture
def sizes(monkeypatch):
    """Of every process."""
    sizes = {"each": 40 * MIB}
    monkeypatch.setattr(residency, "_memory", lambda _: sizes["each"])
    monkeypatch.setattr(residency, "_MEASURE_SECONDS", 0.02)
    return sizes


def loaded(server):
    return {name for name, model in server.service.models.items() if model.available}


def test_models_load_on_demand_and_the_least_used_make_room(stage, sizes):
    for factor, name in enumerate("mab", 1):
        stage.write(1, factor, model=name)
    server = stage.start("a", "b", on_demand=True, memory_bytes=100 * MIB)
    assert (loaded(server), server.json("/v2/health/ready")[0]) == (set(), 200)
    assert [stage.predict(model=name) for name in "mamb"] == [1, 2, 1, 3]
    assert loaded(server) == {"m", "b"}
    stage.write(2, 20, model="a")
    assert server.states("a") == {2: "AVAILABLE", 1: "END"}
    assert (stage.predict(model="a"), loaded(server)) == (20, {"a", "b"})
    sizes["each"] = 60 * MIB
    stage.until(lambda: stage.predict(model="a") and stage.predict(model="b") == 3)
    stage.until(lambda: len(loaded(server)) == 1)


def test_every_answer_is_right_while_models_take_turns(stage, sizes):
    for factor, name in enumerate("mabc", 1):
        stage.write(1, factor, model=name)
    stage.start("a", "b", "c", on_demand=True, memory_bytes=90 * MIB)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda x: stage.predict(x, "mabc"[x % 4]), range(60)))
    assert answers == [x * (x % 4 + 1) for x in range(60)]


def test_a_model_that_cannot_fit_or_load_is_refused_and_holds_up_no_other(stage, sizes):
    stage.write(1, 1)
    stage.write(1, "broken", model="a")
    stage.write(1, 3, model="b")
    server = stage.start("a", "b", on_demand=True, memory_bytes=30 * MIB)
    for _ in range(2):
        message = 'model "m" takes 40.0 MiB, but --max_model_memory is 30.0 MiB.'
        assert stage.predict() == (429, message)
    assert (stage.predict(model="a")[0], loaded(server)) == (404, set())
    sizes["each"] = MIB
    assert stage.predict(model="b") == 3


def test_a_request_that_is_running_survives_its_models_eviction(stage, sizes):
    stage.write(1, 2)
    stage.write(1, 3, model="a")
    server = stage.start("a", on_demand=True, memory_bytes=50 * MIB)
    assert stage.predict() == 2
    running = stage.send(stage.HELD)
    _, release = stage.held()
    waiting = stage.send(model="a")
    stage.until(lambda: server.service.models["m"].is_asleep)
    release()
    assert (running.result(), waiting.result()) == (-2, 3)


def test_a_real_process_is_measured(stage):
    stage.write(1, 1)
    (pid,) = stage.start().service.models["m"].pids()
    assert MIB < residency._memory(pid) < 500 * MIB
