"""What the commands that apply a saved model to a record file have in common."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from outsize.cli.imports import importing

if TYPE_CHECKING:
    from outsize.bundles import Bundle

Model = Annotated[Path, Argument(help="A model's folder, or one version in it.")]
File = Annotated[Path, Argument(help="Delimited text, JSON Lines or Parquet.")]
Columns = Annotated[
    str,
    Option(
        metavar="NAMES",
        help="All columns, in order, if the file has no header. [default: as in training]",
    ),
]
TextEncoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Of text without a BOM, such as cp1252. [default: utf-8]"),
]
Exclude = Annotated[
    Path | None, Option(metavar="FILE", help="Pairs of a user and an item never to recommend.")
]
Raw = Annotated[
    bool, Option("--raw", help="Copy text as it is, even if a spreadsheet would run it.")
]


def load_bundle(model: Path) -> "Bundle":
    """Call it before other imports: this is where torch comes in."""
    with importing():
        from outsize.bundles.bundle import load_quickly

        return load_quickly(model)


def csv_output() -> TextIO:
    """Standard output, in UTF-8 whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    return sys.stdout
