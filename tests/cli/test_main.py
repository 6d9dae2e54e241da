import os
import pkgutil
import subprocess
import sys

import pytest

from outsize.cli import commands
from outsize.cli.commands import demo
from outsize.cli.main import main
from outsize.cluster import worker
from outsize.errors import DataError

COMMANDS = [found.name for found in pkgutil.iter_modules(commands.__path__)]

HELP = """
import contextlib, sys
before = set(sys.modules)
from outsize.cli.main import main
for words in [[], *zip(sys.argv[1:])]:
    sys.argv[1:] = [*words, "--help"]
    with contextlib.suppress(SystemExit):
        main()
print(*{name.partition(".")[0] for name in set(sys.modules) - before}, file=sys.stderr)
"""
PRINTING = """
import sys
from outsize.cli.commands import demo
from outsize.cli.main import main
rows = int(sys.argv.pop())
demo.command = lambda: print("row\\n" * rows)
main()
"""


def test_no_help_imports_anything_slow():
    run = subprocess.run(
        [sys.executable, "-c", HELP, *COMMANDS], capture_output=True, text=True, timeout=60
    )
    for name in ["[OPTIONS]", *COMMANDS]:
        assert f"Usage: outsize {name}" in run.stdout
    imported = set(run.stderr.split())
    assert "typer" in imported
    assert not imported & {"torch", "numba", "numpy", "pyarrow", "pydantic", "rich", "google"}


@pytest.fixture
def outsize(monkeypatch, capsys):
    """Gives the status and all of stderr. `instead` takes the place of `outsize demo`."""

    def outsize(*arguments, instead=None):
        if instead:
            monkeypatch.setattr(demo, "command", instead)
        monkeypatch.setattr(sys, "argv", ["outsize", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().err

    monkeypatch.delenv("OUTSIZE_TRACEBACK", raising=False)
    return outsize


def raising(error):
    def command():
        raise error

    return command


@pytest.mark.parametrize(
    ("arguments", "named", "command"),
    [
        (["trian"], "trian", "outsize"),
        (["train", "x.csv", "--epochs", "many"], "--epochs", "outsize train"),
        (["train", "x.csv", "--model", "svd"], "deepfm", "outsize train"),
        (["predict"], "Missing argument", "outsize predict"),
        *(([name, "--colour"], "--colour", f"outsize {name}") for name in COMMANDS),
    ],
)
def test_a_wrong_command_line_is_one_line(outsize, arguments, named, command):
    status, errors = outsize(*arguments)
    (line,) = errors.splitlines()
    assert status == 2
    assert line.startswith("error: ")
    assert named in line
    assert line.endswith(f" See {command} --help.")


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (DataError("a.csv is empty."), (1, "error: a.csv is empty.\n")),
        (KeyboardInterrupt(), (130, "Stopped by SIGINT.\n")),
    ],
)
def test_a_traceback_comes_only_on_request(outsize, monkeypatch, error, ending):
    assert outsize("demo", instead=raising(error)) == ending
    monkeypatch.setenv("OUTSIZE_TRACEBACK", "1")
    with pytest.raises(type(error)):
        outsize("demo")


def faulty():
    pkgutil.resolve_name("not a name")


FAULT = f"error: {__file__}, line {faulty.__code__.co_firstlineno + 1}: "


def test_a_fault_in_the_users_code_names_their_line_and_not_a_librarys(outsize):
    assert outsize("demo", instead=faulty) == (
        1,
        f"{FAULT}ValueError: invalid format: 'not a name'. "
        "Set OUTSIZE_TRACEBACK=1 for the traceback.\n",
    )


def test_a_fault_in_a_worker_is_one_line_too(outsize):
    with pytest.raises(ValueError, match="invalid format") as caught:
        faulty()
    error = worker.root_cause({1: worker.raised(1, caught.value)})
    (line,) = outsize("demo", instead=raising(error))[1].splitlines()
    assert line.startswith(f"{FAULT}worker 1 failed with ValueError: invalid format")


@pytest.mark.parametrize("rows", [1, 100_000])
@pytest.mark.parametrize(
    ("sink", "status", "cause"),
    [("closed pipe", 141, "the output was closed"), ("/dev/full", 1, "No space left on device")],
)
def test_output_that_cannot_be_written_is_one_line(monkeypatch, rows, sink, status, cause):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.delenv("OUTSIZE_TRACEBACK", raising=False)
    if sink == "closed pipe":
        source, sink = os.pipe()
        os.close(source)
    with open(sink, "wb") as out:  # noqa: PTH123
        command = [sys.executable, "-c", PRINTING, "demo", str(rows)]
        run = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, timeout=60)
    (line,) = run.stderr.splitlines()
    assert run.returncode == status
    assert cause in line
