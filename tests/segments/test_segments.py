import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize.segments import reader
from outsize.segments.chain import Chain, find_damage, first_to_merge
from outsize.segments.files import write_removals, write_segment
from outsize.segments.records import Batch, Column, as_bytes, convert, fields, fingerprints
from outsize.storage.checksums import DamagedError

LAYOUT = (Column("weight", "bfloat16", (5,)), Column("sum", "float32", ()))


def write(folder, ids, random):
    records = random.integers(256, size=(len(ids), 14), dtype=np.uint8)
    whole = Batch(ids, records, fingerprints(fields(records, LAYOUT)))
    batches = [Batch(*(a[start : start + 300] for a in whole)) for start in range(0, len(ids), 300)]
    [segment] = write_segment(folder, LAYOUT, batches)
    return segment, dict(zip(ids.tolist(), map(bytes, records), strict=True))


def as_documented(columns):
    """The fingerprint of docs/formats.md, in Python's integers."""
    golden, mask, total = 0x9E3779B97F4A7C15, 2**64 - 1, 0
    words = [column[at : at + 8] for column in columns for at in range(0, len(column), 8)]
    for number, word in enumerate(words, 1):
        x = (int.from_bytes(word, "little") + number * golden) & mask
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & mask
        x = (x ^ x >> 27) * 0x94D049BB133111EB & mask
        total += x ^ x >> 31
    return total & mask


@pytest.mark.parametrize("sizes", [(2,), (8,), (10, 4), (600, 600, 4), (4096,)])
def test_fingerprints_are_the_documented_ones(sizes):
    columns = [np.random.default_rng(n).integers(256, size=(3, n), dtype=np.uint8) for n in sizes]
    expected = [as_documented([bytes(column[row]) for column in columns]) for row in range(3)]
    assert fingerprints(columns).view(np.uint64).tolist() == expected


def test_a_chain_reads_as_a_dictionary_would(tmp_path):
    random = np.random.default_rng(0)
    universe = np.unique([-(2**63), 2**63 - 1, *random.integers(-(2**40), 2**40, 400_000)])
    segments, expected = [], {}
    for count in (300_000, 1, 256, 257, 5000):
        ids = np.unique(
            [*random.choice(universe, count - 1, replace=False), universe[-count % 2 - 1]]
        )
        segment, records = write(tmp_path, ids, random)
        segments.append(segment)
        expected |= records
    chain = Chain.open(tmp_path, segments)
    scanned = [
        pair
        for b in chain.scan(LAYOUT, 100_000)
        for pair in zip(b.ids.tolist(), map(bytes, b.records), strict=True)
    ]
    assert scanned == sorted(expected.items())
    for asked in (universe, universe[::997], universe[:1], universe[:0]):
        held, batch = chain.read(asked, LAYOUT)
        assert asked[held].tolist() == [key for key in asked.tolist() if key in expected]
        assert list(map(bytes, batch.records)) == [expected[key] for key in batch.ids.tolist()]


def test_a_flipped_bit_anywhere_is_named(tmp_path):
    segment, _ = write(tmp_path, np.arange(300) * 3, np.random.default_rng(0))
    assert find_damage(tmp_path, segment) is None
    for path in sorted(tmp_path.iterdir()):
        whole = path.read_bytes()
        for place in [*range(0, len(whole), 97), *range(len(whole) - 32, len(whole), 8)]:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
            assert find_damage(tmp_path, segment).startswith(f"{path} is damaged")
        path.write_bytes(whole[:-1])
        assert find_damage(tmp_path, segment).startswith(f"{path} has {len(whole) - 1:,} bytes")
        path.unlink()
        assert find_damage(tmp_path, segment) == f"{path} is missing."
        path.write_bytes(whole)


@pytest.mark.parametrize("source", ["cached", "cold", "only pread"])
def test_runs_of_ids_and_the_gaps_between_them_read_alike(source, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    ids = np.delete(np.arange(-5000, 400_000), [700, 1024, 30_000, 30_001])
    segment, expected = write(tmp_path, ids, random)
    chain, edges = Chain.open(tmp_path, [segment]), [-(2**63), -5001, -5000, -4300, 25_000, 400_000]
    if source == "only pread":
        functions = reader._c_functions()[0], 0, 0
        monkeypatch.setattr(reader, "_c_functions", lambda: functions)
    for count in (1, 40, 3000, 300_000):
        for path in tmp_path.iterdir() if source == "cold" else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        asked = np.unique([*edges, *random.choice(ids, count)])
        held, batch = chain.read(asked, LAYOUT)
        assert asked[held].tolist() == [key for key in asked.tolist() if key in expected]
        assert list(map(bytes, batch.records)) == [expected[key] for key in batch.ids.tolist()]


@pytest.mark.parametrize(("suffix", "place"), [("index", 80), ("index", 88), ("rows", 70)])
def test_damage_to_a_row_within_a_run_of_ids_is_named(suffix, place, tmp_path):
    segment, _ = write(tmp_path, np.arange(1000), np.random.default_rng(0))
    chain, path = Chain.open(tmp_path, [segment]), tmp_path / f"{segment.name}.{suffix}"
    whole = path.read_bytes()
    for data in (whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], whole[:place]):
        path.write_bytes(data)
        with pytest.raises(DamagedError, match=path.name):
            chain.read(np.array([5, 500]), LAYOUT)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=6), st.sampled_from([8, 16]))
def test_merging_bounds_a_chain_and_what_is_rewritten(pattern, fan_in):
    distinct, chain, added, rewritten = 10**7, [10**7], 0, 0
    for rows in pattern * (600 // len(pattern)):
        chain.append(rows)
        added += rows
        while len(chain[(first := first_to_merge(chain, distinct, fan_in)) :]) > 1:
            chain[first:] = [min(sum(chain[first:]), distinct)]
            rewritten += chain[-1]
        assert sum(chain) < 2 * distinct
        assert len(chain) <= 64
    assert rewritten <= 6 * added


def test_a_removal_hides_the_records_before_it_and_no_later_one(tmp_path):
    random, every = np.random.default_rng(0), np.arange(3000)
    first, expected = write(tmp_path, every[::2], random)
    removals = write_removals(tmp_path, [every[:999:3], every[999::3]], with_parity=True)
    last, again = write(tmp_path, every[::5], random)
    expected = {key: record for key, record in expected.items() if key % 3} | again
    chain = Chain.open(tmp_path, [first, *removals, last])
    for batches in (chain.scan(LAYOUT, 1000), [chain.read(every, LAYOUT)[1]]):
        pairs = (zip(b.ids.tolist(), map(bytes, b.records), strict=True) for b in batches)
        assert [pair for some in pairs for pair in some] == sorted(expected.items())
    removed = np.concatenate([ids for ids, *_ in chain.entries(300, removed=True)])
    assert removed.tolist() == [key for key in every[::3] if key % 5]
    assert chain.readers[0].ids_at(np.array([0, 255, 256, 1499])).tolist() == [0, 510, 512, 2998]

    assert find_damage(tmp_path, *removals) is None
    with (tmp_path / f"{removals[0].name}.index").open("r+b") as file:
        file.write(b"damage")
    assert "is damaged" in find_damage(tmp_path, *removals)


def test_integers_with_a_scale_read_as_their_product_and_other_columns_are_carried():
    stored = Column("weight", "int8", (2,)), Column("scale", "float32", ())
    stored += (count := Column("count", "int64", ()),)
    values = torch.tensor([[-127, 3]], dtype=torch.int8), torch.tensor([0.5]), torch.tensor([9])
    wanted = Column("weight", "float32", (2,)), count, Column("age", "int64", (), fill=-1)
    records = convert(np.concatenate([*map(as_bytes, values)], axis=1), stored, wanted)
    found = [
        c.tensor(part).tolist() for c, part in zip(wanted, fields(records, wanted), strict=True)
    ]
    assert found == [[[-63.5, 1.5]], [9], [-1]]
