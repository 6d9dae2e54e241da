"""Time whole commands, from start to exit: `outsize train` and `outsize predict`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.answers import twins

# The distinct values in each column of Criteo's 45 million rows.
DISTINCT = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
DISTINCT += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
NAMES = ",".join(["label", *twins.NUMERIC, *twins.CATEGORICAL])
OUTSIZE = [sys.executable, "-m", "outsize"]
MODELS = ("mf", "dlrm")
_BLOCK = 50_000


def write_clicks(ours: Path, theirs: Path, rows: int) -> None:
    """Real rows' labels and numbers, with Zipf ids. Vowpal Wabbit gets them in its own format."""
    random = np.random.default_rng(0)
    heads = [line.split("\t")[:14] for line in twins.criteo_file().read_text().splitlines()]
    starts = ["\t".join(head) for head in heads], [_for_vowpal(*head) for head in heads]
    cells = "\t%08x" * len(DISTINCT), "".join(f" {chr(97 + at)}%08x" for at in range(len(DISTINCT)))
    with ours.open("w") as tabbed, theirs.open("w") as native:
        for start in range(0, rows, _BLOCK):
            count = min(_BLOCK, rows - start)
            ranks = random.zipf(1.2, (count, len(DISTINCT))) % DISTINCT
            ids = ((ranks + 1) * 2654435761 % 2**32).tolist()
            picked = random.integers(len(heads), size=count).tolist()
            for file, first, form in zip((tabbed, native), starts, cells, strict=True):
                pairs = zip(picked, ids, strict=True)
                file.writelines(f"{first[at]}{form % tuple(row)}\n" for at, row in pairs)


def _for_vowpal(label: str, *numbers: str) -> str:
    known = "".join(f" i{at}:{cell}" for at, cell in enumerate(numbers) if cell)
    return f"{2 * int(label) - 1} |{known}"


def seconds_of(commands: dict[str, list], turns: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(turns):
        for name, command in commands.items():
            start = time.perf_counter()
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(done.stderr)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def report(commands: dict[str, list], peer: list, turns: int) -> None:
    seconds = seconds_of(commands | {"": peer}, turns)
    for name in commands:
        ours, theirs = seconds[name], seconds[""]
        print(f"| {name} | {ours:.1f} s | {theirs:.1f} s | {ours / theirs:.2f}× |", flush=True)


def training(file: Path, model: str) -> list:
    flags = ["--columns", NAMES, "--label", "label", "--numeric", ",".join(twins.NUMERIC)]
    flags += ["--categorical", ",".join(twins.CATEGORICAL), "--epochs", "1"]
    return [*OUTSIZE, "train", file, *flags, "--model", model, "--out", file.with_name(model)]


def compile_kernels(folder: Path) -> None:
    write_clicks(ours := folder / "few.tsv", folder / "few.vw", 10_000)
    seconds_of({model: [*training(ours, model), "--batch-size", "4096"] for model in MODELS}, 1)


def train(ours: Path, theirs: Path, rows: int, turns: int) -> None:
    commands = {f"`train --model {m}`, {rows:,} rows": training(ours, m) for m in MODELS}
    # It parses on one thread and learns on another. 22 bits give most categories their own weight.
    peer = [sys.executable, "-m", "vowpalwabbit", "--data", theirs, "--quiet", "-b", "22"]
    report(commands, [*peer, "--loss_function", "logistic", "-f", theirs.with_name("vw")], turns)


def predict(folder: Path) -> None:
    model, file = twins.train_dlrm(folder / "small").path, twins.criteo_file().with_name("test.tsv")
    commands = {"`predict`, 391 rows": [*OUTSIZE, "predict", model, file, "--columns", NAMES]}
    report(commands, [sys.executable, "-c", "import torch"], turns=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--turns", type=int, default=3, help="for training")
    options = parser.parse_args()
    print("| Command | Outsize | Peer | Our time over its |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        predict(Path(folder))
        compile_kernels(Path(folder))
        for rows in options.rows:
            files = Path(folder, "clicks.tsv"), Path(folder, "clicks.vw")
            write_clicks(*files, rows)
            train(*files, rows, options.turns)


if __name__ == "__main__":
    main()
