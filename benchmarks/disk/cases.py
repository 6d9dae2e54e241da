"""What is measured. Each case yields rows of the table of results."""

import functools
import mmap
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.tables.timing import draw_ids, interleave
from outsize import optim, train
from outsize.tables import EmbeddingBag

WIDTH, BAGS, LENGTH = 128, 4096, 20
GRADIENT = torch.full((BAGS, WIDTH), 0.01)
_ONE_BATCH = 64 << 20  # a budget that holds any

Row = tuple[str, str, str, str]


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _versus(measure: str, ours: float, peer: str, theirs: float, target: float = 0) -> Row:
    verdict = f"{theirs / ours:.2f}×" + (f" (below {target}×)" if theirs / ours < target else "")
    return measure, f"{ours * 1e3:,.1f} ms", f"{peer}: {theirs * 1e3:,.1f} ms", verdict


def _stepper(table: nn.Module, make: Callable = optim.SGD) -> Callable[[Tensor], None]:
    optimizer = make(table.parameters(), lr=0.01)

    def step(ids: Tensor) -> None:
        table(ids).backward(GRADIENT)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _run(step: Callable[[Tensor], object], batches: Tensor) -> float:
    """The mean, so that evictions and merges count."""
    return _seconds(lambda: [step(ids) for ids in batches.unbind()]) / len(batches)


def _written_out(source: nn.Module, folder: Path, memory: int | str) -> EmbeddingBag:
    """An on-disk table with every row of `source` in its files."""
    table = EmbeddingBag(*source.weight.shape, mode="sum", path=folder / "table", memory=memory)
    train.load(train.save(folder / "source", table=source), table=table)
    return table


def _drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hot(rows: int, folder: Path) -> Iterator[Row]:
    """The rows of all the batches fit the budget."""
    batches = draw_ids("Zipf", rows, (41, BAGS, LENGTH))
    in_memory = EmbeddingBag(rows, WIDTH, mode="sum")
    for make in (optim.SGD, optim.RowwiseAdagrad):
        on_disk = EmbeddingBag(rows, WIDTH, mode="sum", path=folder / make.__name__, memory="1GiB")
        steps = {"disk": _stepper(on_disk, make), "memory": _stepper(in_memory, make)}
        for step in steps.values():
            _run(step, batches)
        calls = {name: lambda n, step=step: step(batches[n % 41]) for name, step in steps.items()}
        found = interleave(calls)
        measure = f"{make.__name__} step, all rows in use fit"
        yield _versus(measure, found["disk"], "in memory", found["memory"], 0.6)
        on_disk.close()


def tail(rows: int, folder: Path) -> Iterator[Row]:
    """No batch repeats, so rows from the tail keep coming in from the page cache and leaving."""
    in_memory = EmbeddingBag(rows, WIDTH, mode="sum")
    on_disk = _written_out(in_memory, folder, max(rows * WIDTH * 4 // 5, _ONE_BATCH))
    batches = draw_ids("Zipf", rows, (2, max(rows // 50_000, 8), BAGS, LENGTH))
    ours, theirs = (
        [_run(step, half) for half in batches][1] for step in map(_stepper, (on_disk, in_memory))
    )
    yield _versus("SGD step, budget a fifth of the table", ours, "in memory", theirs)
    on_disk.close()


def cold(rows: int, folder: Path) -> Iterator[Row]:
    """The first batches after the table's files have left the page cache."""
    source = EmbeddingBag(rows, WIDTH, mode="sum")
    _written_out(source, folder, "1GiB").close()
    source.weight.detach().numpy().tofile(folder / "plain")
    del source
    batches = draw_ids("Zipf", rows, (3, BAGS, LENGTH))

    def ours(trains: bool) -> float:
        # A copy, since training would gather these batches' rows in one file for the next round.
        shutil.copytree(folder / "table", copy := folder / "copy", copy_function=os.link)
        table = EmbeddingBag(rows, WIDTH, mode="sum", path=copy, memory="1GiB")
        seconds = _run(_stepper(table) if trains else lambda ids: table(ids).shape, batches)
        table.close()
        shutil.rmtree(copy)
        return seconds

    def torchs(advice: int, trains: bool) -> float:
        with (folder / "plain").open("r+b") as file:
            pages = mmap.mmap(file.fileno(), 0)
        pages.madvise(advice)
        weight = torch.frombuffer(pages, dtype=torch.float32).view(rows, WIDTH)
        table = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
        step = _stepper(table, torch.optim.SGD) if trains else lambda ids: table(ids).shape
        return _run(step, batches)

    contenders = {
        "ours": ours,
        "mapped file": functools.partial(torchs, mmap.MADV_NORMAL),
        "mapped file, MADV_RANDOM": functools.partial(torchs, mmap.MADV_RANDOM),
    }
    for trains, measure in ((False, "Lookup, cold"), (True, "SGD step, cold")):
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(3):
            for name, contender in contenders.items():
                _drop_from_page_cache(folder)
                with torch.set_grad_enabled(trains):
                    seconds[name].append(contender(trains))
        own = statistics.median(seconds.pop("ours"))
        for peer, found in seconds.items():
            yield _versus(measure, own, peer, statistics.median(found), 3)


def _torch_save(table: nn.Module, path: Path) -> float:
    def write() -> None:
        with path.open("wb") as file:
            torch.save(table.state_dict(), path)  # By name is faster than through a file object.
            os.fsync(file.fileno())

    seconds = _seconds(write)
    path.unlink()
    return seconds


def _new_bytes(snapshot: Path, known: set[str]) -> int:
    files = [path for path in snapshot.rglob("*") if path.is_file()]
    new = sum(path.stat().st_size for path in files if path.name not in known)
    known.update(path.name for path in snapshot.glob("segments/*"))
    return new


def snapshots(rows: int, folder: Path) -> Iterator[Row]:
    """Before each snapshot, a hundredth of the rows change."""
    in_memory = EmbeddingBag(rows, WIDTH, mode="sum")
    theirs = min(_torch_save(in_memory, folder / "torch.pt") for _ in range(2))
    peer, whole, known = "torch.save, synced", in_memory.weight.nbytes, set()
    first = _seconds(lambda: train.save(folder / "memory", table=in_memory))
    yield _versus("First snapshot", first, peer, theirs)
    on_disk = EmbeddingBag(rows, WIDTH, mode="sum", path=folder / "table")
    train.load(folder / "memory", table=on_disk)
    for name, table in (("memory", in_memory), ("disk", on_disk)):
        _new_bytes(train.save(folder / name, table=table), known)
        seconds, sizes = [], []
        for _ in range(20):
            ids = torch.randint(100, (rows // 100,)) + torch.arange(rows // 100) * 100
            table.add(ids, torch.ones(len(ids), WIDTH))
            start = time.perf_counter()
            snapshot = train.save(folder / name, table=table)
            seconds.append(time.perf_counter() - start)
            sizes.append(_new_bytes(snapshot, known) / whole)
        for label, middle in (("median", statistics.median), ("mean of 20", statistics.mean)):
            *cells, verdict = _versus(
                f"1% changed, {name}, {label}", middle(seconds), peer, theirs, 20
            )
            yield *cells, f"{verdict}; {middle(sizes):.2%} of the bytes"
    on_disk.close()


CASES = {"hot": hot, "tail": tail, "cold": cold, "snapshots": snapshots}
