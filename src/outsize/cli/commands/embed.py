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
    column: Annotated[str, Option(metavar="NAME", help="A column of ids, categories or lists.")],
    columns: Columns = "",
    encoding: TextEncoding = None,
    raw: Raw = False,
) -> None:
    """Print the vector that a built-in model has for each value of a column, as CSV."""
    bundle = load_bundle(model)

    from outsize.feed.names import parse_names
    from outsize.storage.paths import at_home
    from outsize.train.predictions import write_vectors
    from outsize.train.progress import Display

    out = csv_output()
    # A bar would be drawn in among the rows.
    with Display(bar=not out.isatty()) as display:
        write_vectors(
            bundle,
            at_home(file),
            column,
            out,
            display,
            columns=parse_names(columns),
            text_encoding=encoding,
            raw=raw,
        )
