"""Three workers run every check. Each compares with one process that has the whole batch."""

import copy
import itertools
import pickle
import time
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import cluster, optim
from outsize.cluster import collectives
from outsize.cluster.collectives import barrier
from outsize.errors import ArgumentError, ClusterError, IdError, UnsupportedError
from outsize.kernels.catalog import Kernel, kernels_for
from outsize.kernels.launch import load
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection, access
from outsize.tables.sharded.orders import read_messages
from outsize.train.parallel import no_sync, parallel

ROWS, WIDTH, WORKERS = 31, 19, 3
EVERY = torch.arange(ROWS)
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def compile_a_third_each():
    """On an empty cache most of the time goes here, and every worker would compile every kernel."""
    kernels = [Kernel(name) for name in ("resolve", "insert", "route", "order", "scatter", "group")]
    kernels += [kernel for kernel in kernels_for([WIDTH], ["float32"]) if kernel.dtype]
    for kind in (("bfloat16", WIDTH), ("float16", WIDTH), ("float32", 1)):
        kernels += [Kernel(name, *kind) for name in ("fill", "pool", "sgd")]
    for kernel in kernels[cluster.rank() :: WORKERS]:
        load(kernel)
    barrier(what="compiling")


def run_checks(folder):
    compile_a_third_each()
    warnings.filterwarnings("ignore", ".*will drift apart")  # The references are meant to.
    for function in CHECKS:
        torch.manual_seed(0)
        function(*[folder / "tables"][: function.__code__.co_argcount])
    a_loss_without_any_sharded_table_ends_the_cluster_with_both_sides_shown()
    stay_until_all_are_done(folder)
    return len(CHECKS)


def stay_until_all_are_done(folder):
    """A failed cluster has no barrier, and a slow worker could report another's exit instead."""
    (folder / f"{cluster.rank()}.done").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("*.done"))) < WORKERS and time.monotonic() < deadline:
        time.sleep(0.01)


@check
def workers_admit_evict_and_remove_as_one_process_with_the_whole_batch_would():
    limits = {"seed": 1, "min_count": 4, "max_age": 3}
    spread, copied, whole = (Embedding(None, WIDTH, sharded=s, **limits) for s in (1, 0, 0))
    capped = Embedding(None, WIDTH, sharded=True, max_rows=20)
    optimizer = optim.Adam(parallel(nn.ModuleList([spread, copied, capped])).parameters(), lr=0.1)
    alone = optim.Adam(whole.parameters(), lr=0.1)
    for step in range(12):
        ids = torch.randint(20, (WORKERS, 9)) + 2 * step
        sum(table(ids[cluster.rank()]).sum() for table in (spread, copied, capped)).backward()
        (whole(ids).sum() / WORKERS).backward()
        for each in (optimizer, alone):
            each.step(), each.zero_grad()
        assert 0 < capped.row_count <= 20
    keys = whole.keys().sort().values
    spread.remove(keys[cluster.rank()]), copied.remove(keys[:WORKERS])
    for table in (spread, copied):
        assert torch.equal(table.keys().sort().values, keys[WORKERS:])
        assert_close(table.take(keys[WORKERS:]), whole.take(keys[WORKERS:]))


@check
def each_worker_searches_all_the_rows_with_its_own_queries():
    queries = torch.randn(WORKERS, 2, WIDTH)[cluster.rank(), : cluster.rank()]
    for length in (ROWS, None):
        spread, whole = (Embedding(length, WIDTH, seed=1, sharded=s) for s in (True, False))
        spread(EVERY), whole.add(EVERY, torch.zeros(ROWS, WIDTH))
        assert_close(spread.search(queries, 20), whole.search(queries, 20), rtol=0, atol=0)
        with pytest.raises(ArgumentError, match="NaN or infinity"):
            spread.search(torch.ones(WIDTH) / cluster.rank())


def a_loss_without_any_sharded_table_ends_the_cluster_with_both_sides_shown():
    table = Embedding(ROWS, WIDTH, sharded=True)
    loss = table(EVERY).sum()

    def finish_the_step_and_start_the_next():
        (torch.zeros((), requires_grad=True) if cluster.rank() == 1 else loss).backward()
        table(EVERY)

    with pytest.raises(ClusterError, match="the end of backward") as caught:
        finish_the_step_and_start_the_next()
    assert "a lookup in Embedding(31, 19)" in str(caught.value)


def test_sharded_tables_do_what_one_process_does(tmp_path):
    assert cluster.run(run_checks, tmp_path, workers=WORKERS) == [len(CHECKS)] * WORKERS


def draw_bags(bags, weighted=False):
    lengths = torch.randint(5, (bags,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    scales = torch.rand(len(ids), requires_grad=True) if weighted else None
    return ids, lengths.cumsum(0) - lengths, scales


def joined(batches):
    ids, offsets, scales = zip(*batches, strict=True)
    starts = itertools.accumulate(map(len, ids), initial=0)
    offsets = torch.cat([part + start for part, start in zip(offsets, starts, strict=False)])
    return torch.cat(ids), offsets, None if scales[0] is None else torch.cat(scales)


def own(parts):
    return parts[cluster.rank()]


@check
def bags_and_their_gradients_are_torchs():
    modes = [("sum", False), ("sum", True), ("mean", False), ("max", False)]
    extras = [{}, {"padding_idx": 4}, {"max_norm": 2.0, "padding_idx": 5}]
    for rows, (mode, weighted), extra in itertools.product((ROWS, None), modes, extras):
        ours = EmbeddingBag(rows, WIDTH, mode=mode, sharded=True, **extra)
        theirs = nn.EmbeddingBag.from_pretrained(ours.take(EVERY), False, mode=mode, **extra)
        optimizers = optim.SGD(ours.parameters(), 0.5), torch.optim.SGD(theirs.parameters(), 0.5)
        for sizes in ((6, 0, 9), (0, 1, 0), (3, 3, 3)):
            batches = [draw_bags(size, weighted) for size in sizes]
            ids, offsets, scales = own(batches)
            scales = scales.detach().requires_grad_() if weighted else None
            gradient = torch.randn(sum(sizes), WIDTH)
            found, wanted = ours(ids, offsets, scales), theirs(*joined(batches))
            assert_close(found, own(wanted.split(sizes)))
            found.backward(own(gradient.split(sizes)))
            wanted.backward(gradient / WORKERS)
            if weighted:
                assert_close(scales.grad, own(batches)[2].grad * WORKERS)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        kept = EVERY if rows else EVERY[EVERY != 5]  # A keyed table has no padding row to limit.
        assert_close(ours.take(kept), theirs.weight.detach()[kept])


def sums_asked_for(swap):
    """In the first round, by table."""
    orders = read_messages([message[0] for message in swap.call_args_list[0].args[0]])
    return [sum(order.sums for order in table) for table in orders.values()]


@check
def long_bags_travel_as_sums_and_train_as_in_one_process(folder):
    modes = [("sum", False), ("sum", True), ("mean", False), ("max", False)]
    homes = [(300, {}), (None, {}), (300, {"max_norm": 2.0}), (300, {"dtype": torch.bfloat16})]
    homes += [(rows, {"path": folder, "memory": "8MiB"}) for rows in (300, None)]
    every = torch.arange(300)
    for number, ((rows, home), (mode, weighted)) in enumerate(itertools.product(homes, modes)):
        options = {
            "mode": mode,
            "seed": 1,
            "padding_idx": None if "max_norm" in home else 4,
            **home,
        }
        where = {"path": folder / f"table{number}"} if "path" in home else {}
        spread = EmbeddingBag(rows, WIDTH, sharded=True, **options | where)
        whole = EmbeddingBag(rows, WIDTH, **options | {"path": None, "memory": None})
        optimizers = [optim.SGD(t.parameters(), 0.125, weight_decay=0.5) for t in (spread, whole)]
        # Worker 1 asks for rows, beside two that ask for sums. One bag is all padding.
        batches = []
        for lengths in map(torch.tensor, ([40, 0, 1, 2, 25], [1, 1], [30, 9])):
            ids = torch.randint(300, (int(lengths.sum()),))
            ids[40:41] = ids[::7] = 4
            batches.append((ids, lengths.cumsum(0) - lengths, ids.cos() if weighted else None))
        with mock.patch.object(collectives, "_swap", wraps=collectives._swap) as swap:
            found, wanted = spread(*own(batches)), whole(*joined(batches))
        assert (sums_asked_for(swap) != [0]) == (mode != "max" and cluster.rank() != 1)
        assert_close(found, own(wanted.split([5, 2, 2])))
        gradient = torch.randint(-8, 8, (9, WIDTH)).to(found.dtype)
        found.backward(WORKERS * own(gradient.split([5, 2, 2])))
        wanted.backward(gradient)
        for optimizer in optimizers:
            optimizer.step()
        assert_close(spread.take(every), whole.take(every))
        with torch.no_grad():
            unseen = [(ids + 1).clamp(max=299) for ids, _, _ in batches]
            batches = [(ids, *rest) for ids, (_, *rest) in zip(unseen, batches, strict=True)]
            found, wanted = spread.eval()(*own(batches)), whole.eval()(*joined(batches))
        assert_close(found, own(wanted.split([5, 2, 2])))
        if where:
            spread.close()


@check
def the_smaller_of_rows_and_sums_is_asked_for():
    table = EmbeddingBag(999, WIDTH, mode="sum", sharded=True)
    # 10 bags of 30 ids on one owner: 480 + 168 bytes a bag as sums, and 168 for each distinct row.
    for distinct, sums in ((38, 0), (39, 10)):
        ids = (torch.arange(300) % distinct * WORKERS).view(10, 30)
        with mock.patch.object(collectives, "_swap", wraps=collectives._swap) as swap:
            found = table(ids)
        assert sums_asked_for(swap) == [sums]
        assert_close(found, table.take(ids).sum(1))


@check
def ids_may_have_any_shape_strides_and_type():
    weight = torch.randn(ROWS, WIDTH)
    table = Embedding.from_pretrained(weight, sharded=True, padding_idx=3)
    ids = own(torch.randint(ROWS, (WORKERS, 4, 5, 2)))
    for given in (ids, ids.permute(2, 0, 1), ids.int(), torch.tensor(3), ids[:0]):
        assert torch.equal(table(given), weight[given])
        assert torch.equal(table.take(given), weight[given])
    assert not table(ids).requires_grad
    options = {"include_last_offset": True, "mode": "sum"}
    bag = EmbeddingBag.from_pretrained(weight, sharded=True, **options)
    reference = nn.EmbeddingBag.from_pretrained(weight, **options)
    with torch.inference_mode():
        assert_close(bag(ids[0]), reference(ids[0]))
        offsets = torch.tensor([0, 7, 7, 40])
        assert_close(bag(ids.flatten(), offsets), reference(ids.flatten(), offsets))


def train(table, optimizer, batches, gradients):
    for ids, gradient in zip(batches, gradients, strict=True):
        optimizer.zero_grad(set_to_none=False)
        table(ids).backward(gradient.to(table.weight.dtype))
        optimizer.step()
    return table.take(EVERY)


@check
def every_optimizer_steps_as_on_one_worker():
    rules = [
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (optim.Adagrad, {"lr_decay": 0.1, "eps": 1e-3}),
        (optim.RowwiseAdagrad, {"initial_accumulator_value": 0.1}),
        (optim.Adam, {"eps": 1e-3, "maximize": True}),
    ]
    batches = torch.randint(ROWS, (6, WORKERS, 4))
    batches[1] = 0  # The other two owners get nothing, and must still count the step.
    gradients = torch.randn(6, WORKERS, 4, WIDTH)
    rank = cluster.rank()
    for rows, (kind, options) in itertools.product((ROWS, None), rules):
        spread, whole = (Embedding(rows, WIDTH, 2, seed=1, sharded=flag) for flag in (True, False))
        for table in (spread, whole):  # Decay would show if padding counted as looked up.
            table.put(torch.tensor([2]), torch.ones(1, WIDTH))
        optimizer = kind(spread.parameters(), lr=0.1, **options)
        found = train(spread, optimizer, batches[:, rank], gradients[:, rank])
        reference = kind(whole.parameters(), lr=0.1, **options)
        assert_close(found, train(whole, reference, batches, gradients / WORKERS))
        [state] = optimizer.state.values()
        held = len(access.share_of(spread.weight).matrix)
        assert held < 20
        assert all(len(value) == held for name, value in state.items() if name != "step")


@check
def sixteen_bit_rows_round_as_on_one_worker():
    batches = torch.randint(ROWS, (3, WORKERS, 8))
    gradients = torch.randint(-8, 8, (3, WORKERS, 8, WIDTH)).float()
    for rows, dtype in ((ROWS, torch.bfloat16), (None, torch.bfloat16), (ROWS, torch.float16)):
        spread, whole = (Embedding(rows, WIDTH, seed=1, dtype=dtype, sharded=s) for s in (1, 0))
        ours, reference = (optim.SGD(table.parameters(), lr=2**-9) for table in (spread, whole))
        before = whole.take(EVERY)
        # Multiples of 3, so that the mean is exact in any order.
        mine = batches[:, cluster.rank()], 3 * gradients[:, cluster.rank()]
        found = train(spread, ours, *mine)
        assert torch.equal(found, train(whole, reference, batches, gradients))
        assert not torch.equal(found, before)


@check
def initial_values_are_those_of_one_worker():
    for rows in (ROWS, None):
        torch.manual_seed(cluster.rank())
        spread = Embedding(rows, WIDTH, sharded=True)
        torch.manual_seed(0)
        whole = Embedding(None, WIDTH)
        assert torch.equal(spread.take(EVERY), whole.take(EVERY))
        for table, seed in ((spread, cluster.rank()), (whole, 0)):
            torch.manual_seed(seed)
            nn.init.uniform_(table.weight, -0.1, 0.1)
        assert torch.equal(spread.take(EVERY), whole.take(EVERY))
    tiny = Embedding(2, WIDTH, 1, seed=5, sharded=True)  # Worker 2 holds no row.
    assert torch.equal(tiny(EVERY[:2]), Embedding(2, WIDTH, 1, seed=5).weight)
    tiny(EVERY[:2]).sum().backward()
    optim.Adam(tiny.parameters()).step()
    wide = Embedding(ROWS, WIDTH, sharded=True)
    nn.init.xavier_uniform_(wide.weight)
    assert 0.95 < wide.take(EVERY).abs().max() / (6 / (ROWS + WIDTH)) ** 0.5 <= 1


@check
def only_an_unseen_keys_gradient_is_refused_in_eval_mode():
    table = Embedding(None, WIDTH, padding_idx=0, sharded=True)
    table(EVERY[:5])
    table.eval()(EVERY[:5]).sum().backward()
    with pytest.raises(UnsupportedError, match="looked up in eval mode"):
        table(EVERY).sum().backward()


@check
def unseen_keys_are_left_out_in_eval_mode():
    spread, whole = (EmbeddingBag(None, WIDTH, seed=0, sharded=flag) for flag in (True, False))
    keys = torch.randint(-(2**63), 2**63 - 1, (WORKERS, 4, 2))
    spread(own(keys))
    whole(keys.flatten(0, 1))
    asked = torch.cat([keys[0], own(keys) + 1], 1)
    for table in (spread, whole):
        table.eval()(keys[0]).sum().backward()
        optim.SGD(table.parameters(), lr=1).step()
    assert_close(spread(asked), whole(asked))
    assert spread.row_count == 24
    assert sorted(spread.keys().tolist()) == sorted(keys.flatten().tolist())


@check
def put_and_add_act_on_the_ids_of_all_workers():
    for rows in (ROWS, None):
        spread, whole = (Embedding(rows, WIDTH, seed=0, sharded=flag) for flag in (True, False))
        for method in ("put", "add"):
            ids = torch.randint(ROWS, (25,))
            values = torch.randn(25, WIDTH)
            getattr(spread, method)(own(ids.split([15, 0, 10])), own(values.split([15, 0, 10])))
            getattr(whole, method)(ids, values)
            assert_close(spread.take(EVERY), whole.take(EVERY))
        assert spread.row_count == whole.row_count
        assert sorted(spread.keys().tolist()) == sorted(whole.keys().tolist())


@check
def a_collection_takes_three_rounds_and_sends_no_duplicates():
    sizes = {"a": (ROWS, WIDTH), "b": (None, WIDTH), "c": (ROWS, 1)}
    spread, whole = (EmbeddingBagCollection(sizes, seed=0, sharded=s) for s in (True, False))
    ids = torch.randint(ROWS, (WORKERS, 200, 2))
    with mock.patch.object(collectives, "_swap", wraps=collectives._swap) as swap:
        results = spread(dict.fromkeys(sizes, own(ids)))
        sum(result.square().mean() for result in results.values()).backward()
    asked, _, gradients = (call.args[0] for call in swap.call_args_list)
    orders = read_messages([words for (words,) in asked]).values()
    assert [sum(order.size for order in table) for table in orders] == [ROWS] * 3
    assert sum(len(values) for *_, values in gradients) == ROWS * (2 * WIDTH + 1)
    results = whole(dict.fromkeys(sizes, ids.flatten(0, 1)))
    sum(result.square().mean() for result in results.values()).backward()
    for tables in (spread, whole):
        optim.SGD(tables.parameters(), lr=1).step()
    for name in sizes:
        assert_close(spread[name].take(EVERY), whole[name].take(EVERY))


@check
def tied_tables_accumulate_and_clip_as_in_torch():
    weight = torch.randn(ROWS, WIDTH)
    ids = torch.randint(ROWS, (4, WORKERS, 5, 2))

    def make(embedding, bag, **options):
        pair = nn.ModuleList([embedding(ROWS, WIDTH, _weight=weight.clone(), **options)])
        pair.append(bag(ROWS, WIDTH))
        pair[1].weight = pair[0].weight
        return pair

    def loss(pair, ids):
        return (pair[0](ids[:, 0]) * pair[1](ids)).mean() + pair[0](ids).square().mean()

    ours, theirs = make(Embedding, EmbeddingBag, sharded=True), make(nn.Embedding, nn.EmbeddingBag)
    optimizer = optim.SGD(ours.parameters(), lr=1)
    loss(ours, own(ids[0])).backward()
    with no_sync(ours):
        for step in [1] * 40 + [2]:
            loss(ours, own(ids[step])).backward()
        for early in (optimizer.step, ours[0].weight.grad.norm):
            with pytest.raises(UnsupportedError, match="has not reached the owners"):
                early()
    loss(ours, own(ids[3])).backward()
    for step in [0] + [1] * 40 + [2, 3]:
        loss(theirs, ids[step].flatten(0, 1)).backward()
    assert_close(ours[0].weight.grad.sum(), theirs[0].weight.grad.sum())
    for order, limit in ((2, 3.0), (1, 10.0), (float("inf"), 0.05)):
        norms = [nn.utils.clip_grad_norm_(m.parameters(), limit, order) for m in (ours, theirs)]
        assert_close(*norms)
        assert norms[0] > limit
    for pair in (ours, theirs):
        nn.utils.clip_grad_value_(pair.parameters(), 0.02)
    optimizer.step()
    assert_close(ours[0].take(EVERY), weight - theirs[0].weight.grad)


@check
def a_loss_may_ignore_a_lookup_on_some_workers():
    used, ignored, unused = (Embedding(ROWS, WIDTH, sharded=True) for _ in range(3))
    before = ignored.take(EVERY)
    results = used(EVERY), ignored(EVERY), unused(EVERY)
    (results[0].sum() + (results[1].sum() if cluster.rank() == 1 else 0)).backward()
    optim.SGD(ignored.parameters(), lr=WORKERS).step()
    assert_close(ignored.take(EVERY), before - 1)
    assert unused.weight.grad is None


@check
def an_overflow_in_one_workers_rows_skips_the_step_on_all():
    table = Embedding(ROWS, WIDTH, sharded=True)
    before, scaler = table.take(EVERY), torch.amp.GradScaler("cpu")
    scaler.scale(table(EVERY).sum() + table(EVERY[:1]).sum() * float("inf")).backward()
    scaler.step(optim.SGD(table.parameters(), lr=1))
    assert torch.equal(table.take(EVERY), before)


@check
def bad_input_on_one_worker_is_raised_on_all_and_they_go_on():
    table = EmbeddingBag(ROWS, WIDTH, sharded=True)
    before, rank = table.take(EVERY), cluster.rank()
    place = "" if rank == 1 else "on worker 1, "
    ids = torch.tensor([0, ROWS if rank == 1 else 1])
    for call in (lambda: table(ids, EVERY[:1]), lambda: table.put(ids, torch.ones(2, WIDTH))):
        with pytest.raises(IdError, match=rf"^{place}Emb.*id 31 at position 1 is outside \[0, 31"):
            call()
    with pytest.raises(ArgumentError, match=f"^{place}Emb.*offsets must start at 0"):
        table(EVERY, torch.tensor([int(rank == 1)]))
    with pytest.raises(ArgumentError, match="one row per id"):
        table.add(EVERY, torch.ones(ROWS + rank, WIDTH))
    with pytest.raises(ClusterError, match=r"worker 0 has 9 × 19.*worker 1 has 10 × 19"):
        Embedding(9 + rank, WIDTH, sharded=True)
    assert torch.equal(table.take(EVERY), before)


@check
def a_state_dict_holds_one_share_and_a_whole_table_loads():
    for rows in (ROWS, None):
        spread, whole = Embedding(rows, WIDTH, sharded=True), Embedding(rows, WIDTH)
        whole(EVERY)
        spread.load_state_dict(whole.state_dict())
        twin = Embedding(rows, WIDTH, sharded=True)
        twin.load_state_dict(state := spread.state_dict())
        assert len(state["weight"]) < 20
        for table in (spread, twin, copy.deepcopy(spread)):
            assert torch.equal(table.eval()(EVERY), whole(EVERY))
        assert torch.equal(twin.bfloat16().take(EVERY), whole.take(EVERY).bfloat16())
        state["share"][0] = (cluster.rank() + 1) % WORKERS
        with pytest.raises(RuntimeError, match=r"only the rows of worker .* outsize.train.save"):
            spread.load_state_dict(state)
        with pytest.raises(RuntimeError, match=r"share|worker"):
            whole.load_state_dict(state)

        access.begin_loading(spread.weight)
        values = torch.randn(ROWS, WIDTH)
        kept, places = access.load_rows(spread.weight, EVERY, values)
        assert torch.equal(access.share_of(spread.weight).ids()[places], EVERY[kept])
        assert torch.equal(spread.take(EVERY), values)


@check
def what_would_miss_the_rows_is_refused():
    table = Embedding(ROWS, WIDTH, sharded=True)
    table(EVERY).sum().backward()
    for kind in (torch.optim.SGD, torch.optim.Adam):
        with pytest.raises(UnsupportedError, match=r"sharded table.*outsize\.optim"):
            kind(table.parameters(), lr=1).step()
    with pytest.raises(UnsupportedError, match=r"sharded table cannot be pickled.*train\.save"):
        pickle.dumps(table)
    with pytest.raises(UnsupportedError, match="sharded table holds no values"):
        torch.ones(WIDTH) @ table.weight.T


def test_with_one_worker_a_sharded_table_trains_and_loads_as_torchs():
    ours, theirs = Embedding(ROWS, WIDTH, 2, sharded=True), nn.Embedding(ROWS, WIDTH, 2)
    theirs.load_state_dict(ours.state_dict())
    assert not theirs.weight[2].any()
    for table, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        (table(EVERY[:9]) - 1).square().sum().backward()
        kind(table.parameters(), lr=0.1).step()
    assert_close(ours.take(ours.keys()), theirs.weight.detach())
