"""Bounded tables, against a dictionary that follows the manual."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from outsize import bundles, optim, train
from outsize.bundles.manifest import read_manifest
from outsize.errors import ArgumentError, UnsupportedError
from outsize.feed import Feed
from outsize.kernels.jobs import ABSENT
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection, bundled, usage
from outsize.tables.index import build_index, erase_keys, find_keys

WIDTH = 4
LIMITS = {"min_count": 3, "max_rows": 64, "max_age": 9}
STEADY = torch.arange(5) - 10
PLACES = pytest.mark.parametrize("on_disk", [False, True], ids=["in memory", "on disk"])


def batch(step, count=60):
    """Five steady keys, and others that drift: slowly at first, and then faster."""
    drawn = torch.randint(40, (count,), generator=torch.Generator().manual_seed(step))
    return torch.cat([STEADY.repeat(3), (drawn + step * (2 if step < 25 else 9)) * 10**12])


def build(folder=None, memory="32KiB", **limits):
    options = {"path": folder, "memory": memory} if folder else {}
    table = Embedding(None, WIDTH, seed=1, **options, **limits)
    return {"model": table, "optimizer": optim.Adam(table.parameters(), lr=0.1)}


def run(steps, model, optimizer):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).sin().sum().backward()
        optimizer.step()


def contents(table):
    keys = table.keys().sort().values
    return keys, table.take(keys)


def as_documented(steps, min_count, max_rows, max_age):
    used, counts = {}, Counter()
    for step in steps:
        ids = batch(step).tolist()
        counts.update(key for key in ids if key not in used)
        used |= {key: step for key in ids if key in used or counts[key] >= min_count}
        counts = Counter({key: count for key, count in counts.items() if key not in used})
        kept = max_rows - max_rows // 16 if len(used) > max_rows else max_rows
        newest = sorted(used, key=lambda key: (used[key], key))[-kept:]
        used = {key: used[key] for key in newest if step - used[key] < max_age}
        yield sorted(used)


@PLACES
def test_keys_come_and_go_as_documented_and_steady_rows_keep_their_bits(on_disk, tmp_path):
    bounded, free, sizes = build(tmp_path if on_disk else None, **LIMITS), build(), set()
    for step, expected in enumerate(as_documented(range(50), **LIMITS)):
        run([step], **bounded)
        assert sorted(bounded["model"].keys().tolist()) == expected
        sizes.add(bounded["model"].row_count)
    assert max(sizes) in range(60, 65)
    run(range(50), **free)
    assert torch.equal(bounded["model"].take(STEADY), free["model"].take(STEADY))


def test_a_key_that_waits_is_left_out_of_its_bag_unless_it_is_put():
    tables = EmbeddingBagCollection({"a": (None, WIDTH)}, features={"b": "a"}, min_count=2)
    tables["a"].put(tensor([1]), torch.ones(1, WIDTH))
    assert tables({"a": tensor([[1, 2]])})["a"].tolist() == [[1] * WIDTH]
    tables.eval()({"a": tensor([2, 2])})
    assert tables["a"].keys().tolist() == [1]
    found = tables.train()({"a": tensor([2, 3, 2]), "b": tensor([2])})
    assert torch.equal(found["b"][0], found["a"][0])
    assert tables["a"].keys().tolist() == [1, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_lookup_that_checkpointing_repeats_counts_once(reentrant):
    table, factor = Embedding(None, WIDTH, min_count=2), torch.ones((), requires_grad=True)
    for admitted in ([], [1]):
        found = checkpoint(lambda x: table(tensor([1])) * x, factor, use_reentrant=reentrant)
        found.sum().backward()
        assert table.keys().tolist() == admitted


def test_counting_takes_bounded_memory_and_never_admits_early():
    counts = usage.Usage(usage.Limits(min_count=2))
    counts.waiting = waiting = usage.Waiting(room=64)
    for step in range(100):
        keys, places = tensor([-1, *range(10 * step, 10 * step + 10)]), torch.full([11], ABSENT)
        counts.clock = step
        assert counts.admit(keys, places, 1) == step % 2
        assert (places == ABSENT).tolist() == [step % 2 == 1] + [False] * 10
        assert waiting.table().shape[1] <= 64


@PLACES
@pytest.mark.parametrize("resumes_on_disk", [False, True])
def test_a_resumed_run_goes_on_as_an_unbroken_one(on_disk, resumes_on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("outsize.segments.changes._WORTH_SHARING", 1)
    whole, first = build(**LIMITS), build(tmp_path / "a" if on_disk else None, **LIMITS)
    run(range(45), **whole)
    for step in range(33):
        run([step], **first)
        if step > 22:
            train.save(tmp_path / "snapshots", **first)
    second = build(tmp_path / "b" if resumes_on_disk else None, **LIMITS)
    train.load(tmp_path / "snapshots", **second)
    run(range(33, 45), **second)
    assert_close(contents(second["model"]), contents(whole["model"]), rtol=0, atol=0)
    ours, theirs = (each["model"].weight.store.usage for each in (second, whole))
    assert (ours.admitted, ours.evicted) == (theirs.admitted, theirs.evicted)


@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "its folder"])
def test_so_does_a_copy(way, tmp_path):
    folder = tmp_path if way == "its folder" else None
    whole, first = build(**LIMITS), build(folder, **LIMITS)
    run(range(45), **whole)
    run(range(30), **first)
    first["model"].close()
    second = copy.deepcopy(first) if way == "deepcopy" else build(folder, **LIMITS)
    for name in first if way == "state_dict" else ():
        second[name].load_state_dict(first[name].state_dict())
    run(range(30, 45), **second)
    assert_close(contents(second["model"]), contents(whole["model"]), rtol=0, atol=0)


def test_a_state_dict_brings_its_ages_and_counts_to_a_table_on_disk(tmp_path):
    first, second = build(**LIMITS), build(tmp_path, **LIMITS)
    run(range(30), **first)
    second["model"].load_state_dict(first["model"].state_dict())
    for parts in (first, second):
        run(range(30, 32), **parts)
    assert torch.equal(contents(second["model"])[0], contents(first["model"])[0])
    ours, theirs = (each["model"].weight.store.usage for each in (second, first))
    assert (ours.admitted, ours.evicted) == (theirs.admitted, theirs.evicted)


@pytest.mark.parametrize("way", ["state_dict", "deepcopy"])
def test_state_that_has_just_been_copied_follows_a_removal(way):
    first = build()
    run([0], **first)
    second = copy.deepcopy(first) if way == "deepcopy" else build()
    for name in first if way == "state_dict" else ():
        second[name].load_state_dict(copy.deepcopy(first[name].state_dict()))
    for parts in (first, second):
        parts["model"].remove(STEADY[:2])
        run([0], **parts)
    assert_close(contents(second["model"]), contents(first["model"]), rtol=0, atol=0)


@PLACES
def test_a_removed_key_starts_afresh_and_the_others_keep_their_gradients(on_disk, tmp_path):
    parts, twin = build(tmp_path / "table" if on_disk else None), build()
    run([0], **twin)
    train.save(tmp_path / "snapshots", **twin)
    train.load(tmp_path / "snapshots", **parts)
    parts["model"].remove(STEADY[:1])
    for each in (parts, twin):
        each["optimizer"].zero_grad()
        each["model"](batch(0)[1:5]).sum().backward()
        loss = each["model"](batch(0)[15:]).sum()
        if each is parts:
            each["model"].remove(torch.cat([STEADY[1:3], tensor([7])]).int())
        loss.backward()
        each["optimizer"].step()
    keys, rows = contents(twin["model"])
    assert_close(contents(parts["model"]), (keys[3:], rows[3:]), rtol=0, atol=0)

    fresh = build()
    for _ in range(2):  # Adam's step goes by the table, not by the row.
        fresh["model"](tensor([5])).sum().backward()
        fresh["optimizer"].step()
    for each in (fresh, parts):
        run([0], **each)
    assert torch.equal(parts["model"].take(STEADY[:3]), fresh["model"].take(STEADY[:3]))


@PLACES
def test_no_later_file_has_the_bytes_of_a_removed_row(on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    table = Embedding(None, WIDTH, path=tmp_path / "table" if on_disk else None, max_rows=10**6)
    table.add(torch.arange(9000), torch.zeros(9000, WIDTH))
    secret, found = table.take(tensor(8999)).numpy().tobytes(), []
    for _ in range(2):
        folders = [train.save(tmp_path / "snapshots", table=table)]
        folders += [bundles.save(table, (STEADY,), tmp_path / "model")]
        for folder in folders + [tmp_path / "table"] * on_disk:
            files = filter(lambda path: path.is_file(), folder.rglob("*"))
            found.append(any(secret in path.read_bytes() for path in files))
        table.remove(tensor([8999]))
    assert found == [True] * len(found[::2]) + [False] * len(found[::2])


@pytest.mark.parametrize("way", ["snapshot", "state_dict"])
def test_nor_has_one_that_a_resumed_run_saves(way, tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    first, second = (Embedding(None, WIDTH, max_rows=10**6) for _ in range(2))
    first.add(torch.arange(100), torch.zeros(100, WIDTH))
    secret = first.take(tensor(5)).numpy().tobytes()
    if way == "snapshot":
        train.save(tmp_path / "snapshots", table=first)
        first.remove(tensor([4]))
    bundles.save(first, (STEADY,), tmp_path / "model")
    if way == "snapshot":
        train.load(tmp_path / "snapshots", table=second)
        second.remove(tensor([5]))
    else:
        first.remove(tensor([5]))
        second.load_state_dict(first.state_dict())
    folder = bundles.save(second, (STEADY,), tmp_path / "model")
    assert not any(secret in path.read_bytes() for path in folder.rglob("*.safetensors"))


@PLACES
def test_a_bundle_patches_evicted_keys_away(on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    parts, every = (
        build(tmp_path / "table" if on_disk else None, "1MiB", max_rows=1600),
        torch.arange(1700),
    )
    table = parts["model"]
    for ids in (every[:1600], every[1600:]):
        table.train()(ids).sum().backward()
        parts["optimizer"].step(), parts["optimizer"].zero_grad()
        folder = bundles.save(table, (STEADY,), tmp_path / "model")
    [saved] = read_manifest(folder).tables
    assert (saved.rows, len(saved.segments or saved.matrices)) == (1500, 2 + on_disk)
    assert torch.equal(bundles.load(folder)(every), table.eval()(every))
    assert not table(every[:200]).any()


def test_a_runs_metrics_count_the_keys(tmp_path):
    model = nn.Sequential(EmbeddingBag(None, 1, **LIMITS))
    samples = [(batch(step), torch.zeros(1)) for step in range(30)]
    optimizer = optim.SGD(model.parameters())
    train.fit(
        model, Feed(samples, 1, readers=0), nn.MSELoss(), optimizer, epochs=1, folder=tmp_path
    )
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["train"]
    assert last["evicted"] > 0
    assert last["admitted"] - last["evicted"] == model[0].row_count


def test_limits_that_make_no_sense_are_refused():
    for name, value in [("min_count", 0), ("min_count", True), ("max_rows", 1e6), ("max_age", -1)]:
        with pytest.raises(ArgumentError, match=f"{name} must be a whole number"):
            Embedding(None, WIDTH, **{name: value})
    with pytest.raises(ArgumentError, match="max_rows bounds a keyed table"):
        EmbeddingBag(5, WIDTH, max_rows=3)
    with pytest.raises(UnsupportedError, match="none can be removed"):
        Embedding(5, WIDTH).remove(tensor([1]))


@settings(deadline=None, max_examples=60)
@given(st.sets(st.integers(-50, 50), max_size=32), st.sets(st.integers(-50, 50)))
def test_an_index_finds_every_key_that_was_not_erased(held, erased):
    keys = np.array(list(held), np.int64)
    erase_keys(pairs := build_index(torch.from_numpy(keys)), np.array(list(erased), np.int64))
    expected = [-2 if key in erased else row for row, key in enumerate(keys)]
    assert find_keys(pairs, keys, len(keys)).tolist() == expected
    assert int((pairs[:, 1] > 0).sum()) == len(held - erased)


def test_a_gradient_from_eval_mode_reaches_its_own_row_after_a_removal():
    table, keys = Embedding(None, 4), torch.arange(10, 18)
    table(keys)
    optimizer, before = optim.SGD(table.parameters(), lr=1.0), table.take(keys)
    loss = table.eval()(keys[[7]]).sum()
    table.remove(keys[[0]])
    table.put(new := torch.tensor([99]), torch.zeros(1, 4))
    loss.backward()
    optimizer.step()
    before[7] -= 1
    assert torch.equal(table.take(keys[1:]), before[1:])
    assert not table.take(new).any()
