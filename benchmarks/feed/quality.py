"""Score the built-in models, with default settings, on rows that training never saw."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from outsize import bundles
from outsize.feed import Feed, Records
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.metrics import metrics_for

RATINGS = {"label": "rating", "categorical": "user,item", "columns": "user,item,rating,time"}
CLICKS = {"label": "y", "numeric": "I1..I13", "columns": "y,I1..I13,C1..C26"}
GENERATED = [(3000, 60, 60, 2, 0.3), (10**5, 2000, 1000, 8, 0.3), (10**6, 20_000, 4000, 8, 0.5)]
INTERACTION = 0.7


def train(rows: Path, out: Path, columns: dict[str, str], model: str, more: dict) -> None:
    flags = {f"--{name}": value for name, value in columns.items()}
    run_job(job_from_flags([rows], {**flags, "--model": model, "--out": out, **more}))


def figures_of(model: Path, test: Path, constant: torch.Tensor | None = None) -> dict[str, float]:
    """On `test`, which has the training file's columns: the model's, or those of a `constant`."""
    bundle = bundles.load(model)
    names = ("label", "categorical", "numeric", "columns", "task")
    with Records(test, **{name: getattr(bundle.encoding, name) for name in names}) as records:
        batch = next(iter(Feed(records, len(records))))
    labels, metrics = batch.pop("label"), metrics_for(bundle.encoding.task)
    guesses = bundle(*batch.values())["prediction"] if constant is None else constant
    metrics.add(guesses.expand_as(labels), labels)
    return metrics.result()


def score(rows: Path, test: Path, columns: dict[str, str], model: str) -> tuple[dict, dict]:
    """The model's figures on `test`, and those of the mean training label."""
    with tempfile.TemporaryDirectory() as out, Records(rows, **columns) as records:
        train(rows, Path(out), columns, model, {})
        mean = next(iter(Feed(records, len(records))))["label"].mean()
        return figures_of(Path(out), test), figures_of(Path(out), test, mean)


def score_on_a_fifth(lines: list[str], seed: int) -> tuple[float, float]:
    order = np.random.default_rng(seed).permutation(len(lines))
    with tempfile.TemporaryDirectory() as folder:
        test, rows = Path(folder, "test"), Path(folder, "train")
        for path, part in zip((test, rows), np.split(order, [len(lines) // 5]), strict=True):
            path.write_text("\n".join(lines[at] for at in np.sort(part)))
        return tuple(figures["rmse"] for figures in score(rows, test, RATINGS, "mf"))


def real(data: Path) -> Iterator[str]:
    yield "| Data | Model | Result | A constant |\n|---|---|---|---|"
    lines = (data / "movietweetings/ratings.dat").read_text().splitlines()
    ours, constant = np.mean([score_on_a_fifth(lines, seed) for seed in range(3)], axis=0)
    yield f"| MovieTweetings 100K | `mf` | RMSE {ours:.3f} | {constant:.3f} |"
    for model in ("deepfm", "dlrm"):
        ours, constant = score(data / "criteo/train.tsv", data / "criteo/test.tsv", CLICKS, model)
        result = f"log loss {ours['log_loss']:.3f}, AUC {ours['auc']:.2f}"
        yield f"| Criteo | `{model}` | {result} | {constant['log_loss']:.3f} |"


def generated() -> Iterator[str]:
    yield "| Rows | Users × items | Rank | RMSE of perfect biases | RMSE of `mf` | Noise |"
    yield "|---|---|---|---|---|---|"
    for rows, users, items, rank, noise in GENERATED:
        random = np.random.default_rng(0)
        user, item = np.divmod(random.choice(users * items, rows, replace=False), items)
        biases = random.normal(0, 0.5, users)[user] + random.normal(0, 0.5, items)[item]
        dots = random.normal(size=(users, rank))[user] * random.normal(size=(items, rank))[item]
        rest = dots.sum(1) * INTERACTION / dots.sum(1).std() + random.normal(0, noise, rows)
        lines = list(map("{},{},{:.4f},0".format, user, item, 3 + biases + rest))
        ours, _ = score_on_a_fifth(lines, 0)
        shape = f"{rows:,} | {users:,} × {items:,} | {rank}"
        yield f"| {shape} | {rest.std():.2f} | {ours:.2f} | {noise} |"


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, epilog="The real data sets are found through OUTSIZE_TEST_DATA."
    ).parse_args()
    torch.set_num_threads(1)
    if data := os.environ.get("OUTSIZE_TEST_DATA"):
        print(*real(Path(data)), sep="\n", end="\n\n", flush=True)
    print(*generated(), sep="\n")


if __name__ == "__main__":
    main()
