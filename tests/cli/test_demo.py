import re
import signal
import socket
import sys
import tempfile

import pytest
from typer.testing import CliRunner

from outsize.cli import demo
from outsize.cli.main import build_app, main
from outsize.train.loop import Loop


def test_the_demo_trains_serves_two_versions_and_stops_its_server():
    result = CliRunner().invoke(build_app(), ["demo", "--rows", "3000"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "generated, not real" in result.stdout

    assert re.findall(r"Version (\d) answers", result.stdout) == ["1", "2"]
    answers = [float(answer) for answer in re.findall(r"-> (\S+)", result.stdout)]
    assert len(set(answers)) == 4
    assert all(0 < answer < 1 for answer in answers)

    [top] = re.findall(r"The top ten .*\n(.*)", result.stdout)
    assert len(set(re.findall(r"ad-\d+", top))) == 10

    port = int(re.findall(r"127\.0\.0\.1:(\d+)", result.stdout)[0])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), timeout=5)


@pytest.mark.parametrize(
    ("owner", "step", "number", "line"),
    [
        (Loop, "_step", signal.SIGINT, "Stopped by SIGINT."),
        (Loop, "_step", signal.SIGTERM, ""),
        (demo, "write_click_log", signal.SIGTERM, ""),
    ],
)
def test_a_signal_ends_the_demo_without_a_traceback_or_files(
    owner, step, number, line, tmp_path, monkeypatch, capsys
):
    usual = getattr(owner, step)

    def interrupted(*args):
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)
        return usual(*args)

    monkeypatch.setattr(owner, step, interrupted)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["outsize", "demo", "--rows", "1000"])
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 128 + number
    assert "".join(re.findall("Stopped.*", capsys.readouterr().err)) == line
    assert not list(tmp_path.glob("outsize-demo-*"))
