"""Time whole epochs of the feed and of torch's DataLoader, and print a Markdown table."""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks.feed.cases import CASES, Case

THREADS = 2


def epoch_seconds(batches: Iterable[object]) -> float:
    """From `iter` to the end, reading a number from each page of memory as a model would."""
    start = time.perf_counter()
    for batch in batches:
        for tensor in batch.values() if isinstance(batch, dict) else batch:
            if tensor.nbytes > 1 << 20:
                tensor.numpy().ravel("K")[:: 4096 // tensor.itemsize].sum()
    return time.perf_counter() - start


def compare(case: Case, rounds: int) -> dict[str, tuple[str, float]]:
    """Each side's best setting and its median rate. Sides take turns, after one trial of each."""
    best = {}
    for side, settings in case.sides.items():
        trials = {}
        for name, batches in settings.items():
            next(iter(batches))  # so that persistent workers are running
            getattr(batches, "rewind", lambda: None)()
            trials[name] = case.samples(batches) / epoch_seconds(batches)
        best[side] = max(trials, key=trials.get)
    rates = {side: [] for side in best}
    for _ in range(rounds):
        for side, name in best.items():
            batches = case.sides[side][name]
            rates[side].append(case.samples(batches) / epoch_seconds(batches))
    return {side: (name, statistics.median(rates[side])) for side, name in best.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs of each side")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    torch.set_num_threads(THREADS)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print("| Case | Feed, samples/s | Peer | Peer, samples/s | Ratio |\n|---|---|---|---|---|")
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            case = CASES[name](Path(folder))
            results = compare(case, options.rounds)
            setting, ours = results.pop("Feed")
            for peer, (best, theirs) in results.items():
                miss = f" (below {case.target}×)" if ours < case.target * theirs else ""
                print(
                    f"| {name} | {ours:,.0f} ({setting}) | {peer} | {theirs:,.0f} ({best}) "
                    f"| {ours / theirs:.2f}×{miss} |",
                    flush=True,
                )
            del case  # and with it the peer's persistent workers


if __name__ == "__main__":
    main()
