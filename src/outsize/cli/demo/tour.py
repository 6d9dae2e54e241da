"""The demo's steps, in order."""

import json
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from outsize.cli.demo.click_log import CATEGORICAL, LABEL, NUMERIC, write_click_log
from outsize.cli.demo.server import Server, serving
from outsize.cli.display import summary
from outsize.cli.signals import unwinding_on_sigterm
from outsize.train.jobs.reading import job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.metrics import BinaryMetrics
from outsize.train.signals import Stopped, usual_exception

_REQUESTS = 200


def run_demo(rows: int) -> None:
    start = time.perf_counter()
    with unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="outsize-demo-") as folder:
        file, out = Path(folder, "clicks.csv"), Path(folder, "clicks")
        log = write_click_log(file, rows)
        oracle = BinaryMetrics()
        oracle.add(torch.tensor(log["chance"].to_numpy()), torch.tensor(log[LABEL].to_numpy()))
        _say(
            f"Wrote {rows:,} rows to {file}. They are generated, not real clicks.\n"
            f"The true probabilities would score an AUC of {oracle.result()['auc']:.4f}."
        )
        instances = log.select([*CATEGORICAL, *NUMERIC]).slice(0, _REQUESTS).to_pylist()

        _train(file, out, "mf", epochs=1)
        _say(f"\n$ outsize serve --model_name=clicks --model_base_path={out}")
        with serving("clicks", out) as server:
            _query(server, 1, instances)
            _train(file, out, "dlrm", epochs=6)
            _say("\nThe running server picks up the new version.")
            _query(server, 2, instances)
    _say(f"\nDone in {time.perf_counter() - start:.0f} s. The server and the files are gone.")


def _train(file: Path, out: Path, model: str, epochs: int) -> None:
    _say(
        f"\n$ outsize train {file.name} --label {LABEL} --numeric {','.join(NUMERIC)} "
        f"--model {model} --epochs {epochs} --out {out.name}"
    )
    flags = {"--label": LABEL, "--numeric": NUMERIC, "--model": model, "--epochs": epochs}
    start = time.perf_counter()
    try:
        outcome = run_job(job_from_flags([file], {**flags, "--out": out}))
    except Stopped as stop:  # Its snapshot is about to be deleted, so there is nothing to resume.
        raise usual_exception(stop.number) from None
    _say(f"{summary(outcome)}\nThat took {time.perf_counter() - start:.1f} s in all.")


def _query(server: Server, version: int, instances: Sequence[Mapping[str, object]]) -> None:
    server.wait_for(version)
    _say(f"Version {version} answers POST {server.url}:predict")
    for instance in (instances[0], {**instances[0], "user": "never seen"}):
        _say(f"  {json.dumps(instance)} -> {server.predict([instance])[0]:.4f}")
    seconds = []
    for instance in instances:
        start = time.perf_counter()
        server.predict([instance])
        seconds.append(time.perf_counter() - start)
    _say(f"  median of {len(seconds)} requests in turn: {statistics.median(seconds) * 1e3:.2f} ms")


def _say(text: str) -> None:
    print(text, flush=True)
