"""Gather the commands, run one, and end any failure with one line and a non-zero exit."""

import contextlib
import importlib
import os
import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from outsize import __version__
from outsize.cli import commands
from outsize.cli.endings import TRACEBACK, describe


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # Typer imports pydantic to convert our own options, which doubles the wait for help.
        if args[1:2] == ["--help"] and (command := self.get_command(ctx, args[0])):
            command.make_context(args[0], ["--help"], parent=ctx)  # prints, and exits
        return super().parse_args(ctx, args or ["--help"])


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
    app = typer.Typer(cls=_Commands, callback=_options, add_completion=False, rich_markup_mode=None)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(
            found.name,
            cls=getattr(module, "Command", None),
            short_help=(module.command.__doc__ or "").partition("\n")[0],
        )(module.command)
    return app


def main() -> None:
    try:
        status = _run(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()  # here, where a full disk can still be reported
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get(TRACEBACK, "") not in ("", "0"):
            raise
        sys.last_value = error  # By this, on-disk tables know that the exit is not clean.
        line, status = describe(error)
        _finish_output()
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr)
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    """Not by calling the app, which reports some failures in its own way and hides others."""
    group = typer.main.get_command(build_app())
    try:
        with group.make_context("outsize", arguments) as context:
            group.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def _finish_output() -> None:
    """What cannot be written is dropped, or Python would try again at exit, and complain."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
