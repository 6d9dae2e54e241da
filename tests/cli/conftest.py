import sys

import pytest

from outsize.cli.main import main


@pytest.fixture
def outsize(monkeypatch, capfd):
    """Runs `outsize apply`, and returns its exit code, its output and its errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["outsize", "apply", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capfd.readouterr()

    return call
