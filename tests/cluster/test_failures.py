import ctypes
import os
import signal
import time

import pytest
import torch

from outsize import cluster
from outsize.cluster import collectives, membership
from outsize.errors import ClusterError, DataError


def test_a_killed_worker_ends_every_wait_even_if_its_child_lives(tmp_path):
    def work():
        collectives.barrier(what="start")
        if cluster.rank() == 0:
            if not os.fork():
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ClusterError) as caught:
            cluster.recv(cluster.rank() - 1)
        (tmp_path / str(cluster.rank())).write_text(str(caught.value))

    with pytest.raises(ClusterError, match=r"^worker 0 \(pid \d+\) was killed by SIGKILL"):
        cluster.run(work, workers=3, timeout=600)
    assert [path.read_text()[:13] for path in tmp_path.iterdir()] == ["worker 0 (pid"] * 2


@pytest.mark.parametrize("awaited", [True, False])
def test_a_frozen_worker_is_named(awaited):
    def work():
        collectives.barrier(what="start")
        if cluster.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif awaited:
            cluster.send(torch.ones(5_000_000), 1)

    with pytest.raises(ClusterError, match=r"^worker 1 \(pid \d+\) .*did not answer for 1 s"):
        cluster.run(work, timeout=1)


def test_a_worker_that_holds_the_gil_past_the_timeout_is_left_alone():
    def work():
        if cluster.rank() == 1:
            ctypes.PyDLL(None).sleep(3)
        return collectives.gather_objects(cluster.rank(), what="late")

    assert cluster.run(work, timeout=2) == [[0, 1]] * 2


def test_a_worker_that_has_finished_is_not_blamed_while_another_is_slow():
    def work():
        collectives.barrier(what="start")
        if cluster.rank() == 2:
            time.sleep(3)
        return collectives.broadcast(torch.tensor(cluster.rank()), 0, what="a").item()

    assert cluster.run(work, workers=3, timeout=2) == [0] * 3


def test_a_ring_of_waits_through_a_large_broadcast_is_reported():
    def work():
        if cluster.rank() == 2:
            cluster.recv(1)
        collectives.broadcast(torch.ones(3_000_000), 0, what="weights")

    with pytest.raises(ClusterError, match="workers 0, 1 and 2 wait for each other") as caught:
        cluster.run(work, workers=3, timeout=600)
    assert 'worker 1 waits for worker 0 in broadcast from worker 0 "weights"' in str(caught.value)


def test_a_ring_of_waits_through_the_middle_of_a_strided_exchange_is_reported():
    def work():
        if cluster.rank() == 3:
            cluster.recv(1)
        peers = [[1, 2], [0], [0, 3], [2]][cluster.rank()]
        parcel = [torch.ones(1).expand(10_000_000)]
        collectives.exchange(dict.fromkeys(peers, parcel), peers, what="halos")

    with pytest.raises(ClusterError, match="workers 0, 1, 2 and 3 wait for each other"):
        cluster.run(work, workers=4, timeout=600)


def test_a_ring_of_waits_is_reported():
    with pytest.raises(ClusterError, match="workers 0, 1 and 2 wait for each other") as caught:
        cluster.run(lambda: cluster.recv((cluster.rank() + 1) % 3), workers=3, timeout=600)
    assert "worker 2 waits for a tensor from worker 0" in str(caught.value)


def test_a_worker_that_returns_or_exits_early_is_named():
    with pytest.raises(ClusterError, match=r"worker 1 .* had finished while worker 0 waited"):
        cluster.run(lambda: cluster.rank() or cluster.recv(1), timeout=600)
    with pytest.raises(ClusterError, match=r"^worker 1 .* exited with status 0 before"):
        cluster.run(lambda: os._exit(0) if cluster.rank() else cluster.recv(1), timeout=600)


def test_the_first_exception_reaches_the_caller_with_its_traceback():
    def stumble(error):
        if cluster.rank() == 1:
            raise error
        cluster.recv(1)

    with pytest.raises(ClusterError, match=r"(?s)^worker 1 failed with KeyError: 7.* in stumble"):
        cluster.run(stumble, KeyError(7))
    with pytest.raises(DataError) as caught:
        cluster.run(stumble, DataError("line 3 is short"))
    assert str(caught.value) == "line 3 is short"
    assert "in stumble" in caught.value.__notes__[0]


def test_workers_restart_after_a_death_but_not_after_an_exception(caplog):
    def die(times):
        if cluster.rank() == 1 and membership.attempt() < times:
            os._exit(9)
        return collectives.gather_objects(membership.attempt(), what="attempt")

    assert cluster.run(die, 2, max_restarts=2) == [[2, 2]] * 2
    assert "status 9" in caplog.text
    with pytest.raises(ClusterError, match="status 9"):
        cluster.run(die, 2, max_restarts=1)
    with pytest.raises(ClusterError, match="ZeroDivisionError"):
        cluster.run(lambda: 1 / membership.attempt(), max_restarts=1)
