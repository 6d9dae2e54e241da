from typing import Annotated

from typer import Option

from outsize.cli.record_options import (
    Columns,
    File,
    Model,
    Raw,
    TextEncoding,
    csv_output,
    load_bundle,
)


def command(
    model: Model,
    file: File,
    keep: Annotated[
        str, Option(metavar="NAMES", help="Columns to copy in front of the prediction.")
    ] = "",
    columns: Columns = "",
    encoding: TextEncoding = None,
    raw: Raw = False,
) -> None:
    """Print a prediction for each row of a record file, as CSV."""
    bundle = load_bundle(model)

    from outsize.feed.names import parse_names
    from outsize.storage.paths import at_home
    from outsize.train.predictions import write_predictions
    from outsize.train.progress import Display

    out = csv_output()
    # A bar would be drawn in among the rows.
    with Display(bar=not out.isatty()) as display:
        write_predictions(
            bundle,
            at_home(file),
            out,
            display,
            keep=parse_names(keep),
            columns=parse_names(columns),
            text_encoding=encoding,
            raw=raw,
        )
