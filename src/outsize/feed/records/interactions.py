"""Read who met which item, and what the other columns say about the users and the items.

Users and items are numbered in the order of their keys, so the order of the rows does not matter.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from outsize.errors import DataError
from outsize.feed.cells import MISSING, CellError, read_keys
from outsize.feed.encoding import Encoding
from outsize.feed.names import listed
from outsize.feed.records.dataset import Files, Listener, Reading, describe, find_files
from outsize.feed.records.kinds import Wanted, decide, settings_of
from outsize.feed.records.rows import DecimalMarks, Rows
from outsize.feed.records.survey import Survey, as_texts

Ints = npt.NDArray[np.int64]

_BINS = 10  # of a number
_SLIPS = 0.05  # of the disagreement that chance would give, which a column of the user may have
_FEWEST_REPEATS = 10


class Pairs(NamedTuple):
    """Distinct, and in order. An amount is the number of rows, or the sum of their weights."""

    rows: Ints
    columns: Ints
    amounts: npt.NDArray[np.float64]

    @classmethod
    def of(cls, rows: Ints, columns: Ints, amounts: npt.NDArray[np.floating]) -> "Pairs":
        codes, places = np.unique(rows << 32 | columns, return_inverse=True)
        return cls(codes >> 32, codes & 0xFFFFFFFF, np.bincount(places, amounts).astype(float))

    @property
    def codes(self) -> Ints:
        return self.rows << 32 | self.columns

    def where(self, kept: npt.NDArray[np.bool_]) -> "Pairs":
        return Pairs(self.rows[kept], self.columns[kept], self.amounts[kept])


class Side(NamedTuple):
    """The users, or the items."""

    keys: Ints  # ascending
    ids: pa.Array  # as each was first spelled
    traits: Pairs  # who has which of the other columns' values


@dataclass(frozen=True)
class Interactions:
    encoding: Encoding  # whose two columns are the user and the item
    users: Side
    items: Side
    pairs: Pairs
    valid: Pairs | None  # of files of their own


def read_keyed(rows: Rows, name: str, zeros: bool) -> Ints:
    try:
        return read_keys(name, rows.columns[name], zeros=zeros)
    except CellError as error:
        raise rows.located(error) from None


def is_named(keys: Ints) -> npt.NDArray[np.bool_]:
    return np.asarray(keys != read_keys("", [None])[0])


def read_interactions(
    files: Files, valid: "Files | None", wanted: Wanted, scratch: Path, listener: Listener
) -> Interactions:
    """The first two of `wanted.categorical` are the user and the item. All is held in memory."""
    assert wanted.categorical
    user, item, *_ = wanted.categorical
    paths, valid_paths = find_files(files), find_files(valid) if valid else []
    with ExitStack() as stack:
        reading = Reading(wanted, listener, scratch, stack)
        survey, blocks = Survey(None), []
        for rows in reading.first_pass(paths):
            survey.add(replace(rows, columns={name: rows.columns[name] for name in (user, item)}))
            blocks.append({n: as_texts(c).dictionary_encode() for n, c in rows.columns.items()})
        zeros = tuple(filter(survey.mixes_zeros, (user, item)))
        encoding = Encoding(
            (user, item), columns=reading.columns, weight=wanted.weight, zeros=zeros
        )
        keys, weights = _keys(reading, paths, encoding)
        others = _keys(reading, valid_paths, replace(encoding, weight=None))[0] if valid else None
    for name in zeros:
        listener.note(f'In "{name}", leading zeros count: 007 is not 7.')
    kept = np.flatnonzero(is_named(keys).all(1) & (weights > 0))
    if not len(kept):
        raise DataError(f'no row of {describe(paths)} has both a "{user}" and an "{item}".')
    if left := len(keys) - len(kept):
        weightless = ", or with a weight of 0" * bool(wanted.weight)
        listener.note(f'Left out {left:,} rows without a "{user}" or an "{item}"{weightless}.')
    columns = {n: pa.chunked_array(b[n] for b in blocks).combine_chunks() for n in blocks[0]}
    known, firsts, places = zip(
        *(np.unique(each, return_index=True, return_inverse=True) for each in keys[kept].T),
        strict=True,
    )
    once = np.unique(places[0] << 32 | places[1], return_index=True)[1]
    extra = {n: c.take(kept[once]) for n, c in columns.items() if n not in (user, item)}
    extra.pop(str(wanted.weight), None)
    traits = _traits(extra, [each[once] for each in places], wanted, listener)
    users, items = (
        Side(known[at], columns[name].take(kept[firsts[at]]).dictionary_decode(), traits[at])
        for at, name in enumerate((user, item))
    )
    pairs = Pairs.of(places[0], places[1], weights[kept])
    valid_pairs = None if others is None else _beyond(others[is_named(others).all(1)], known)
    return Interactions(encoding, users, items, pairs, valid_pairs)


def _keys(
    reading: Reading, paths: Sequence[Path], encoding: Encoding
) -> tuple[Ints, npt.NDArray[np.float32]]:
    keys, weights = [], []
    for batch in reading.batches(paths, encoding, trains=False):
        keys.append(batch["categorical"].numpy())
        weights.append(batch["weight"].numpy() if encoding.weight else np.ones(len(keys[-1]), "f"))
    return np.concatenate(keys), np.concatenate(weights)


def places_among(known: Ints, keys: Ints) -> Ints:
    """Each key's place in `known`, which ascends. Other keys are numbered on from its end."""
    places = np.searchsorted(known, keys).astype(np.int64)
    is_new = known[places.clip(max=len(known) - 1)] != keys
    places[is_new] = len(known) + np.unique(keys[is_new], return_inverse=True)[1]
    return places


def _beyond(keys: Ints, known: Sequence[Ints]) -> Pairs:
    users, items = map(places_among, known, keys.T)
    return Pairs.of(users, items, np.ones(len(keys)))


def _traits(
    columns: dict[str, pa.Array], owners: Sequence[Ints], wanted: Wanted, listener: Listener
) -> list[Pairs]:
    """The columns have a row for each distinct pair, and `owners` its user and its item."""
    empty = np.empty(0, np.int64)
    found: list[list[Ints]] = [[empty, empty], [empty, empty]]  # for each side: owners and traits
    roles: list[list[str]] = [[], [], []]
    for name, column in columns.items():
        texts, codes = column.dictionary, column.indices.to_numpy()
        is_missing = pc.is_in(pc.utf8_lower(texts), pa.array(sorted(MISSING), texts.type))
        rows = np.flatnonzero(~is_missing.to_numpy(zero_copy_only=False)[codes])
        slips = [_disagreement(each[rows], codes[rows]) for each in owners]
        for side in (side for side in (0, 1) if slips[side] <= _SLIPS):
            holders, firsts = np.unique(owners[side][rows], return_index=True)
            places, values = _values(name, texts.take(codes[rows[firsts]]), wanted)
            _, values, counts = np.unique(values, return_inverse=True, return_counts=True)
            if (shared := counts[values] > 1).any():
                old_owners, old = found[side]
                values = np.unique(values[shared], return_inverse=True)[1] + old.max(initial=-1) + 1
                found[side] = [np.r_[old_owners, holders[places[shared]]], np.r_[old, values]]
                roles[side].append(name)
        roles[2] += [name] * (name not in roles[0] + roles[1])
    titles = ("Columns of the user", "Columns of the item", "Left out, as they describe neither")
    for title, names in zip(titles, roles, strict=True):
        if names:
            listener.note(f"{title}: {listed(names)}")
    return [Pairs.of(who, what, np.ones(len(who))) for who, what in found]


def _disagreement(owners: Ints, values: Ints) -> float:
    """How often a value differs from its owner's first, where 1 is as often as by chance."""
    _, firsts, places = np.unique(owners, return_index=True, return_inverse=True)
    repeats = len(owners) - len(firsts)
    by_chance = repeats * (1 - np.square(np.bincount(values) / max(len(values), 1)).sum())
    if by_chance < _FEWEST_REPEATS:
        return np.inf
    return float(np.count_nonzero(values != values[firsts][places]) / by_chance)


def _values(name: str, texts: pa.Array, wanted: Wanted) -> tuple[Ints, Ints]:
    """Places in `texts`, and a key for the category, the list's item or the number's bin there."""

    def naming(entries: Sequence[str]) -> tuple[str, ...]:
        return tuple(entry for entry in entries if name in settings_of([entry]))

    own = Wanted(
        label=None,
        categorical=naming(wanted.categorical or ()) or None,
        numeric=naming(wanted.numeric),
        dates=naming(wanted.dates),
        lists=(f"{name}=",) if naming(wanted.lists) else (),
        infers=True,
    )
    places, survey = np.arange(len(texts)), Survey(None)
    survey.add(rows := Rows({name: texts}, Path(), range(len(texts)), marks=DecimalMarks(",")))
    try:
        batch = {n: t.numpy() for n, t in rows.encode(decide(own, [name], survey)[0]).items()}
    except DataError:  # Whatever cannot be read as its kind still tells who is alike.
        return places, texts.dictionary_encode().indices.to_numpy()
    if "ids_0" in batch:
        ids = batch["ids_0"]
        return places.repeat(np.diff(batch["offsets_0"], append=len(ids))), ids
    if "numeric" in batch:
        numbers = batch["numeric"][:, 0]
        return places, np.searchsorted(np.sort(numbers), numbers) * _BINS // len(numbers)
    return places, batch["categorical"][:, 0]
