import functools

import pytest
import torch
import torch.distributed as dist

from outsize import cluster
from outsize.cluster import collectives
from outsize.errors import ArgumentError, ClusterError


def operands(rank):
    random = torch.Generator().manual_seed(rank)
    shapes = [(), (0, 3), (5, 7), (1,), (300, 400), (2_300_001,)]
    floats = [torch.randn(shape, generator=random) for shape in shapes]
    return [*floats, floats[2].bfloat16(), (floats[4] * 99).long(), floats[4].double().t()]


def reduce_everything():
    me, count = cluster.rank(), cluster.size()
    for op, combine in {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}.items():
        tensors = operands(me)
        collectives.all_reduce(tensors, op, what=op)
        for found, *parts in zip(tensors, *map(operands, range(count)), strict=True):
            assert torch.equal(found, functools.reduce(combine, parts))
    whole = torch.ones(4, 6)
    collectives.all_reduce([whole[:, ::2]], what="a view")
    assert whole.tolist() == [[count, 1] * 3] * 4
    collectives.all_reduce([], what="nothing")


def exchange_everything():
    me, everyone = cluster.rank(), range(cluster.size())

    def parcel(source, to):
        return [torch.full((n,), source * 10 + to) for n in (to, 200_000 * source, 3, 2_200_000)]

    found = collectives.exchange({to: parcel(me, to) for to in everyone}, everyone, what="all")
    torch.testing.assert_close(found, {source: parcel(source, me) for source in everyone})
    after, before = (me + 1) % len(everyone), (me - 1) % len(everyone)
    assert collectives.exchange({after: []}, [before], what="ring") == {before: []}
    assert collectives.exchange({}, [], what="alone") == {}


def broadcast_and_gather():
    me, last = cluster.rank(), cluster.size() - 1
    for length in (4, 3000):
        expected = torch.arange(length * 2000.0).view(length, 2000)
        assert collectives.broadcast(expected if me == last else None, last, what="a").equal(
            expected
        )
        target = torch.nn.Parameter(expected if me == 0 else torch.zeros(2000, length).t())
        assert collectives.broadcast(target, 0, what="b") is target
        assert target.equal(expected)
    long_name = "x" * 5_000_000  # Its header does not fit in an envelope.
    found = collectives.gather_objects({"rank": me}, what=long_name)
    assert found == [{"rank": rank} for rank in range(last + 1)]
    collectives.barrier(what="end")


def everything():
    reduce_everything()
    exchange_everything()
    broadcast_and_gather()


@pytest.mark.parametrize("workers", [2, 3])
def test_collectives_give_what_one_process_computes(workers):
    def work():
        everything()
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert cluster.run(work, workers=workers) == [workers] * workers


def test_collectives_are_trivial_outside_a_cluster():
    everything()
    with pytest.raises(ArgumentError, match="sum, max, min"):
        collectives.all_reduce([], "mean", what="a")


def reduce(*tensors, op="sum", what="a"):
    return lambda: collectives.all_reduce(tensors, op, what=what)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            reduce(torch.ones(1), torch.ones(2, 3)),
            reduce(torch.ones(1), torch.ones(3, 2)),
            r"worker 0 .* then float32\[2, 3\], but worker 1 .* then float32\[3, 2\]",
        ),
        (reduce(torch.ones(2)), reduce(torch.ones(2).int()), r"float32\[2\], but .* int32\[2\]"),
        (reduce(), reduce(op="max"), r"\(sum\) \"a\", but worker 1 is in all_reduce \(max\)"),
        (reduce(), reduce(what="b"), '"a", but worker 1 .* "b"'),
        (
            lambda: cluster.send(torch.ones(5_000_000), 1),
            lambda: collectives.barrier(what="end"),
            r'worker 0 is in send, with float32\[5000000\] .* worker 1 is in barrier "end"',
        ),
        (
            lambda: collectives.broadcast(torch.ones(3), 0, what="a"),
            lambda: collectives.broadcast(torch.ones(4), 0, what="a"),
            r"sends float32\[3\] .* expects float32\[4\]",
        ),
        (lambda: cluster.recv(1), lambda: cluster.recv(0), "wait for each other: .* recv.* recv"),
    ],
)
def test_both_workers_see_both_sides_of_a_disagreement(first, second, message):
    def work():
        with pytest.raises(ClusterError, match=message) as caught:
            (first, second)[cluster.rank()]()
        with pytest.raises(ClusterError, match="cannot be used again"):
            collectives.barrier(what="later")
        return str(caught.value)

    assert len(set(cluster.run(work))) == 1
