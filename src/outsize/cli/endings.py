"""How a command ends: what it says and its status when it fails, and cleaning up on SIGTERM."""

import contextlib
import re
import signal
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path

from outsize.errors import OutsizeError

TRACEBACK = "OUTSIZE_TRACEBACK"

_FRAME = re.compile(r'^ +File "(/[^"]+)", line (\d+)', re.MULTILINE)
# An error in a worker or a reader comes with its traceback as a part of the message.
_RELAYED = re.compile(r"\s*Traceback \(most recent call last\):\n")


def describe(error: BaseException) -> tuple[str, int]:
    if isinstance(error, KeyboardInterrupt):
        return "Stopped by SIGINT.", 130
    if isinstance(error, BrokenPipeError):
        return "error: the output was closed before all of it was written.", 141
    if hasattr(error, "format_message"):  # Typer's usage errors, whose base class is not public
        command = getattr(getattr(error, "ctx", None), "command_path", "outsize")
        return f"error: {_sentence(error.format_message())} See {command} --help.", 2
    message, *relayed = _RELAYED.split(str(error), maxsplit=1)
    if isinstance(error, OutsizeError) and not relayed:
        return f"error: {message}", 1
    place = _users_line(relayed[0] if relayed else "".join(traceback.format_exception(error)))
    if isinstance(error, OSError) and error.strerror:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        return f"error: {place}{_sentence(cause)}", 1
    if not isinstance(error, OutsizeError):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    return f"error: {place}{_sentence(message)} Set {TRACEBACK}=1 for the traceback.", 1


def _sentence(text: str) -> str:
    text = textwrap.shorten(text, 600, placeholder="...")
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _users_line(trace: str) -> str:
    """The innermost line that is neither ours nor a library's, as the start of a message."""
    ours = {Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))}
    for file, line in reversed(_FRAME.findall(trace)):
        path = Path(file)
        installed = {"site-packages", "dist-packages"} & set(path.parts)
        if path.suffix == ".py" and not installed and ours.isdisjoint(path.parents):
            return f"{path}, line {line}: "
    return ""


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM an exception. By default it would leave drafts and child processes behind."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
