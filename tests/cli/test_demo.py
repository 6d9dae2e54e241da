import re
import socket

import pytest
from typer.testing import CliRunner

from outsize.cli.main import build_app


def test_the_demo_trains_serves_two_versions_and_stops_its_server():
    result = CliRunner().invoke(build_app(), ["demo", "--rows", "3000"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "generated, not real" in result.stdout

    assert re.findall(r"Version (\d) answers", result.stdout) == ["1", "2"]
    answers = [float(answer) for answer in re.findall(r"-> (\S+)", result.stdout)]
    assert len(set(answers)) == 4
    assert all(0 < answer < 1 for answer in answers)

    port = int(re.findall(r"127\.0\.0\.1:(\d+)", result.stdout)[0])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), timeout=5)
