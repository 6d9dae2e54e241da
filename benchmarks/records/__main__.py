"""Train with only --label and --out, and compare with LightGBM's defaults on a fifth held back."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import torch

from benchmarks.records.files import TUNING, UNSEEN, File
from outsize import bundles
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job

SMALL = 2000  # rows, below which one split says too little


def error(guesses: np.ndarray, labels: pd.Series, classes: list[str]) -> float:
    """RMSE, or with `classes` the log loss."""
    if not classes:
        return float(np.sqrt(np.mean(np.square(guesses - labels.to_numpy()))))
    chances = np.stack([1 - guesses, guesses], axis=1) if guesses.ndim == 1 else guesses
    right = chances[np.arange(len(labels)), [classes.index(label) for label in labels]]
    return float(-np.log(right.clip(1e-7)).mean())


def classes_of(labels: pd.Series) -> list[str]:
    return [] if pd.api.types.is_numeric_dtype(labels) else sorted(set(labels), key=str.casefold)


def outsize_error(file: File, rows: pd.DataFrame, held: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        rows[~held].to_csv(path := Path(folder, "train.csv"), index=False)
        job = job_from_flags([path], {"--label": file.label, "--out": Path(folder, "model")})
        bundle = bundles.load(run_job(job).version)
        guesses = bundle.predict({name: rows[held][name].tolist() for name in rows})["prediction"]
    return error(guesses.double().numpy(), rows[held][file.label], classes_of(rows[file.label]))


def lightgbm_error(file: File, rows: pd.DataFrame, held: np.ndarray) -> float:
    inputs, labels = rows.drop(columns=file.label), rows[file.label]
    for name in inputs:
        if name in file.dates.split():
            inputs[name] = pd.to_datetime(inputs[name], utc=True).dt.as_unit("s").astype("int64")
        elif name in file.ids.split() or not pd.api.types.is_numeric_dtype(inputs[name]):
            inputs[name] = inputs[name].astype("category")
    inputs.columns = [f"x{at}" for at in range(inputs.shape[1])]
    classes = classes_of(labels)
    settings = {"objective": "binary" if classes else "regression", "verbose": -1, "num_threads": 1}
    if len(classes) > 2:
        settings |= {"objective": "multiclass", "num_class": len(classes)}
    target = labels.map(classes.index) if classes else labels
    model = lightgbm.train(settings, lightgbm.Dataset(inputs[~held], target[~held]))
    return error(model.predict(inputs[held], num_threads=1), labels[held], classes)


def fifths(rows: int) -> list[np.ndarray]:
    part = np.random.default_rng(1).permutation(rows) % 5
    return [part == number for number in range(3 if rows < SMALL else 1)]


def compare(file: File) -> str:
    rows = file.read()
    splits, start = fifths(len(rows)), time.process_time()
    ours = np.mean([outsize_error(file, rows, held) for held in splits])
    seconds = (time.process_time() - start) / len(splits)
    theirs = np.mean([lightgbm_error(file, rows, held) for held in splits])
    measure = "log loss" if classes_of(rows[file.label]) else "RMSE"
    missed = ours > theirs * (1 if "many ids" in file.about else 1.05)
    ratio = f"**{ours / theirs:.3f}**" if missed else f"{ours / theirs:.3f}"
    cells = [f"`{file.source}`", f"{len(rows):,}", file.about, measure]
    figures = [f"{each:,.0f}" if each >= 1000 else f"{each:.4g}" for each in (ours, theirs)]
    return f"| {' | '.join([*cells, *figures, ratio])} | {seconds:.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of data sets, such as diamonds (default: all)")
    names = parser.parse_args().names
    torch.set_num_threads(1)
    for title, files in (("Never used for tuning", UNSEEN), ("Used for tuning", TUNING)):
        print(f"\n| {title} | Rows | Kind | Error | Outsize | LightGBM | Ratio | Our CPU time |")
        print("|---" * 8 + "|")
        for file in files:
            if not names or file.name in names:
                print(compare(file), flush=True)


if __name__ == "__main__":
    main()
