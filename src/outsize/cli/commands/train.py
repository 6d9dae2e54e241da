import json
import shlex
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from outsize.cli.imports import importing, importing_meanwhile
from outsize.errors import ArgumentError


class Model(StrEnum):
    mf = "mf"
    deepfm = "deepfm"
    dlrm = "dlrm"
    ensemble = "ensemble"


class Task(StrEnum):
    regression = "regression"
    binary = "binary"
    multiclass = "multiclass"


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class TableDtype(StrEnum):
    int8 = "int8"
    bfloat16 = "bfloat16"


def command(
    files: Annotated[
        list[Path],
        Argument(
            metavar="JOB.toml | FILES...",
            help="A job file, or record files: delimited text, JSON Lines or Parquet.",
        ),
    ],
    label: Annotated[str | None, Option(metavar="NAME", help="The column to predict.")] = None,
    user: Annotated[
        str | None, Option(metavar="NAME", help="With --item and no label: learn to recommend.")
    ] = None,
    item: Annotated[str | None, Option(metavar="NAME", help="The column to recommend.")] = None,
    out: Annotated[Path | None, Option(help="The model's folder. Each run adds a version.")] = None,
    categorical: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help="Ids and categories. End it with ,... to use the unnamed columns too.",
        ),
    ] = None,
    numeric: Annotated[str | None, Option(metavar="NAMES", help="Columns of numbers.")] = None,
    dates: Annotated[
        str | None,
        Option(
            metavar="NAMES", help="Dates and times. NAME=dmy or NAME=mdy says how 1/2/24 reads."
        ),
    ] = None,
    lists: Annotated[
        str | None,
        Option(metavar="NAMES", help="Columns of lists. history=item shares the table of item."),
    ] = None,
    ignore: Annotated[str | None, Option(metavar="NAMES", help="Columns to leave out.")] = None,
    sample_weight: Annotated[
        str | None, Option(metavar="NAME", help="The column that says how much each row counts.")
    ] = None,
    columns: Annotated[
        str | None,
        Option(metavar="NAMES", help="All columns, in order, if the file has no header."),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Of text without a BOM, such as cp1252. [default: utf-8]"),
    ] = None,
    model: Annotated[
        Model | None, Option(help="[default: mf for two categorical columns, else ensemble]")
    ] = None,
    task: Annotated[Task | None, Option(help="[default: told from the labels]")] = None,
    valid: Annotated[
        Path | None, Option(help="Validate on this file instead of on held-out rows.")
    ] = None,
    valid_fraction: Annotated[
        float | None, Option(help="The share of rows to hold out. [default: 0.1]")
    ] = None,
    epochs: Annotated[
        int | None, Option(help="At most this many. [default: 40, or 5 without validation]")
    ] = None,
    steps: Annotated[int | None, Option(help="At most this many steps of the optimizer.")] = None,
    dim: Annotated[int | None, Option(help="Factors for each category. [default: 16]")] = None,
    table_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Keep the tables on disk, and this much of them in memory."),
    ] = None,
    table_dtype: Annotated[
        TableDtype | None, Option(help="Save the tables in this smaller type. [default: float32]")
    ] = None,
    min_count: Annotated[
        int | None, Option(help="A value gets a row once it has occurred this often. [default: 1]")
    ] = None,
    max_rows: Annotated[
        int | None, Option(help="Of each column's table. Those used longest ago go.")
    ] = None,
    max_age: Annotated[
        int | None, Option(metavar="STEPS", help="Rows that are unused for this long go.")
    ] = None,
    follow: Annotated[
        bool | None,
        Option("--follow", help="Train on a folder's files as they arrive, and keep publishing."),
    ] = None,
    publish_every: Annotated[
        str | None, Option(metavar="TIME", help="With --follow. [default: 10s]")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Of all workers together. [default: by the number of rows]")
    ] = None,
    seed: Annotated[
        int | None, Option(help="The same seed gives the same model. [default: 0]")
    ] = None,
    weights: Annotated[
        Path | None, Option(help="Train on from a saved model, with all that it has learnt.")
    ] = None,
    workers: Annotated[int | None, Option(help="Processes on this machine. [default: 1]")] = None,
    gpu: Annotated[
        str | None, Option(metavar="0,1,3|all", help="Train on these GPUs, with a worker for each.")
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="Of forward passes, by autocast. [default: float32]")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last run's newest whole snapshot.")
    ] = False,
    max_restarts: Annotated[
        int | None, Option(help="Resume this often after a worker dies. [default: 0]")
    ] = None,
    snapshot_every: Annotated[
        int | None, Option(metavar="STEPS", help="[default: every ten minutes]")
    ] = None,
    tensorboard: Annotated[
        bool | None, Option("--tensorboard", help="Write the metrics for TensorBoard too.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train a model as a job file says, or a built-in one on record files, and save it.

    Record files need --out, and --label or else --user and --item. The kind of each other column
    is inferred and printed. With a job file, a flag wins over the file.

    NAMES is a list such as user,item. In it, C1..C26 stands for C1, C2 and so on.
    """
    given = {f"--{name.replace('_', '-')}": value for name, value in locals().items()}
    is_job = any(file.suffix.lower() == ".toml" for file in files)
    if is_job and len(files) > 1:
        raise ArgumentError("a job file comes alone, as it names its own data.")
    if not is_job and (not (has_aim := bool(label or user or item)) or out is None):
        raise ArgumentError(
            f"{'--out' if has_aim else '--label'} is missing. Give record files with --out and "
            "either --label or --user and --item, or a job file whose name ends in .toml."
        )

    with importing():
        from outsize import cluster
        from outsize.cli.display import news, summary
        from outsize.storage.memory import keep_freed_memory
        from outsize.storage.paths import at_home
        from outsize.torch_private import IMPORTED_ON_USE
        from outsize.train.jobs.follower import follow as follow_folder
        from outsize.train.jobs.job_file import FLAGS, job_from_file, job_from_flags
        from outsize.train.jobs.running import run_job
        from outsize.train.progress import Display
        from outsize.train.signals import Stopped

    flags = {
        flag: value.value if isinstance(value, StrEnum) else value
        for flag in FLAGS
        if (value := given[flag]) is not None
    }
    file = at_home(files[0])
    job = job_from_file(file, flags) if is_job else job_from_flags(files, flags)
    if job.model.is_built_in:
        keep_freed_memory()
    try:
        if job.follow:
            with Display(bar=False) as display:
                follow_folder(job, display, lambda each: print(news(each, as_json), flush=True))
            return
        outcome = run_job(
            job,
            resume=resume,
            folder=file.absolute().parent if is_job else None,
            while_reading=partial(importing_meanwhile, IMPORTED_ON_USE),
        )
    except Stopped as stop:
        if cluster.rank() == 0:
            advice = "To go on, run the same command." if job.follow else _how_to_resume()
            print(f"{stop}\n{advice}", file=sys.stderr)
        raise Exit(128 + stop.number) from None
    if cluster.rank() == 0:
        print(json.dumps(outcome.as_json()) if as_json else summary(outcome))


def _how_to_resume() -> str:
    from outsize import cluster

    if cluster.size() > 1 or sys.argv[1:2] != ["train"]:
        return "To go on, run the same command with --resume."
    words = [word for word in sys.argv[1:] if word != "--resume"]
    return f"To go on: outsize {shlex.join(words)} --resume"
