"""The server of tests/serve, whose children find the same GPUs as this process."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("grpc")
_shared = runpy.run_path(str(Path(__file__).parents[2] / "serve" / "conftest.py"))
new_server, start_server, stage = (_shared[n] for n in ("new_server", "start_server", "stage"))
