"""What is measured. Each case gets a scratch folder, and yields measures, results and targets."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.feed.quality import CLICKS
from benchmarks.living.serving import disk_bytes, publishes
from benchmarks.tables.contenders import Outsize, Workload
from benchmarks.tables.timing import draw_ids
from outsize import bundles, optim
from outsize.tables import Embedding
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.predictions import evaluate
from outsize.train.progress import Progress
from outsize.units import format_size

Row = tuple[str, str, str]
WORKLOADS = {"A": Workload(1, 2_000_000, 152, 4096, 20), "B": Workload(26, 200_000, 64, 2048, 1)}
_NEW_SHARE = 20  # One id in so many is a new key's, and each new key comes twice.


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def bounded_step(name: str, _: Path) -> Iterator[Row]:
    """The mean, over two rounds of eviction, of full tables that get the same stream."""
    load = WORKLOADS[name]
    plain = Outsize(load, "SGD", keyed=True)
    bounded = Outsize(load, "SGD", keyed=True, min_count=2, max_rows=load.rows, max_age=100_000)
    popular = draw_ids("Zipf", load.rows, (41, load.tables, load.bags * load.length))
    new = load.bags * load.length // _NEW_SHARE // 2
    seconds = {plain: 0.0, bounded: 0.0}
    for step in range(-5, 2 * load.rows // 16 // new):
        ids = popular[step % len(popular)].clone()
        ids[:, : 2 * new] = (load.rows + (step + 5) * new + torch.arange(new)).repeat(2)
        for contender in seconds:
            batch = contender.prepare(ids.view(load.tables, load.bags, load.length))
            seconds[contender] += timed(functools.partial(contender.step, batch)) * (step >= 0)
    ratio = seconds[plain] / seconds[bounded]
    yield f"A step with admission and eviction, {name}", f"{ratio:.2f}× a plain keyed one", "0.8×"


def drifting(on_disk: bool, folder: Path) -> Iterator[Row]:
    """Half of the keys come twice, and so get a row."""
    place = {"path": folder / "table", "memory": "64MiB"} if on_disk else {}
    table = Embedding(None, 16, min_count=2, max_rows=1_000_000, **place)
    optimizer, batch, sizes = optim.RowwiseAdagrad(table.parameters()), 50_000, []
    for first in range(0, 100_000_000, batch):
        keys = (first + torch.arange(batch)) * 0x5851F42D4C957F2D
        table(torch.cat([keys, keys[::2]])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        resident = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
        sizes.append((1024 * int(resident), disk_bytes(folder)))
    tenth = len(sizes) // 10
    for column, what in enumerate(["Memory", "Disk"][: 1 + on_disk]):
        early, late = (
            format_size(max(size[column] for size in some))
            for some in (sizes[tenth : 2 * tenth], sizes[-tenth:])
        )
        measure = f"{what} over 100 million keys, {'on disk' if on_disk else 'in memory'}"
        yield measure, f"{early} in the second tenth, {late} in the last", "flat"


def _keyed(rows: int) -> tuple[Embedding, Tensor]:
    table, keys = Embedding(None, 64), torch.arange(rows) * 0x5851F42D4C957F2D
    with torch.no_grad():
        for some in keys.split(1 << 16):
            table(some)
    return table, keys


def packed(folder: Path) -> Iterator[Row]:
    for kind, table in {"numbered": Embedding(10**6, 64), "keyed": _keyed(10**6)[0]}.items():
        ids = table.keys()[:10_000]
        exact, small = (
            bundles.save(table, (ids[:1],), folder / kind / str(dtype), table_dtype=dtype)
            for dtype in (None, "int8")
        )
        error = (bundles.load(small)(ids) - table.take(ids)).norm() / table.take(ids).norm()
        result = (
            f"{disk_bytes(small) / disk_bytes(exact):.3f} of the bytes, lookups within {error:.2%}"
        )
        yield f"int8 bundle at width 64, {kind}", result, "0.3, 1%"


def packed_auc(folder: Path) -> Iterator[Row]:
    """The default model, with the same seed, on the last fifth of Criteo's rows."""
    if not (data := os.environ.get("OUTSIZE_TEST_DATA")):
        yield "int8 bundle's AUC on Criteo", "skipped: set OUTSIZE_TEST_DATA", "within 0.001"
        return
    lines = Path(data, "criteo/train.tsv").read_text().splitlines(keepends=True)
    (rows := folder / "train.tsv").write_text("".join(lines[: -len(lines) // 5]))
    (test := folder / "test.tsv").write_text("".join(lines[-len(lines) // 5 :]))
    flags = {f"--{name}": value for name, value in CLICKS.items()} | {"--out": folder / "model"}
    versions = (
        run_job(job_from_flags([rows], flags | {"--table-dtype": dtype})).version
        for dtype in (None, "int8")
    )
    exact, small = (evaluate(bundles.load(v), test, Progress()).metrics["auc"] for v in versions)
    yield "int8 bundle's AUC on Criteo", f"{small:.5f}, against {exact:.5f}", "within 0.001"


def publishing(folder: Path) -> Iterator[Row]:
    medians = []
    for rows in (1_000_000, 10_000_000):
        table, keys = _keyed(rows)
        example, base = (keys[:1],), folder / str(rows)

        def after_change(
            call: Callable[[], object], table: Embedding = table, keys: Tensor = keys
        ) -> float:
            table.add(keys[torch.randint(len(keys), (10_000,))], torch.ones(10_000, 64))
            return timed(call)

        save = functools.partial(bundles.save, table, example, base)
        saving = min(after_change(save) for _ in range(3))
        publisher = bundles.Publisher(table, example, base)
        publisher.publish()
        seconds = [after_change(publisher.publish) for _ in range(rows // 40_000 + 2)]
        medians.append(median := statistics.median(seconds))
        result = (
            f"{median * 1e3:.0f} ms, {median / saving:.3f} of a save; "
            f"mean with merges {statistics.mean(seconds) * 1e3:.0f} ms"
        )
        yield f"Publishing 10,000 of {rows:,} rows", result, "0.1 of a save"
    yield "The same, on ten times the table", f"{medians[1] / medians[0]:.2f}× as long", "1.5×"


CASES: dict[str, Callable[[Path], Iterator[Row]]] = {
    "step-A": functools.partial(bounded_step, "A"),
    "step-B": functools.partial(bounded_step, "B"),
    "drift": functools.partial(drifting, False),
    "drift-disk": functools.partial(drifting, True),
    "int8": packed,
    "int8-auc": packed_auc,
    "publish": publishing,
    "serve": publishes,
}
