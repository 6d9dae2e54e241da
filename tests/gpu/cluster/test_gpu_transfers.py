"""With a GPU each, workers use NCCL or the simulator's stand-in. Sharing one, the host."""

import functools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from outsize import cluster
from outsize.cluster import collectives, membership, nccl
from outsize.devices.choice import runtime
from outsize.errors import ArgumentError, ClusterError


@pytest.fixture
def two_gpus(gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")


def operands(rank, device="cpu"):
    random = torch.Generator().manual_seed(rank)
    shapes = [(), (0, 3), (5, 7), (700, 800)]
    made = [torch.randint(99, shape, generator=random).float() for shape in shapes]
    made += [made[2].bfloat16(), made[2].short(), made[3].long(), made[3].double().t()]
    return [*(tensor.to(device) for tensor in made), made[2].clone(), made[3].clone()]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def everything(gpu):
    me, everyone = cluster.rank(), range(cluster.size())
    nccl.BATCH = 1 << 20
    for op, combine in {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}.items():
        collectives.all_reduce(tensors := operands(me, gpu), op, what=op)
        parts = zip(*(operands(rank, gpu) for rank in everyone), strict=True)
        assert_same(tensors, [functools.reduce(combine, each) for each in parts])
    whole = torch.ones(4, 6, device=gpu)
    collectives.all_reduce([whole[:, ::2]], what="a view")
    assert whole.tolist() == [[len(everyone), 1] * 3] * 4

    found = collectives.exchange(dict.fromkeys(everyone, operands(me, gpu)), everyone, what="all")
    assert_same(found, {rank: operands(rank, gpu) for rank in everyone})

    expected = operands(0, gpu)[3]
    target = expected if me == 0 else torch.zeros(800, 700, device=gpu).t()
    assert_same(collectives.broadcast(target, 0, what="into"), expected)

    with runtime().stream(runtime().Stream(gpu)):  # What is sent is made on the caller's stream.
        for tensor in (
            torch.ones(3, 2, device=gpu).t() > 0,
            torch.full((5,), 2j, device=gpu).conj(),
        ):
            if me == 0:
                cluster.send(tensor, 1)
            elif me == 1:
                assert_same(cluster.recv(0), tensor)
    return membership.wire().nccl is not None


def test_workers_that_share_a_gpu_transfer_through_the_host(gpu):
    def work():
        membership.connect_gpus(gpu)
        return everything(gpu)

    assert cluster.run(work, workers=3) == [False] * 3


@pytest.mark.first
def test_each_worker_has_its_gpu_and_transfers_by_nccl(gpu, two_gpus):
    def work():
        assert runtime().current_device() == cluster.device().index
        by_nccl, swap = [], dist.batch_isend_irecv

        def watched(operations):
            by_nccl.extend(operation.tensor.nbytes for operation in operations)
            return swap(operations)

        dist.batch_isend_irecv = watched
        assert everything(cluster.device())
        assert max(by_nccl) <= 1 << 20 < sum(by_nccl)
        return cluster.device().index, os.environ["NCCL_SOCKET_IFNAME"]

    assert cluster.run(work, gpus="1,0") == [(1, "lo"), (0, "lo")]


@pytest.mark.gpu
@pytest.mark.first
def test_nccl_itself_with_one_gpu(gpu):
    def work():
        watch = membership.wire().watch
        watch.begin = lambda *_: None  # A worker does not meet itself.
        link = nccl.Nccl(gpu, watch, [])
        link.all_reduce(total := torch.arange(5.0, device=gpu), "sum")
        assert total.tolist() == [0, 1, 2, 3, 4]
        given = operands(0, gpu)[:-2]
        taken = list(map(torch.zeros_like, given))
        link.swap({0: given}, {0: taken}, "itself")
        assert_same(taken, given)
        return link.close()

    assert cluster.run(work, gpus=0) == [True]


@pytest.mark.parametrize("destroys", [False, True])
def test_a_group_is_aborted_at_the_end_unless_the_user_has_destroyed_it(gpu, destroys):
    def work():
        link, aborts = nccl.Nccl(gpu, membership.wire().watch, []), []
        kind, abort = type(link._group), type(link._group).abort
        if destroys:
            dist.destroy_process_group()
        kind.abort = lambda group: aborts.append(abort(group))
        return link.close(), len(aborts)

    assert cluster.run(work, gpus=0) == [(True, 0 if destroys else 1)]


def test_a_slow_end_of_nccl_does_not_cut_a_sound_exit_short(two_gpus, tmp_path):
    def work():
        link = membership.wire().nccl
        abort = type(link._group).abort

        def slowly(group):
            time.sleep(0.5)
            abort(group)
            (tmp_path / str(cluster.rank())).touch()

        type(link._group).abort, nccl._HURRIED_CLOSE = slowly, 0

    cluster.run(work, gpus="0,1")
    assert {path.name for path in tmp_path.iterdir()} == {"0", "1"}


def test_workers_that_disagree_on_the_device_are_told(gpu):
    def work():
        collectives.all_reduce([torch.ones(2, device=gpu if cluster.rank() else "cpu")], what="a")

    with pytest.raises(ClusterError, match=r"float32\[2\], but worker 1 .*float32\[2\] on a GPU"):
        cluster.run(work)


def test_workers_that_disagree_on_a_shape_never_reach_nccl(two_gpus):
    def work():
        tensor = torch.ones(2 + cluster.rank(), device=cluster.device())
        collectives.all_reduce([tensor], what="a")

    with pytest.raises(ClusterError, match=r"float32\[2\] on a GPU, but .*float32\[3\] on a GPU"):
        cluster.run(work, gpus="0,1")


@pytest.mark.parametrize(
    ("call", "number", "timeout", "message"),
    [
        ("all_reduce", signal.SIGKILL, 600, "was killed or crashed"),
        ("batch_isend_irecv", signal.SIGSTOP, 2, "did not answer for 2 s"),
    ],
)
def test_a_worker_that_is_lost_within_nccl_ends_the_wait(
    two_gpus, tmp_path, call, number, timeout, message
):
    def work():
        tensor = torch.ones(1 << 20, device=cluster.device())
        if cluster.rank() == 1:
            setattr(dist, call, lambda *_, **__: os.kill(os.getpid(), number))
        try:
            collectives.all_reduce([tensor], what="a")
            collectives.broadcast(tensor, 1, what="b")
        except ClusterError as error:
            assert membership.wire().nccl.closing.is_set()
            (tmp_path / "seen").write_text(str(error))
            raise

    with pytest.raises(ClusterError, match="worker 1"):
        cluster.run(work, gpus="0,1", timeout=timeout)
    assert message in (tmp_path / "seen").read_text()


def test_a_gpu_that_does_not_exist_starts_no_worker(gpu_count, tmp_path):
    with pytest.raises(ArgumentError, match=f"GPU {gpu_count} does not exist"):
        cluster.run((tmp_path / "ran").touch, gpus=[0, gpu_count])
    with pytest.raises(ArgumentError, match="each GPU gets one worker"):
        cluster.run((tmp_path / "ran").touch, gpus=0, workers=2)
    assert not (tmp_path / "ran").exists()


def test_a_host_with_more_workers_than_gpus_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ArgumentError, match="this host has 2 workers"):
        cluster.join(gpus="0")
