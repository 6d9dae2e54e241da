"""A run that is stopped from outside leaves no result, no scratch and no worker."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from outsize.storage.commits import draft_folder

STALLING = """
import os, time
from torch import nn
from outsize.volumes.running.forward import Run

def stall(run, fraction):
    os.write(1, b"working\\n")
    for _ in range(1000):  # A signal that comes just before a sleep waits for its end.
        time.sleep(0.1)
    os._exit(3)

def make():
    Run.report = stall  # After the first tile, with the draft and the scratch file open.
    return nn.Tanh()
"""


@pytest.mark.parametrize(
    ("ending", "workers"),
    [
        (signal.SIGKILL, 1),
        (signal.SIGTERM, 1),
        (signal.SIGINT, 2),
        pytest.param(signal.SIGINT, 1, marks=pytest.mark.big),
        pytest.param(signal.SIGKILL, 2, marks=pytest.mark.big),
        pytest.param(signal.SIGTERM, 2, marks=pytest.mark.big),
    ],
)
def test_a_signal_leaves_the_earlier_output_and_nothing_else(ending, workers, tmp_path):
    results, scratch = tmp_path / "results", tmp_path / "scratch"
    results.mkdir()
    scratch.mkdir()
    (out := results / "out.nii.gz").write_text("earlier")
    (tmp_path / "stalling.py").write_text(STALLING)
    np.save(tmp_path / "in.npy", np.ones((8, 8, 8)))
    # A shell's background jobs inherit an ignored SIGINT.
    start = "import signal; signal.signal(2, signal.default_int_handler); "
    command = [sys.executable, "-c", start + "from outsize.cli.main import main; main()", "apply"]
    command += ["stalling.py:make", "in.npy", out, f"--scratch={scratch}", f"--workers={workers}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, process_group=0, **pipes) as child:
        try:
            for _ in range(workers):
                assert "working" in child.stdout.readline(), child.stderr.read()
            assert len([*results.iterdir()]) > 1
            (os.killpg if ending == signal.SIGINT else os.kill)(child.pid, ending)
            _, errors = child.communicate(timeout=60)  # The pipes close when the workers are gone.
        finally:
            if child.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    assert child.returncode in (-ending, 128 + ending), errors
    assert "Traceback" not in errors
    if ending == signal.SIGKILL:  # Only the next run can remove the hidden draft.
        assert [path.name for path in results.glob("[!.]*")] == [out.name]
        with draft_folder(results):
            pass
    assert [*results.iterdir(), *scratch.iterdir()] == [out]
    assert out.read_text() == "earlier"
