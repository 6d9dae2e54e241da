from pathlib import Path
from typing import Annotated

import typer

from outsize.errors import BundleError


def command(
    path: Annotated[
        Path, typer.Argument(help="A version folder, or a model's folder for all its versions.")
    ],
) -> None:
    """Describe a saved model, and verify every byte of it."""
    from outsize.bundles.inspection import inspect

    damage = []
    for index, report in enumerate(inspect(path)):
        print(f"\n{report}" if index else report, flush=True)
        damage += report.damage
    if damage:
        raise BundleError("\n       ".join(damage))
