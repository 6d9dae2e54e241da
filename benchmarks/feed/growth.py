"""Time whole `outsize train` and `outsize predict` commands on a file and on ten times its rows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

USERS, ITEMS = 100_000, 10_000
MOST_TIME = 12
LINES = {
    "csv": ("user,item,rating\n", "{},item-{},{}\n"),
    "quoted": ('"user","item","rating"\n', '{},"item-{}",{}\n'),
    "jsonl": ("", '{{"user": {}, "item": "item-{}", "rating": {}}}\n'),
}
_BLOCK = 100_000


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float


def write_ratings(path: Path, rows: int, form: str) -> None:
    """In blocks, since a child's peak memory starts at that of this process."""
    random = np.random.default_rng(0)
    header, line = LINES[form]
    with path.open("w") as file:
        file.write(header)
        for start in range(0, rows, _BLOCK):
            users, items = (
                random.integers(n, size=min(_BLOCK, rows - start)) for n in (USERS, ITEMS)
            )
            ratings = 1 + users % 2 + items % 3 + random.integers(2, size=len(users))
            file.writelines(map(line.format, users.tolist(), items.tolist(), ratings.tolist()))


def run(*arguments: object, out: Path) -> Cost:
    command = [sys.executable, "-m", "outsize", *map(str, arguments)]
    with out.open("wb") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=stdout, stderr=stderr) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            stderr.seek(0)
            sys.exit(stderr.read() or f"outsize {arguments[0]} was killed.")
    return Cost(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    )


def measure(rows: int, form: str) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        file, model, out = (Path(folder, name) for name in ("ratings", "model", "out"))
        write_ratings(file, rows, form)
        flags = ["--label=rating", "--epochs=1", f"--out={model}", "--json"]
        train = run("train", file, *flags, out=out)
        version = json.loads(out.read_text())["version"]
        predict = run("predict", version, file, "--keep=user,item", out=out)
        with out.open("rb") as lines:
            if (printed := sum(1 for _ in lines) - 1) != rows:
                sys.exit(f"outsize predict printed {printed:,} rows for {rows:,}.")
    return {"train": train, "predict": predict}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the smaller file")
    parser.add_argument("--form", choices=LINES, default="csv")
    options = parser.parse_args()
    print("| Rows | Command | Seconds | CPU seconds | Peak MiB | Growth in time |")
    print("|---|---|---|---|---|---|")
    # The first size shows what starting costs, and fills the kernel cache for the other two.
    sizes, before = (options.rows // 100, options.rows, options.rows * 10), {}
    for rows in sizes:
        costs = measure(rows, options.form)
        for name, cost in costs.items():
            growth = ""
            if rows == sizes[-1]:
                ratio = cost.seconds / before[name].seconds
                growth = f"{ratio:.1f}×" + f" (above {MOST_TIME}×)" * (ratio > MOST_TIME)
            print(
                f"| {rows:,} | `{name}` | {cost.seconds:.1f} | {cost.cpu_seconds:.1f} "
                f"| {cost.mebibytes:,.0f} | {growth} |",
                flush=True,
            )
        before = costs


if __name__ == "__main__":
    main()
