import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from outsize.cli.record_options import Columns, File, Model, TextEncoding


def command(
    model: Model,
    file: File,
    columns: Columns = "",
    encoding: TextEncoding = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score a built-in model on a record file that has the labels."""
    from outsize import bundles
    from outsize.feed.names import parse_names
    from outsize.storage.paths import at_home
    from outsize.train.predictions import evaluate
    from outsize.train.progress import Display, figures
    from outsize.train.saved_tables import describe_unseen

    with Display() as display:
        bundle = bundles.load(at_home(model))
        found = evaluate(
            bundle, at_home(file), display, columns=parse_names(columns), text_encoding=encoding
        )
    if as_json:
        print(json.dumps({"version": str(bundle.path), **asdict(found)}))
        return
    print(f"{bundle.path} on {found.rows:,} rows: {figures(found.metrics)}")
    if found.unseen:
        print(describe_unseen(found.unseen))
