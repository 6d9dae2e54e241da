"""A user's own loop on several workers, against torch's modules in one process."""

import copy
import functools
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from outsize import cluster, optim
from outsize.cluster import averaging, buckets
from outsize.cluster.collectives import gather_objects
from outsize.cluster.membership import wire
from outsize.cluster.neighbours import SWITCH
from outsize.errors import ArgumentError, ClusterError, UnsupportedError
from outsize.tables import Embedding, EmbeddingBag
from outsize.train.parallel import average_gradients, needs_every_worker, no_sync, parallel

ROWS, WIDTH = 31, 19
EVERY = torch.arange(ROWS)


class Model(nn.Module):
    """Every kind of table. With `plain`, torch's own stand in for them."""

    def __init__(self, plain=False):
        super().__init__()
        self.tables = nn.ModuleList(
            [
                EmbeddingBag(ROWS, WIDTH, sharded=True),
                EmbeddingBag(None, WIDTH, sharded=True),
                EmbeddingBag(ROWS, WIDTH, mode="max"),
                EmbeddingBag(None, WIDTH, padding_idx=7),
                EmbeddingBag(ROWS, WIDTH, max_norm=3.0),
            ]
        )
        nn.init.normal_(self.tables[0].weight, std=0.1)
        self.head = nn.Sequential(nn.Linear(5 * WIDTH, 8), nn.Tanh(), nn.Linear(8, 1))
        for place, table in enumerate(self.tables if plain else ()):
            options = {name: getattr(table, name) for name in ("mode", "padding_idx", "max_norm")}
            self.tables[place] = nn.EmbeddingBag.from_pretrained(rows(table), False, **options)

    def forward(self, ids):
        return self.head(torch.cat([table(ids) for table in self.tables], 1))[:, 0]


def rows(table):
    return table.take(EVERY) if hasattr(table, "take") else table.weight.detach()


def train(plain=False):
    rank, workers = cluster.rank(), cluster.size()
    torch.manual_seed(rank)
    model = parallel(Model(plain))
    optimizer = (torch.optim if plain else optim).Adagrad(model.parameters(), lr=0.1, eps=1e-3)
    data = torch.Generator().manual_seed(0)
    for size in (16, 3, 1, 10, 16):  # Some shares are empty.
        ids, labels = torch.randint(ROWS, (size, 3), generator=data), torch.linspace(0, 1, size)
        scores = model(ids.tensor_split(workers)[rank])
        loss = functional.mse_loss(scores, labels.tensor_split(workers)[rank], reduction="sum")
        optimizer.zero_grad()
        (loss * workers / size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return [*map(rows, model.tables), *(p.detach() for p in model.head.parameters())]


@mock.patch.object(buckets, "_ENOUGH", 64)
def dense_gradients_leave_early_and_have_the_bits_of_a_first_step():
    rank, early = cluster.rank(), []
    torch.manual_seed(rank)
    batch = torch.randn(3, 5, requires_grad=True)
    batch.register_hook(
        lambda _: early.append(sum(b.started is not None for b in buckets._buckets))
    )

    def gradients(model, order, *, fails=False):
        model.zero_grad()
        values = batch * 1
        if fails:
            values.register_hook(lambda _: 1 / 0)
        for place in order:
            layer = model[abs(place)]
            values = checkpoint(layer, values, use_reentrant=True) if place < 0 else layer(values)
        values.square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    def negate(parameter):
        parameter.grad.data.neg_()

    plain = [0, 1, 2, 3]
    model = parallel(nn.Sequential(*(nn.Linear(5, 5) for _ in plain)))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(negate)
    # Workers skip layers, take them in other orders, and reach one twice by checkpoints.
    for order in (plain, plain[rank:], plain[:: rank % 2 or -1], [-3, *plain[:3], -3][rank > 0 :]):
        with mock.patch.object(buckets, "_MOST", 0):
            buckets._planned.clear()
            gradients(model, plain)
            wanted = gradients(model, order)
        buckets._planned.clear()
        gradients(model, plain)
        with mock.patch.object(averaging, "all_reduce", wraps=averaging.all_reduce) as late:
            assert_close(gradients(model, order), wanted, rtol=0, atol=0)
        assert late.called == (order[-1] < 0)
        if order is plain:
            assert early[-1] >= 2
            with pytest.raises(ZeroDivisionError):
                gradients(model, plain[::-1], fails=True)
            assert_close(gradients(model, order), wanted, rtol=0, atol=0)


def train_twice_and_check():
    for function in CHECKS if cluster.size() == 2 else ():
        torch.manual_seed(0)
        with warnings.catch_warnings():  # Torch's reference models are meant to train apart.
            warnings.filterwarnings("ignore", ".*will drift apart")
            function()
    if cluster.size() > 1:
        dense_gradients_leave_early_and_have_the_bits_of_a_first_step()
    return train(), train()


@pytest.mark.parametrize(("workers", "shares_memory"), [(1, 1), (2, 1), (4, 0)])
def test_any_number_of_workers_gives_torchs_model_and_the_same_bits_again(
    workers, shares_memory, monkeypatch
):
    monkeypatch.setenv(SWITCH, str(shares_memory))
    if workers == 1:
        results = [train_twice_and_check()]
    else:
        results = cluster.run(train_twice_and_check, workers=workers)
    assert_close(results[0][0], train(plain=True))
    for result in results:
        for run in result:
            assert_close(run, results[0][0], rtol=0, atol=0)


def dense_gradients_only():
    dense_gradients_leave_early_and_have_the_bits_of_a_first_step()
    return bool(wire().arenas)


@pytest.mark.parametrize(("workers", "shares_memory"), [(2, 0), (3, 1)])
def test_buckets_travel_by_sockets_or_shared_memory(workers, shares_memory, monkeypatch):
    monkeypatch.setenv(SWITCH, str(shares_memory))
    assert cluster.run(dense_gradients_only, workers=workers) == [shares_memory] * workers


CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def assert_equal_everywhere(value):
    first, second = gather_objects(value, what="a test")
    assert_close(first, second, rtol=0, atol=0)


@check
def workers_start_from_worker_zeros_state():
    torch.manual_seed(cluster.rank())
    model = nn.Sequential(Embedding(None, WIDTH), nn.Linear(WIDTH, 2), nn.BatchNorm1d(2))
    model(torch.randint(99, (5 + cluster.rank(),)))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert parallel(parallel(model)) is model
    assert_close(model.state_dict(), gather_objects(before, what="a test")[0], rtol=0, atol=0)
    assert needs_every_worker(model)
    assert not needs_every_worker(model.eval())


@check
def keyed_tables_gain_the_same_keys_even_when_frozen():
    for frozen in (False, True):
        table = parallel(Embedding(None, WIDTH, padding_idx=0, max_norm=1.0, _freeze=frozen))
        result = table(torch.tensor([[5, 0, -3, 5], [8, 5, 2**62, 0]])[cluster.rank()])
        assert result.norm(dim=1).max() < 1.001
        assert table.keys().tolist() == [5, -3, 8, 2**62]
        assert_equal_everywhere(table.state_dict())
    if cluster.rank() == 0:  # One worker may evaluate alone.
        table.put(torch.tensor([5]), torch.ones(1, WIDTH))
        with torch.no_grad():
            assert_close(table.eval()(torch.tensor([5, 99])).norm(dim=1), torch.tensor([1.0, 0]))


def parts(table):
    torch.manual_seed(0)
    model = nn.ModuleDict({"ours": table(ROWS, WIDTH), "tied": table(ROWS, WIDTH)})
    model.update({"sparse": nn.Embedding(ROWS, WIDTH, sparse=True), "never": nn.Linear(1, 1)})
    model.update({"dense": nn.Linear(WIDTH, WIDTH), "thawed": nn.Linear(WIDTH, WIDTH)})
    return model


def uneven_loss(model, rank, step):
    """Every parameter is used by both workers, then by one, then by the other."""
    ids = EVERY[3 * rank + step :][:6]
    total = model["tied"](ids).square().sum()
    if step in (0, 1 + rank):
        vectors = model["ours"](ids) * model["sparse"](ids)
        total += checkpoint(model["dense"], vectors, use_reentrant=False).square().mean()
        total += model["thawed"](vectors).sum()
    if rank == 1 and step == 2:
        total += model["tied"].weight.sum()
    return total


@check
def unused_sparse_tied_and_thawed_parameters_accumulate_as_in_torch():
    for paused in (False, True):
        ours, theirs = parts(Embedding), parts(nn.Embedding)
        theirs.load_state_dict(ours.state_dict())
        ours["thawed"].requires_grad_(False)
        parallel(ours)["thawed"].requires_grad_(True)
        optimizer = optim.SGD(ours.parameters(), lr=1)
        for step in range(3):
            with no_sync(ours if paused and step < 2 else nn.Identity()):
                uneven_loss(ours, cluster.rank(), step).backward()
            ((uneven_loss(theirs, 0, step) + uneven_loss(theirs, 1, step)) / 2).backward()
        assert ours["never"].weight.grad is None
        assert ours["sparse"].weight.grad.is_sparse
        assert "gradient of a table" in repr(ours["ours"].weight.grad)
        optimizer.step()
        torch.optim.SGD(theirs.parameters(), lr=1).step()
        assert_close(ours.state_dict(), theirs.state_dict())
        assert_equal_everywhere(ours.state_dict())


@check
def a_worker_without_a_backward_pass_can_still_take_part():
    model = parallel(nn.Sequential(Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 1)))
    if cluster.rank() == 0:
        model(EVERY).sum().backward()
    else:
        average_gradients(model)
    assert model[1].bias.grad == ROWS / 2
    assert_close(model[0].weight.grad, model[1].weight.detach().expand(ROWS, -1) / 2)


@check
def two_models_are_averaged_apart_also_through_reentrant_checkpoints():
    first, second = parallel(nn.Linear(1, 1)), parallel(nn.Linear(1, 1))
    x = torch.full((1,), 1.0 + cluster.rank(), requires_grad=True)
    with no_sync(second):
        (checkpoint(first, x, use_reentrant=True) + first(x) + second(x)).backward()
    assert (first.weight.grad, second.weight.grad) == (3, x)
    torch.autograd.grad(first(x), [x, first.weight])
    average_gradients(second)
    assert (first.weight.grad, second.weight.grad) == (3, 1.5)


def layers(table, **options):
    torch.manual_seed(0)
    weight = torch.randn(ROWS, WIDTH)
    first = table.from_pretrained(weight, False, **options)
    return nn.Sequential(first, nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))


def assert_trains_as_torchs(loss, before=lambda model: None, wrap=lambda model: model):
    """`loss(model, rank)` may do anything that ends in a loss."""
    ours, theirs = wrap(parallel(layers(Embedding, sharded=True))), layers(nn.Embedding)
    before(ours)
    for _ in range(2):
        loss(ours, cluster.rank()).backward()
        for rank in range(2):
            loss(theirs, rank).backward()
        with warnings.catch_warnings(action="error"):
            optim.SGD(ours.parameters(), lr=0.02).step()
        torch.optim.SGD(theirs.parameters(), lr=0.01).step()
        ours.zero_grad()
        theirs.zero_grad()
    [table] = (part for part in ours.modules() if isinstance(part, Embedding))
    assert_close([rows(table), *list(ours.parameters())[1:]], list(theirs.parameters()))


def plain_loss(model, rank):
    return model(EVERY[rank :: 2 + rank]).square().mean()


@check
def workers_may_pass_through_different_numbers_of_checkpoints():
    for reentrant in (True, False):
        saving = functools.partial(checkpoint, use_reentrant=reentrant)

        def branching(model, rank, saving=saving):
            x = model[0](EVERY[rank::3])
            for _ in range(2 * rank):
                x = model[1](saving(lambda x: saving(model[1:3], x), x))
            return model[3](x).square().mean()

        def all_within(model, rank, saving=saving):
            one = torch.ones((), requires_grad=True)
            return saving(lambda one: one * plain_loss(model, rank), one)

        assert_trains_as_torchs(branching)
        assert_trains_as_torchs(all_within)


@check
def a_graph_may_be_passed_twice():
    def twice(model, rank):
        scores = model(EVERY[rank::3])
        scores.mean().backward(retain_graph=True)
        return scores.square().mean()

    assert_trains_as_torchs(twice)


@check
def the_nan_mean_of_an_empty_share_adds_no_gradient():
    assert_trains_as_torchs(lambda model, rank: model(EVERY[: 5 * rank]).square().mean())


@check
def training_goes_on_after_a_backward_pass_that_failed_on_all():
    def fail_halfway(model):
        vectors = model[0](EVERY)
        vectors.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (model[1:](vectors).sum() + model[0](EVERY[:3]).sum()).backward()
        model.zero_grad()

    assert_trains_as_torchs(plain_loss, before=fail_halfway)


@check
def compiled_and_copied_models_train():
    assert_trains_as_torchs(plain_loss, wrap=functools.partial(torch.compile, backend="aot_eager"))
    assert_trains_as_torchs(plain_loss, wrap=lambda model: parallel(copy.deepcopy(model)))


@check
def torchs_tables_train_beside_all_of_ours():
    def build(plain):
        torch.manual_seed(0)
        extra = [nn.EmbeddingBag(ROWS, 1, sparse=flag) for flag in (False, True)]
        return nn.ModuleList([Model(plain), *extra])

    def loss(parts, ids):
        return (parts[0](ids) + (parts[1](ids) * parts[2](ids))[:, 0]).square().mean()

    ours, theirs = parallel(build(False)), build(True)
    optimizers = optim.SGD(ours.parameters(), 0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    for ids in torch.randint(ROWS, (3, 2, 4, 3)):
        loss(ours, ids[cluster.rank()]).backward()
        loss(theirs, ids.flatten(0, 1)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*([*map(rows, [*parts[0].tables, *parts[1:]])] for parts in (ours, theirs)))


@check
def parameters_whose_gradients_share_memory_are_averaged_once():
    pair = parallel(nn.ParameterList([torch.ones(4), torch.ones(4)]))
    scale = torch.full((2, 2), 1.0 + cluster.rank())
    ((pair[0].view(2, 2) + pair[1].view(2, 2)) * scale).sum().backward()
    assert [parameter.grad.tolist() for parameter in pair] == [[1.5] * 4] * 2


@check
def sixteen_bit_copies_stay_equal_under_any_random_state():
    torch.manual_seed(cluster.rank())
    for length, kind in ((ROWS, optim.SGD), (None, optim.SGD), (ROWS, torch.optim.Adam)):
        table = parallel(Embedding(length, WIDTH, dtype=torch.bfloat16))
        optimizer, before = kind(table.parameters(), lr=0.01), rows(table)
        table(torch.randint(ROWS, (9,))).square().sum().backward()
        optimizer.step()
        assert not torch.equal(rows(table), before)
        assert_equal_everywhere(table.state_dict())


@check
def parameters_that_would_drift_apart_draw_one_warning():
    forgotten = layers(Embedding, sharded=True)
    copied = copy.deepcopy(parallel(layers(nn.Embedding)))
    for model, kind, count in ((forgotten, optim.SGD, 4), (copied, torch.optim.SGD, 5)):
        optimizer = kind(model.parameters(), lr=0.1)
        plain_loss(model, cluster.rank()).backward()
        with pytest.warns(UserWarning, match=rf"{count} of this SGD's .*train\.parallel") as caught:
            optimizer.step()
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            optimizer.step()


@check
def a_worker_that_changes_its_copy_alone_is_found_out():
    model = parallel(layers(Embedding))
    optimizer, ids = optim.SGD(model.parameters(), lr=0.1), torch.tensor([0])
    [table] = (module for module in model.modules() if isinstance(module, Embedding))
    for change in (optimizer.step, lambda: table.put(ids, table.take(ids) + 1)):
        state = copy.deepcopy(model.state_dict())
        plain_loss(model, cluster.rank()).backward()
        if cluster.rank() == 1:
            change()
        with pytest.raises(ClusterError, match="differs between workers 0 and 1"):
            plain_loss(model, cluster.rank()).backward()
        model.load_state_dict(state)  # Equal again, though one has written more often.
        optimizer.zero_grad()
    plain_loss(model, cluster.rank()).backward()


@check
def batch_norm_sees_the_whole_batch():
    layers = [
        (nn.BatchNorm1d(3), (3,)),
        (nn.BatchNorm2d(3, momentum=None, affine=False), (3, 2, 5)),
        (nn.BatchNorm1d(3, track_running_stats=False).double().eval(), (3, 4)),
        (nn.SyncBatchNorm(3), (3,)),
    ]
    for layer, shape in layers:
        for parameter in layer.parameters():
            nn.init.normal_(parameter)
        ours = parallel(layer)
        alone = copy.deepcopy(ours) if shape != (3,) else nn.BatchNorm1d(3)
        alone.load_state_dict(ours.state_dict())
        assert needs_every_worker(ours)
        for sizes in ((5, 1), (0, 4)):
            dtype = torch.float64 if len(shape) == 2 else torch.float32
            x, gradient = torch.randn(2, sum(sizes), *shape, dtype=dtype) + 3
            own = x.split(sizes)[cluster.rank()].clone().requires_grad_()
            found, wanted = ours(own), alone(x.requires_grad_())
            found.backward(2 * gradient.split(sizes)[cluster.rank()])
            wanted.backward(gradient)
            assert_close(found, wanted.split(sizes)[cluster.rank()])
            assert_close(own.grad / 2, x.grad.split(sizes)[cluster.rank()])
        assert_close([p.grad for p in ours.parameters()], [p.grad for p in alone.parameters()])
        assert_close(ours.state_dict(), alone.state_dict())
    with pytest.raises(ArgumentError, match="all workers together have 1"):
        ours(torch.ones(cluster.rank(), 3))


@check
def without_sync_batch_norm_worker_zeros_running_statistics_are_kept():
    ours, alone = parallel(nn.BatchNorm1d(3), sync_batch_norm=False), nn.BatchNorm1d(3)
    parallel(ours)
    for batch in torch.randn(2, 2, 4, 3):
        ours(batch[cluster.rank()]).sum().backward()
        alone(batch[0])
    assert_close(ours.state_dict(), alone.state_dict(), rtol=0, atol=0)


@check
def what_could_not_stay_equal_is_refused():
    with pytest.raises(
        ClusterError, match=r'0 has "weight" with shape \(1, 1\).* 1 has .*\(2, 1\)'
    ):
        parallel(nn.Linear(1, 1 + cluster.rank()))
    with pytest.raises(UnsupportedError, match=r"max_norm.*outsize\.tables"):
        parallel(nn.Embedding(3, 3, max_norm=1.0))
    with pytest.raises(ArgumentError, match="has no values yet"):
        parallel(nn.LazyLinear(1))
    model = parallel(nn.Sequential(nn.Linear(1, 1))).append(nn.Linear(1, 1))
    with pytest.raises(ArgumentError, match="added or replaced after"):
        model(torch.ones(1)).backward()
    parallel(model)(torch.ones(1)).backward()


def test_two_hosts_under_torchrun_give_torchs_model(hosts, tmp_path):
    wanted = train(plain=True)
    for rank, (status, output) in enumerate(hosts.torchrun(__file__, tmp_path)):
        assert status == 0, output
        assert_close(torch.load(tmp_path / f"{rank}.pt"), wanted)


if __name__ == "__main__":
    cluster.join()
    torch.save(train(), Path(sys.argv[1]) / f"{cluster.rank()}.pt")
