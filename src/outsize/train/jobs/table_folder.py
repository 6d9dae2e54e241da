"""The folder of a job's on-disk tables, which lasts as long as the attempt.

Snapshots hold whatever is to be kept, by hard links. So every attempt starts from an empty folder,
and the next one removes what a killed one left.
"""

from contextlib import ExitStack

from outsize import cluster
from outsize.cluster.shared_folder import on_first
from outsize.errors import ArgumentError
from outsize.storage.commits import draft_folder
from outsize.train.jobs.keys import Job
from outsize.train.models.storage import DiskStorage, Footprint, TableStorage
from outsize.units import format_size

_MIB = 1 << 20


def open_storage(
    job: Job, columns: int, rows: int, cleanup: ExitStack, *, continues: bool
) -> TableStorage:
    """`rows` is the most that are looked up at once, by all workers together."""
    if (budget := job.model.table_memory) is None:
        return TableStorage()
    footprint = Footprint.of(job.model.dim, is_rowwise=job.optimizer is None, continues=continues)
    # All the keys of a batch may belong to one worker.
    if budget < (least := footprint.least_budget(rows * columns) * cluster.size()):
        raise ArgumentError(
            f"a table memory of {format_size(budget)} cannot hold {rows:,} rows of {columns} "
            f"columns at once. Set --table-memory or model.table_memory to {-(-least // _MIB)}MiB "
            "or more."
        )
    folder = on_first(
        lambda: cleanup.enter_context(draft_folder(job.out / "runs")),
        subject=str(job.out),
        what="making a folder for the tables",
    )
    return DiskStorage(folder, budget // cluster.size(), footprint, cleanup)
