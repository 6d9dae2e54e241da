import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    model: Annotated[Path, Argument(help="A model's folder, or one version in it.")],
    file: Annotated[Path, Argument(help="Delimited text, JSON Lines or Parquet.")],
    keep: Annotated[
        str, Option(metavar="NAMES", help="Columns to copy in front of the prediction.")
    ] = "",
    columns: Annotated[
        str,
        Option(
            metavar="NAMES",
            help="All columns, in order, if the file has no header. [default: as in training]",
        ),
    ] = "",
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Of text without a BOM, such as cp1252. [default: utf-8]"),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Copy text as it is, even if a spreadsheet would run it.")
    ] = False,
) -> None:
    """Print a prediction for each row of a record file, as CSV."""
    from outsize import bundles
    from outsize.feed.names import parse_names
    from outsize.storage.paths import at_home
    from outsize.train.predictions import write_predictions
    from outsize.train.progress import Display

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    # A bar would be drawn in among the rows.
    with Display(bar=not sys.stdout.isatty()) as display:
        write_predictions(
            bundles.load(at_home(model)),
            at_home(file),
            sys.stdout,
            display,
            keep=parse_names(keep),
            columns=parse_names(columns),
            text_encoding=encoding,
            raw=raw,
        )
