import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from outsize.cli.record_options import Columns, Exclude, File, Model, TextEncoding, load_bundle


def command(
    model: Model,
    file: File,
    exclude: Exclude = None,
    columns: Columns = "",
    encoding: TextEncoding = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score a built-in model on a record file that has the labels, or new interactions."""
    bundle = load_bundle(model)

    from outsize.bundles.recommender import recommends
    from outsize.feed.names import parse_names
    from outsize.storage.paths import at_home
    from outsize.train.predictions import evaluate
    from outsize.train.progress import Display, figures
    from outsize.train.recommendations import Files, evaluate_recommendations
    from outsize.train.saved_tables import describe_unseen

    with Display() as display:
        names, file = parse_names(columns), at_home(file)
        if recommends(bundle) or exclude:
            files = Files(bundle, display, names, encoding)
            found = evaluate_recommendations(files, file, at_home(exclude) if exclude else None)
        else:
            found = evaluate(bundle, file, display, columns=names, text_encoding=encoding)
    if as_json:
        facts = {name: value for name, value in asdict(found).items() if value is not None}
        print(json.dumps({"version": str(bundle.path), **facts}))
        return
    print(f"{bundle.path} on {found.rows:,} rows: {figures(found.metrics)}")
    if found.baseline:
        print(f"Popularity gets {figures(found.baseline)}")
    if found.unseen:
        print(describe_unseen(found.unseen))
