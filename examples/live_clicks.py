"""Follow a drifting click stream, serve the model, and plot its loss beside a frozen one's.

Each round, the server scores the new rows before the trainer gets them. The frozen model is the
version from the end of the warm-up. The stream is generated, and everything runs on loopback.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from outsize import bundles
from outsize.cli.demo import serving

USERS, ADS, NEW_ADS = 500, 100, 8
WARM_UP = 4  # rounds


def stream(rows: int) -> Iterator[pa.Table]:
    """Each round some ads are replaced, and every user's and ad's leaning moves a little."""
    random = np.random.default_rng(0)
    users, ads, names = random.normal(size=USERS), random.normal(size=ADS), np.arange(ADS)
    while True:
        user, ad = random.integers(USERS, size=rows), random.integers(ADS, size=rows)
        clicked = random.logistic(size=rows) < 0.5 * users[user] + ads[ad] - 1
        yield pa.table({"user": user, "ad": names[ad], "clicked": clicked.astype(int)})
        users, ads = (0.98 * old + 0.2 * random.normal(size=len(old)) for old in (users, ads))
        ended = random.choice(ADS, NEW_ADS, replace=False)
        ads[ended], names[ended] = random.normal(size=NEW_ADS), names.max() + 1 + np.arange(NEW_ADS)


def log_loss(chances: object, rows: pa.Table) -> float:
    chances = np.asarray(chances)
    return float(-np.log(np.where(rows["clicked"].to_numpy(), chances, 1 - chances)).mean())


def plot(losses: np.ndarray, path: Path) -> None:
    low, high = losses.min(), losses.max()
    xs, ys = np.linspace(70, 540, len(losses)), 270 - 230 * (losses - low) / (high - low)
    parts = [
        '<rect width="620" height="320" fill="white"/>',
        '<text x="70" y="22">Log loss on rows that neither model has seen</text>',
        f'<text x="15" y="45">{high:.3f}</text><text x="15" y="275">{low:.3f}</text>',
        f'<text x="70" y="300">Rounds 1 to {len(losses)} after the warm-up</text>',
        '<path d="M70 35V280H540" fill="none" stroke="gray"/>',
    ]
    for name, colour, line in zip(("live", "frozen"), ("teal", "crimson"), ys.T, strict=True):
        points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, line, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
        parts.append(f'<text x="548" y="{line[-1]:.0f}" fill="{colour}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="620" height="320" font-size="14">'
    path.write_text("\n".join([head, *parts, "</svg>\n"]))


def run(rounds: int, rows: int) -> np.ndarray:
    """[rounds, 2]: the live model's loss, and the frozen one's."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (inbox := folder / "inbox").mkdir()
        command = [sys.executable, "-m", "outsize", "train", inbox, "--label", "clicked", "--json"]
        command += [
            "--follow",
            "--publish-every",
            "500ms",
            "--max-age",
            "200",
            "--out",
            folder / "m",
        ]
        trainer = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(trainer.terminate)
        published = map(json.loads, trainer.stdout)

        def hand_over(number: int, table: pa.Table) -> Path:
            """Return the first version that has learnt from these rows."""
            pyarrow.csv.write_csv(table, draft := inbox / f"{number}.csv.tmp")
            draft.replace(inbox / f"{number}.csv")
            for news in published:
                if news["rows"] == (number + 1) * rows:
                    return Path(news["version"])
            raise SystemExit("The trainer has stopped.")

        tables, losses = stream(rows), []
        for number in range(WARM_UP):
            version = hand_over(number, next(tables))
        frozen = bundles.load(version)
        server = stack.enter_context(serving("clicks", folder / "m"))
        for number in range(WARM_UP, WARM_UP + rounds):
            asked = (table := next(tables)).drop_columns("clicked")
            server.wait_for(int(version.name))
            answers = (
                server.predict(asked.to_pylist()),
                frozen.predict(asked.to_pydict())["prediction"],
            )
            losses.append([log_loss(each, table) for each in answers])
            print(f"version {version.name}: live {losses[-1][0]:.4f}, frozen {losses[-1][1]:.4f}")
            version = hand_over(number, table)
    return np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--rows", type=int, default=5000, help="in each round")
    parser.add_argument("--plot", type=Path, default=Path("live_clicks.svg"))
    options = parser.parse_args()
    plot(run(max(options.rounds, 2), options.rows), options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
