"""Apply a model that recommends to record files: each user's best items, and their score."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from outsize.bundles import Bundle
from outsize.bundles.recommender import MOST_ANSWERS, TOP, Recommender, spans
from outsize.errors import DataError
from outsize.feed.records.file import RecordFile
from outsize.feed.records.interactions import Ints, Pairs, is_named, read_keyed
from outsize.feed.records.layout import Expected
from outsize.feed.records.rows import Rows
from outsize.feed.records.survey import as_texts
from outsize.train.metrics import ranking_metrics
from outsize.train.predictions import Evaluation, read_blocks, write_rows
from outsize.train.progress import Progress

_USERS = 4096  # at once


class Files:
    """Reads the users, or the pairs, of files for one model."""

    def __init__(
        self, bundle: Bundle, progress: Progress, columns: Sequence[str], encoding: str | None
    ) -> None:
        self.model, self.progress = Recommender(bundle), progress
        self._columns, self._encoding = columns, encoding

    def read(
        self, path: Path, names: Sequence[str], *, is_named_by_flag: bool = True
    ) -> Iterator[tuple[Rows, list[Ints]]]:
        model = self.model
        layouts = [model.encoding.columns, [model.user, model.item], names]
        layouts = list(dict.fromkeys(map(tuple, layouts)))
        if is_named_by_flag:
            expected = Expected(names, self._columns, layouts)
        else:
            expected = Expected(names, (), [each for each in (self._columns, *layouts) if each])
        with RecordFile(path, expected, self._encoding) as file:
            for rows in read_blocks(file, names, self.progress):
                yield rows, [read_keyed(rows, name, model.zeros[name]) for name in names]

    def pairs(self, path: Path, *, is_named_by_flag: bool = True) -> Ints:
        """[rows, 2]: the keys of the rows that have both a user and an item."""
        names = self.model.user, self.model.item
        blocks = self.read(path, names, is_named_by_flag=is_named_by_flag)
        keys = np.concatenate([np.empty((0, 2), np.int64), *(np.stack(k, 1) for _, k in blocks)])
        return np.asarray(keys[is_named(keys).all(1)])


class _Exclusions:
    """The pairs of a file, by their users' keys: an unknown user may have some too."""

    def __init__(self, files: Files, path: Path | None) -> None:
        keys = files.pairs(path, is_named_by_flag=False) if path else np.empty((0, 2), np.int64)
        keys = keys[np.argsort(keys[:, 0])]
        model, self._users = files.model, keys[:, 0].copy()
        self._items = model.places(model.item, keys[:, 1])
        is_known = np.isin(self._users, model.keys[model.user]) & (self._items < len(model.ids))
        if path and not (len(keys) and is_known.all()):
            files.progress.note(
                f"{path} has {len(keys):,} pairs. In {np.count_nonzero(~is_known):,} of them, the "
                "model never saw the user or the item."
            )

    def of(self, users: Ints) -> Ints:
        starts, stops = (
            np.searchsorted(self._users, users),
            self._users.searchsorted(users, "right"),
        )
        return spans(starts, stops, self._items)


def write_recommendations(
    files: Files,
    path: Path,
    out: TextIO,
    *,
    top: int = TOP,
    exclude: Path | None = None,
    exclude_seen: bool = False,
    raw: bool = False,
) -> None:
    """Write a header, then the best items of each distinct user, in order of first occurrence."""
    model, excluded = files.model, _Exclusions(files, exclude)
    blocks = [(np.empty(0, np.int64), as_texts([]))]
    for rows, [keys] in files.read(path, [model.user]):
        firsts = _firsts(keys)
        blocks.append((keys[firsts], as_texts(rows.columns[model.user]).take(firsts)))
    firsts = _firsts(keys := np.concatenate([each for each, _ in blocks]))
    keys, ids = keys[firsts], pa.concat_arrays([each for _, each in blocks]).take(firsts)
    write_rows(out, [[name] for name in (model.user, model.item, "rank", "score")], raw=raw)
    users = model.places(model.user, keys)
    step = max(min(_USERS, MOST_ANSWERS // min(top, len(model.ids))), 1)
    for start in range(0, len(keys), step):
        files.progress.advance("recommending", start / len(keys))
        some = slice(start, start + step)
        barred = excluded.of(keys[some])
        barred = np.r_[barred, model.seen(users[some])] if exclude_seen else barred
        places, scores = model.best(users[some], top, barred)
        row, rank = np.nonzero(places >= 0)
        found = ids.take(start + row), model.ids.take(places[row, rank])
        write_rows(out, [*found, pa.array(rank + 1), pa.array(scores[row, rank])], raw=raw)
    if unknown := np.count_nonzero(users >= len(model.keys[model.user])):
        files.progress.note(
            f"The model never saw {unknown:,} of these {len(keys):,} users. They get the popular "
            "items."
        )


def _firsts(keys: Ints) -> Ints:
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    return np.asarray(firsts[is_named(keys[firsts])])


def evaluate_recommendations(files: Files, path: Path, exclude: Path | None = None) -> Evaluation:
    """As in training, a pair that the model has learnt from is neither offered nor looked for."""
    model, keys, excluded = files.model, files.pairs(path), _Exclusions(files, exclude)
    if not len(keys):
        raise DataError(f"{path} has no rows.")
    user_keys, rows = np.unique(keys[:, 0], return_inverse=True)
    users, items = model.places(model.user, user_keys), model.places(model.item, keys[:, 1])
    unseen = {
        name: float(np.mean(places >= len(model.keys[name])))
        for name, places in ((model.user, users[rows]), (model.item, items))
    }
    wanted = Pairs.of(rows, items, np.ones(len(rows)))
    barred = np.union1d(model.seen(users), excluded.of(user_keys))
    if (is_old := np.isin(wanted.codes, barred)).all():
        files.progress.note(
            "No pair here is new to the model, so this shows only how well it fits."
        )
        barred = barred[:0]
    elif is_old.any():
        files.progress.note(f"Left out {is_old.sum():,} pairs that are not new to the model.")
        wanted = wanted.where(~is_old)

    def scored(users: Ints) -> dict[str, float]:
        lists = []
        for start in range(0, len(users), _USERS):
            files.progress.advance("recommending", start / len(users))
            low, high = np.searchsorted(barred, [start << 32, (start + _USERS) << 32])
            own = barred[low:high] - (start << 32)
            lists.append(model.best(users[start : start + _USERS], TOP, own).places)
        judged = np.unique(wanted.rows)
        return ranking_metrics(judged, np.concatenate(lists)[judged], wanted)

    strangers = np.full_like(users, len(model.keys[model.user]))
    return Evaluation(len(keys), scored(users), unseen, scored(strangers))
