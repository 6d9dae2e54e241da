from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Model(StrEnum):
    mf = "mf"
    deepfm = "deepfm"
    dlrm = "dlrm"


class Task(StrEnum):
    regression = "regression"
    binary = "binary"


def command(
    file: Annotated[Path, Argument(help="Delimited text, JSON Lines or Parquet.")],
    label: Annotated[str, Option(metavar="NAME", help="The column to predict.")],
    out: Annotated[Path, Option(help="The model's folder. Each run adds a version.")],
    categorical: Annotated[
        str | None,
        Option(metavar="NAMES", help="Columns of ids and categories. [default: all the rest]"),
    ] = None,
    numeric: Annotated[str, Option(metavar="NAMES", help="Columns of numbers.")] = "",
    columns: Annotated[
        str, Option(metavar="NAMES", help="All columns, in order, if the file has no header.")
    ] = "",
    model: Annotated[
        Model | None, Option(help="[default: mf for two categorical columns, else deepfm]")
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
    dim: Annotated[int, Option(help="Factors for each category.")] = 16,
    batch_size: Annotated[int | None, Option(help="[default: by the number of rows]")] = None,
    seed: Annotated[int, Option(help="The same seed gives the same model.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train a model on a record file, and save it.

    NAMES is a list such as user,item. In it, C1..C26 stands for C1, C2 and so on.
    """
    import json

    from outsize.cli.display import Display, summary
    from outsize.feed.names import parse_names
    from outsize.train.settings import Settings

    settings = Settings(
        file=file,
        out=out,
        label=label.strip(),
        categorical=None if categorical is None else parse_names(categorical),
        numeric=parse_names(numeric),
        columns=parse_names(columns),
        task=task.value if task else None,
        model=model.value if model else None,
        valid=valid,
        valid_fraction=valid_fraction,
        epochs=epochs,
        dim=dim,
        batch_size=batch_size,
        seed=seed,
    )
    with Display() as display:
        from outsize.train.job import run_job

        version, report = run_job(settings, display)
    if as_json:
        print(json.dumps({"version": str(version), **asdict(report)}))
    else:
        print(summary(version, report))
