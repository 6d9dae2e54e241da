from typing import Annotated

from typer import Option

from outsize.cli.record_options import (
    Columns,
    Exclude,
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
    top: Annotated[int, Option(min=1, help="How many items each user gets.")] = 10,
    exclude: Exclude = None,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Leave out the items that a user had in training.")
    ] = False,
    columns: Columns = "",
    encoding: TextEncoding = None,
    raw: Raw = False,
) -> None:
    """Print the best items for each user of a record file, as CSV."""
    bundle = load_bundle(model)

    from outsize.feed.names import parse_names
    from outsize.storage.paths import at_home
    from outsize.train.progress import Display
    from outsize.train.recommendations import Files, write_recommendations

    out = csv_output()
    # A bar would be drawn in among the rows.
    with Display(bar=not out.isatty()) as display:
        write_recommendations(
            Files(bundle, display, parse_names(columns), encoding),
            at_home(file),
            out,
            top=top,
            exclude=at_home(exclude) if exclude else None,
            exclude_seen=exclude_seen,
            raw=raw,
        )
