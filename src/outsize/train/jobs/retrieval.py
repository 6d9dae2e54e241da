"""Train a model that finds items for users, with settings that are chosen on held-out pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.bundles.recommender import TOP, Retrieval, spans
from outsize.devices.choice import HOST
from outsize.errors import DataError
from outsize.feed.order import draws, draws_at
from outsize.feed.records.interactions import Interactions, Pairs, read_interactions
from outsize.feed.records.kinds import REST
from outsize.storage.scratch import scratch_folder
from outsize.train.jobs.keys import Job
from outsize.train.jobs.sources import BUILT_IN_FRACTION, blank_example, wanted_of
from outsize.train.jobs.training import Report, Trained
from outsize.train.metrics import ranking, ranking_metrics
from outsize.train.models.retrieval import Settings, factorise, popularity, with_popularity
from outsize.train.progress import Progress, figures

# Each setting walks along its ladder, in this order, for as long as that helps.
LADDERS: dict[str, Sequence[float]] = {
    "prior": (0.05, 0.1, 0.15, 0.22, 0.32, 0.44, 0.6, 0.8, 1.1, 1.5, 2.2, 3.2),
    "confidence": (0.3, 1.0, 3.0, 8.0, 20.0, 50.0, 150.0),
    "traits": (0.0, 0.3, 0.6, 1.0, 2.0),
    "tilt": (0.0, 0.25, 0.5),
    "evenness": (0.0, 0.5),
    "dim": (64, 128, 256),
}
_POPULARITIES = (0.0, -0.2, -0.1, 0.1, 0.2, 0.4, 0.8, 1.6, 4.0, 30.0)
_GAIN = 1.002  # that a step must bring
_SWEEPS, _TRIAL_SWEEPS = 10, 6
_DEPTH = 50  # Settings are judged on longer lists too, whose scores are less noisy.
_JUDGES, _FEWEST_JUDGES, _JUDGED_CELLS = 20_000, 2_000, 1 << 26
_LARGE = 2_000_000  # pairs
_MOST_FACTORS = 1 << 28  # of all users and items, that a chosen `dim` may lead to


class _Trial(NamedTuple):
    merit: float
    popularity: float
    metrics: dict[str, float]


def train_retrieval(job: Job, progress: Progress) -> Trained:
    keys = job.data
    rest = (REST,) if keys.categorical is None else keys.categorical
    wanted = replace(wanted_of(job), categorical=(str(keys.user), str(keys.item), *rest))
    data = read_interactions(keys.path, job.valid.path, wanted, scratch_folder(job.out), progress)
    pairs, valid = _split(job, data)
    progress.note(
        f"Training retrieval for {len(data.users.keys):,} users and {len(data.items.keys):,} "
        f"items on {len(pairs.rows):,} pairs, with {len(valid.rows):,} more for validation."
    )
    has_traits = bool(len(data.users.traits.rows) or len(data.items.traits.rows))
    settings = Settings(traits=0.3 * has_traits)
    ladders = {name: steps for name, steps in LADDERS.items() if has_traits or name != "traits"}
    rows = len(data.users.keys) + len(data.items.keys)
    ladders["dim"] = [dim for dim in LADDERS["dim"] if dim == 64 or dim * rows <= _MOST_FACTORS]
    if "dim" in job.model.model_fields_set:
        settings, ladders["dim"] = settings._replace(dim=job.model.dim), [job.model.dim]
    best, baseline = _Trial(0, 0.1, {}), {}
    if len(valid.rows):
        judge = _Judge(data, pairs, valid, job.seed)

        def attempt(tried: Settings) -> _Trial:
            trial = judge(*factorise(data, pairs, tried, _TRIAL_SWEEPS, job.seed))
            progress.note(f"{_described(tried, ladders)}  validation: {figures(trial.metrics)}")
            return trial

        settings, best = walk(settings, ladders, attempt, 1 if len(pairs.rows) > _LARGE else 3)
        baseline = judge(torch.zeros(len(data.users.keys), 1), judge.popular).metrics
        progress.note(f"Chose {_described(settings, ladders)}  popularity {best.popularity:g}")
    progress.advance("training on all pairs", 0)
    sweeps = job.epochs or _SWEEPS
    users, items = factorise(data, data.pairs, settings, sweeps, job.seed)
    items = torch.cat([items, popularity(data.pairs, len(items))], dim=1)
    model = Retrieval(data, with_popularity(users, best.popularity), items)
    user = data.encoding.categorical[:1]
    zeros = tuple(name for name in user if name in data.encoding.zeros)
    encoding = replace(data.encoding, categorical=user, zeros=zeros, weight=None)
    report = Report(
        model="retrieval",
        train_rows=len(pairs.rows),
        valid_rows=len(valid.rows),
        table_rows=rows,
        **dict.fromkeys(("epochs", "kept_epoch", "steps", "kept_step"), sweeps),
        metrics=best.metrics,
        baseline=baseline,
    )
    chosen = settings._asdict() | {"popularity": best.popularity}
    metadata = {"dim": settings.dim, "settings": chosen, **model.metadata}
    return Trained(model, report, partial(blank_example, encoding, HOST), encoding, metadata)


def _described(settings: Settings, ladders: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {getattr(settings, name):<4g}" for name in ladders)


def _split(job: Job, data: Interactions) -> tuple[Pairs, Pairs]:
    """Whether a pair is held out depends only on the seed and its two ids."""
    pairs = data.pairs
    if data.valid is not None:
        valid = data.valid.where(~np.isin(data.valid.codes, pairs.codes))
        if not len(valid.rows):
            raise DataError("the validation file has no pair that the training files lack.")
        return pairs, valid
    fraction = BUILT_IN_FRACTION if job.valid.fraction is None else job.valid.fraction
    names = data.users.keys[pairs.rows] * 3 + data.items.keys[pairs.columns]
    held = draws_at((job.seed,), names.view(np.uint64)) < np.uint64(int(fraction * 2**64))
    held &= not held.all()
    return pairs.where(~held), pairs.where(held)


def walk(
    start: Settings,
    ladders: Mapping[str, Sequence[float]],
    attempt: Callable[[Settings], _Trial],
    rounds: int,
) -> tuple[Settings, _Trial]:
    """Change one setting at a time, for as long as that helps."""
    best, trials = start, {start: attempt(start)}
    for _ in range(rounds):
        before = best
        for name, ladder in ladders.items():
            here = ladder.index(getattr(best, name))
            for steps in (ladder[here + 1 :], ladder[:here][::-1]):
                for value in steps:
                    if (tried := best._replace(**{name: value})) not in trials:  # type: ignore[arg-type]
                        trials[tried] = attempt(tried)
                    if trials[tried].merit <= trials[best].merit * _GAIN:
                        break
                    best = tried
                if getattr(best, name) != ladder[here]:
                    break
        if best == before:
            break
    return best, trials[best]


class _Judge:
    """Ranks all items but their training pairs' for some of the users that have held-out pairs."""

    def __init__(self, data: Interactions, pairs: Pairs, valid: Pairs, seed: int) -> None:
        users, items = np.unique(valid.rows), len(data.items.keys)
        most = min(max(_JUDGED_CELLS // items, _FEWEST_JUDGES), _JUDGES)
        self._users = np.sort(users[np.argsort(draws((seed, 1), 0, len(users)))[:most]])
        self._pairs, self._valid, self.popular = pairs, valid, popularity(pairs, items)
        self._common = self.popular[:, 0].argsort(descending=True, stable=True)[: 4 * _DEPTH]

    def __call__(self, users: Tensor, items: Tensor) -> _Trial:
        """With the best weight of popularity."""
        known = torch.from_numpy(self._users < len(users))[:, None]
        queries = users[self._users.clip(max=len(users) - 1)] * known
        parts = np.array_split(np.arange(len(queries)), 1 + len(queries) * len(items) // (1 << 22))
        found = [self._candidates(self._users[at], queries[at] @ items.T) for at in parts]
        places, scores = (torch.cat(each) for each in zip(*found, strict=True))
        best, popular = None, self.popular[places, 0]
        for weight in _POPULARITIES:
            blend = scores + with_popularity(queries, weight)[:, -1:] * popular
            top, order = blend.topk(min(_DEPTH, len(items)))
            lists = places.gather(1, order).masked_fill(top.isinf(), -1).numpy()
            merit = sum(ranking(self._users, lists, self._valid, k)[1] for k in (TOP, _DEPTH))
            if best is None or merit > best.merit * _GAIN:
                best = _Trial(merit, weight, ranking_metrics(self._users, lists, self._valid))
        assert best
        return best

    def _candidates(self, users: np.ndarray, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The items that could be among the best under any weight: by score, or by popularity."""
        bounds = (np.searchsorted(self._pairs.rows, users + after) for after in (0, 1))
        seen = spans(next(bounds), next(bounds), self._pairs.columns)
        scores[seen >> 32, seen & 0xFFFFFFFF] = -torch.inf
        common = scores[:, self._common]
        scores[:, self._common] = -torch.inf
        top, places = scores.topk(min(_DEPTH, scores.shape[1]), sorted=False)
        return torch.cat([self._common.expand_as(common), places], 1), torch.cat([common, top], 1)
