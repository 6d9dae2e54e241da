"""Score a model that trains on daily with --weights, beside one trained on all days at once."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.feed.quality import CLICKS, RATINGS, figures_of, train

SHARES = [0.55, 0.7, 0.85]  # of the rows, at the end of the first three of four days


def train_by_release(source: Path, rows: Path, out: Path, columns: dict, model: str) -> None:
    flags = [f"--{name}={value}" for name, value in (columns | {"model": model}).items()]
    subprocess.run(
        [sys.executable, "-m", "outsize", "train", rows, "--out", out, *flags],
        env=os.environ | {"PYTHONPATH": str(source / "src"), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def histories(
    lines: list[str], columns: dict[str, str], model: str, seed: int, release: Path | None
) -> list[list[float]]:
    """The loss on a random fifth after each day, and then after training on all days at once.

    In a second history, the first day is trained by the checkout `release`.
    """
    is_test = np.random.default_rng(seed).random(len(lines)) < 0.2
    test, rest = np.array(lines)[is_test], np.array(lines)[~is_test]
    days = np.split(rest, [int(share * len(rest)) for share in SHARES])
    with tempfile.TemporaryDirectory() as name:
        file, out, test_file = (Path(name, each) for each in ("rows", "model", "test"))
        test_file.write_text("\n".join(test))

        def loss_after(rows: np.ndarray, *, goes_on: bool = False, by: Path | None = None) -> float:
            file.write_text("\n".join(rows))
            if not goes_on:
                shutil.rmtree(out, ignore_errors=True)
            if by:
                train_by_release(by, file, out, columns, model)
            else:
                train(file, out, columns, model, {"--weights": out} if goes_on else {})
            return next(iter(figures_of(out, test_file).values()))

        at_once = loss_after(rest)
        return [
            [loss_after(days[0], by=by), *(loss_after(d, goes_on=True) for d in days[1:]), at_once]
            for by in dict.fromkeys([None, release])
        ]


def table(data: Path, splits: int, release: Path | None) -> Iterator[str]:
    yield "| Data | Model | Day 1 by | Day 1 | Day 2 | Day 3 | Day 4 | All at once | Gap |"
    yield "|---|---|---|---|---|---|---|---|---|"
    ratings = (data / "movietweetings/ratings.dat").read_text().splitlines()
    ratings.sort(key=lambda line: int(line.rpartition("::")[2]))  # by time
    clicks = (data / "criteo/train.tsv").read_text().splitlines()
    for title, lines, columns, model in (
        ("MovieTweetings 100K, RMSE", ratings, RATINGS, "mf"),
        ("Criteo, log loss", clicks, CLICKS, "deepfm"),
        ("Criteo, log loss", clicks, CLICKS, "dlrm"),
    ):
        runs = [histories(lines, columns, model, seed, release) for seed in range(splits)]
        for by, losses in zip(("this release", "the earlier"), np.mean(runs, axis=0), strict=False):
            cells = " | ".join(f"{loss:.4f}" for loss in losses)
            yield f"| {title} | `{model}` | {by} | {cells} | {losses[-2] / losses[-1] - 1:+.2%} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="The real data sets are found through OUTSIZE_TEST_DATA."
    )
    parser.add_argument("--splits", type=int, default=2, help="random test sets to average over")
    parser.add_argument(
        "--earlier", type=Path, help="a checkout of an earlier release, to go on from its model too"
    )
    options = parser.parse_args()
    if options.earlier and not (options.earlier / "src/outsize").is_dir():
        parser.error(f"{options.earlier} is not a checkout of Outsize: it has no src/outsize.")
    if not (data := os.environ.get("OUTSIZE_TEST_DATA")):
        print("Skipped, as OUTSIZE_TEST_DATA does not name a folder of real data sets.")
        return
    torch.set_num_threads(1)
    for line in table(Path(data), options.splits, options.earlier):
        print(line, flush=True)


if __name__ == "__main__":
    main()
