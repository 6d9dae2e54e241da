"""Score a model that trains on daily with --weights, beside one trained on all days at once."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.feed.quality import CLICKS, RATINGS, figures_of, train

SHARES = [0.55, 0.7, 0.85]  # of the rows, at the end of the first three of four days


def history(lines: list[str], columns: dict[str, str], model: str, seed: int) -> list[float]:
    """The loss on a random fifth after each day, and then after training on all days at once."""
    is_test = np.random.default_rng(seed).random(len(lines)) < 0.2
    test, rest = np.array(lines)[is_test], np.array(lines)[~is_test]
    days = np.split(rest, [int(share * len(rest)) for share in SHARES])
    with tempfile.TemporaryDirectory() as name:
        folder, losses = Path(name), []
        (folder / "test").write_text("\n".join(test))
        for day, rows in enumerate([*days, rest]):
            (folder / "rows").write_text("\n".join(rows))
            more = {"--weights": folder / "model"} if 0 < day < len(days) else {}
            train(folder / "rows", folder / "model", columns, model, more)
            losses.append(next(iter(figures_of(folder / "model", folder / "test").values())))
    return losses


def table(data: Path, splits: int) -> Iterator[str]:
    yield "| Data | Model | Day 1 | Day 2 | Day 3 | Day 4 | All at once | Gap |"
    yield "|---|---|---|---|---|---|---|---|"
    ratings = (data / "movietweetings/ratings.dat").read_text().splitlines()
    ratings.sort(key=lambda line: int(line.rpartition("::")[2]))  # by time
    clicks = (data / "criteo/train.tsv").read_text().splitlines()
    for title, lines, columns, model in (
        ("MovieTweetings 100K, RMSE", ratings, RATINGS, "mf"),
        ("Criteo, log loss", clicks, CLICKS, "deepfm"),
        ("Criteo, log loss", clicks, CLICKS, "dlrm"),
    ):
        losses = np.mean([history(lines, columns, model, seed) for seed in range(splits)], axis=0)
        cells = " | ".join(f"{loss:.4f}" for loss in losses)
        yield f"| {title} | `{model}` | {cells} | {losses[-2] / losses[-1] - 1:+.2%} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="The real data sets are found through OUTSIZE_TEST_DATA."
    )
    parser.add_argument("--splits", type=int, default=2, help="random test sets to average over")
    splits = parser.parse_args().splits
    if not (data := os.environ.get("OUTSIZE_TEST_DATA")):
        print("Skipped, as OUTSIZE_TEST_DATA does not name a folder of real data sets.")
        return
    torch.set_num_threads(1)
    for line in table(Path(data), splits):
        print(line, flush=True)


if __name__ == "__main__":
    main()
