"""Gather the commands, and turn a user's mistake into one line and a non-zero exit."""

import importlib
import os
import pkgutil
import sys
from typing import Annotated

import typer

from outsize import OutsizeError, __version__
from outsize.cli import commands


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"outsize {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and serve PyTorch models whose tensors are too big for the usual tools.

    Set OUTSIZE_TRACEBACK=1 to see where an error came from.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name, cls=getattr(module, "Command", None))(module.command)
    return app


def main() -> None:
    try:
        build_app()(prog_name="outsize")
    except (OutsizeError, OSError) as error:
        if os.environ.get("OUTSIZE_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
