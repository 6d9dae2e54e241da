"""A model that finds items for users: the module that is saved, and its answers in original ids."""

import json
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor, nn

from outsize.bundles.bundle import Bundle
from outsize.errors import ArgumentError
from outsize.feed.cells import Column, read_keys
from outsize.feed.lists import SEPARATORS, read_lists
from outsize.feed.records.interactions import Interactions, Ints, places_among
from outsize.tables import Embedding
from outsize.tables.interface import look_up, search_saved

TOP = 10
MOST_ANSWERS = 1 << 22  # users times items, in one call

_METADATA = "retrieval"
_CANDIDATES = 1 << 20  # held at once


class Retrieval(nn.Module):
    """Rows are in the order of their keys. The last row of `users` is for unknown ones."""

    user_keys: Tensor

    def __init__(self, data: Interactions, users: Tensor, items: Tensor) -> None:
        super().__init__()
        unknown = torch.eye(users.shape[1])[-1:]
        self.users = Embedding.from_pretrained(torch.cat([users, unknown]))
        self.items = Embedding.from_pretrained(items)
        ids = [text.encode() for text in data.items.ids.to_pylist()]
        arrays = {
            "user_keys": data.users.keys,
            "item_keys": data.items.keys,
            "id_bytes": np.frombuffer(b"".join(ids), np.uint8),
            "id_starts": np.cumsum([0, *map(len, ids)]),
            "seen_items": data.pairs.columns.astype(np.int32),
            "seen_starts": np.searchsorted(data.pairs.rows, np.arange(len(users) + 2)),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))
        self.metadata = {_METADATA: {"item": data.encoding.categorical[1]}}
        if data.encoding.categorical[1] in data.encoding.zeros:
            self.metadata[_METADATA]["zeros"] = "count"

    def forward(self, categorical: Tensor) -> dict[str, Tensor]:
        keys, count = categorical[:, 0].contiguous(), len(self.user_keys)
        places = torch.searchsorted(self.user_keys, keys).clamp(max=count - 1)
        queries = self.users(torch.where(self.user_keys[places] == keys, places, count))
        scores, places = self.items.search(queries, min(TOP, self.items.num_embeddings))
        return {"places": places, "scores": scores}


def recommends(bundle: Bundle) -> bool:
    return bundle.metadata.get("model") == _METADATA and _METADATA in bundle.metadata


class Best(NamedTuple):
    """[users, top], best first. Where no item is left, the place is -1 and the score 0."""

    places: Ints
    scores: npt.NDArray[np.float32]


class Recommender:
    """Asks a bundle that `outsize train --user --item` saved."""

    def __init__(self, bundle: Bundle) -> None:
        if not recommends(bundle) or not bundle.encoding:
            raise ArgumentError(
                f"{bundle.path} does not recommend items. Train a model with --user and --item."
            )
        facts, exported = bundle.metadata[_METADATA], bundle.program.exported
        self.encoding, self.user, self.item = (
            bundle.encoding,
            *bundle.encoding.inputs,
            facts["item"],
        )
        self.zeros = {self.user: bool(bundle.encoding.zeros), self.item: "zeros" in facts}
        held = {**exported.state_dict, **exported.constants}
        self._tables = {self.user: held["users.weight"], self.item: held["items.weight"]}
        arrays = {name: each.numpy(force=True) for name, each in held.items() if "." not in name}
        self.keys = {self.user: arrays["user_keys"], self.item: arrays["item_keys"]}
        self._seen_starts, self._seen_items = arrays["seen_starts"], arrays["seen_items"]
        buffers = map(pa.py_buffer, (arrays["id_starts"], arrays["id_bytes"]))
        self.ids = pa.LargeStringArray.from_buffers(len(self.keys[self.item]), *buffers)
        self._counts = np.bincount(self._seen_items)
        self._popular = np.argsort(-self._counts, kind="stable")

    def recommend(
        self,
        users: Column,
        top: int = TOP,
        exclude: "Column | None" = None,
        exclude_seen: bool = False,
    ) -> tuple[npt.NDArray[np.object_], npt.NDArray[np.float32]]:
        """Ids and scores, [users, top]. `exclude` has a list of items for each user."""
        places = self.places(self.user, read_keys(self.user, users, zeros=self.zeros[self.user]))
        barred = self.seen(places) if exclude_seen else np.empty(0, np.int64)
        if exclude is not None:
            if len(exclude) != len(places):
                raise ArgumentError(
                    f'"exclude" needs a list for each of the {len(places):,} users, but has '
                    f"{len(exclude):,}."
                )
            keys, starts = read_lists("exclude", exclude, SEPARATORS, zeros=self.zeros[self.item])
            rows = np.arange(len(places)).repeat(np.diff(starts, append=len(keys)))
            barred = np.r_[barred, rows << 32 | self.places(self.item, keys)]
        best = self.best(places, top, barred)
        ids = self.ids.take(pa.array(best.places.ravel(), mask=best.places.ravel() < 0))
        found = ids.fill_null("").to_numpy(zero_copy_only=False)
        return found.reshape(best.places.shape), best.scores

    def places(self, column: str, keys: Ints) -> Ints:
        """Of users or of items. Those that training never saw come after all others."""
        return places_among(self.keys[column], keys)

    def vectors(self, column: str, keys: Tensor) -> Tensor:
        """All zero for a key that training never saw."""
        places, count = self.places(column, keys.numpy()), len(self.keys[column])
        rows = self._rows(column, places.clip(max=count - 1))
        return rows.masked_fill(torch.from_numpy(places >= count)[:, None], 0)

    def seen(self, users: Ints) -> Ints:
        """The pairs that training had for these places, as `best` takes them."""
        users = users.clip(max=len(self.keys[self.user]))
        return spans(self._seen_starts[users], self._seen_starts[users + 1], self._seen_items)

    def best(self, users: Ints, top: int, barred: Ints) -> Best:
        """`barred` holds a position in `users` times 2³², plus the place of an item."""
        items = len(self.ids)
        if top < 1 or min(top, items) * len(users) > MOST_ANSWERS:
            raise ArgumentError(
                f"top is {top:,}, but must be at least 1 and give at most {MOST_ANSWERS:,} items "
                "for all users together."
            )
        top, barred = min(top, items), np.unique(barred)
        found = Best(np.full((len(users), top), -1), np.zeros((len(users), top), np.float32))
        needs = top + np.bincount(barred >> 32, minlength=len(users))
        depths = np.minimum(1 << np.ceil(np.log2(needs)).astype(int), items)
        is_known = users < len(self.keys[self.user])
        for known, depth in set(zip(is_known.tolist(), depths.tolist(), strict=True)):
            alike = np.flatnonzero((is_known == known) & (depths == depth))
            for rows in np.array_split(alike, -(-len(alike) * depth // _CANDIDATES)):
                places, scores = self._candidates(users[rows], depth, known)
                codes = rows[:, None] << 32 | places
                is_free = np.r_[barred, -1][np.searchsorted(barred, codes)] != codes
                ranks = is_free.cumsum(1) - 1
                row, at = np.nonzero(is_free & (ranks < top))
                found.places[rows[row], ranks[row, at]] = places[row, at]
                found.scores[rows[row], ranks[row, at]] = scores[row, at]
        return found

    def _candidates(self, users: Ints, depth: int, known: bool) -> Best:
        if not known:
            places = np.broadcast_to(self._popular[:depth], (len(users), depth))
            shares = self._counts[places] / len(self.keys[self.user])
            return Best(places, shares.astype(np.float32))
        weight, queries = self._tables[self.item], self._rows(self.user, users)
        with torch.no_grad():
            scores, found = search_saved(weight, None, queries, depth, None, "")
        return Best(found.numpy(), scores.numpy())

    def _rows(self, column: str, places: Ints) -> Tensor:
        layout = json.dumps([{"settings": {"label": column}, "tensors": ["weight", "ids"]}])
        with torch.no_grad():
            return look_up([self._tables[column], torch.from_numpy(places)], layout, None)[0]


def spans(starts: Ints, stops: Ints, items: Ints) -> Ints:
    """For each span of `items`: its position times 2³², plus each item in it."""
    lengths = stops - starts
    rows = np.arange(len(starts)).repeat(lengths)
    at = np.arange(len(rows)) + (starts - (lengths.cumsum() - lengths))[rows]
    return np.asarray(rows << 32 | items[at])
