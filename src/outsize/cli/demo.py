"""What `outsize demo` does: make up a click log, train on it, serve the model and query it.

The log's users have tastes that only a model with factors can find. The server is a child process
on loopback. This file is in `cli` because it drives both the trainer and the server.
"""

import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from outsize.cli.display import summary
from outsize.cli.endings import unwinding_on_sigterm
from outsize.errors import OutsizeError
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.metrics import BinaryMetrics
from outsize.train.signals import Stopped, usual_exception

CATEGORICAL = ("user", "ad", "site", "device")
NUMERIC = ("visits",)
LABEL = "clicked"

_TASTES = 3

_HOST = "127.0.0.1"
_PATIENCE = 120  # seconds

_REQUESTS = 200


def write_click_log(path: Path, rows: int, seed: int = 0) -> pa.Table:
    """Write the log as CSV. Return it, with each row's true click probability as "chance"."""
    random = np.random.default_rng(seed)
    sizes = {"user": rows // 50, "ad": max(rows // 500, 40), "site": 40, "device": 3}
    picks = {}
    for name, size in sizes.items():
        popularity = 1 / np.sqrt(np.arange(size) + 3)
        picks[name] = random.choice(size, rows, p=popularity / popularity.sum())

    visits = random.geometric(0.1, rows)
    log_odds = 0.5 * np.log(visits) - 2.5
    for name, size in sizes.items():
        log_odds += random.normal(0, 0.4, size)[picks[name]]
    taste, appeal = (random.normal(size=(sizes[n], _TASTES))[picks[n]] for n in ("user", "ad"))
    log_odds += (taste * appeal).sum(1)
    chance = 1 / (1 + np.exp(-log_odds))

    log = pa.table(
        {
            LABEL: (random.random(rows) < chance).astype(np.int8),
            "user": random.integers(2**63, size=sizes["user"])[picks["user"]],
            "ad": np.char.add("ad-", picks["ad"].astype(str)),
            "site": np.char.add("site-", picks["site"].astype(str)),
            "device": np.array(["phone", "desktop", "tablet"])[picks["device"]],
            "visits": pa.array(visits, mask=random.random(rows) < 0.05),
        }
    )
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        file.write(",".join(log.column_names).encode() + b"\n")
        pyarrow.csv.write_csv(log, file, options)
    return log.append_column("chance", pa.array(chance))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes], port: int, name: str):
        self.url = f"http://{_HOST}:{port}/v1/models/{name}"
        self._process = process
        self._log = log
        self._route = f"/v1/models/{name}"
        self._connection = http.client.HTTPConnection(_HOST, port, timeout=_PATIENCE)

    def close(self) -> None:
        self._connection.close()
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def wait_for(self, version: int) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not self._serves(version):
            if self._process.poll() is not None:
                raise self._error(f"stopped with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self._error(f"did not load version {version} in {_PATIENCE} s")
            time.sleep(0.05)

    def predict(self, instances: Sequence[Mapping[str, object]]) -> list[float]:
        reply = self._call("POST", ":predict", json.dumps({"instances": instances}))
        return list(reply["predictions"])

    def recommend(self, user: object) -> list[str]:
        body = json.dumps({"instances": [{"user": user, "exclude_seen": True}]})
        return list(self._call("POST", ":predict", body)["predictions"][0]["items"])

    def _serves(self, version: int) -> bool:
        try:
            statuses = self._call("GET", "", None)["model_version_status"]
        except OutsizeError:
            return False
        return any((s["version"], s["state"]) == (str(version), "AVAILABLE") for s in statuses)

    def _call(self, method: str, verb: str, body: str | None) -> Any:
        try:
            self._connection.request(method, self._route + verb, body and body.encode())
            response = self._connection.getresponse()
            reply = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise self._error(f"did not answer ({error})") from None
        if response.status != 200:
            raise self._error(f"answered {response.status} {reply}")
        return json.loads(reply)

    def _error(self, what: str) -> OutsizeError:
        last = Path(self._log.name).read_text(errors="replace").strip().splitlines()[-1:]
        return OutsizeError(" Its last line: ".join([f"the server {what}.", *last]))


@contextmanager
def serving(name: str, base_path: Path) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "outsize", "serve", f"--model_name={name}"),
        *(f"--model_base_path={base_path}", f"--rest_api_port={port}", f"--host={_HOST}"),
        "--port=0",
    ]
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile())
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        yield stack.enter_context(closing(Server(process, log, port, name)))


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
        _recommend(Path(folder), log.filter(log[LABEL].to_numpy() > 0))
    _say(f"\nDone in {time.perf_counter() - start:.0f} s. The servers and the files are gone.")


def _train(file: Path, out: Path, model: str, epochs: int) -> None:
    _say(
        f"\n$ outsize train {file.name} --label {LABEL} --numeric {','.join(NUMERIC)} "
        f"--model {model} --epochs {epochs} --out {out.name}"
    )
    flags = {"--label": LABEL, "--numeric": NUMERIC, "--model": model, "--epochs": epochs}
    _run(file, {**flags, "--out": out})


def _recommend(folder: Path, clicks: pa.Table) -> None:
    file, out, user = folder / "clicked.csv", folder / "ads", clicks["user"][0].as_py()
    pyarrow.csv.write_csv(clicks.select(["user", "ad"]), file)
    _say(f"\nWrote the user and the ad of the {len(clicks):,} clicks to {file.name}.")
    _say(f"\n$ outsize train {file.name} --user user --item ad --out {out.name}")
    _run(file, {"--user": "user", "--item": "ad", "--out": out})
    _say(f"\n$ outsize serve --model_name=ads --model_base_path={out}")
    with serving("ads", out) as server:
        server.wait_for(1)
        _say(f"The top ten of user {user}, among new ads, from POST {server.url}:predict")
        _say(f"  {', '.join(filter(None, server.recommend(user)))}")


def _run(file: Path, flags: Mapping[str, object]) -> None:
    start = time.perf_counter()
    try:
        outcome = run_job(job_from_flags([file], flags))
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
