"""These tests run on a GPU where there is one, and otherwise on the simulator in this folder."""

import itertools
import os
import runpy
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

REAL = torch.cuda.is_available()
FOLDERS = ["serve", "feed", "kernels", "tables", "volumes"]  # the most important first

if not REAL:
    if "outsize.devices.choice" in sys.modules and not hasattr(torch, "sim"):
        raise pytest.UsageError("tests/gpu needs a process of its own: run `pytest tests/gpu`.")
    if not hasattr(torch, "sim"):  # A worker of pytest-xdist inherits it.
        simulator = str(Path(__file__).with_name("simulator"))
        paths = filter(None, [simulator, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        sys.path.insert(0, simulator)
        runpy.run_path(f"{simulator}/sitecustomize.py")
        from simulated_gpu.patches import register

        register(torch)


class Results:
    """Writes each outcome at once, so that a run that is cut short still tells what failed."""

    def __init__(self, path):
        self.path = path
        path.write_text("")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            with self.path.open("a") as file:
                print(f"{report.outcome} {report.duration:.1f} s {report.nodeid}", file=file)
                if not report.passed:
                    print(report.longreprtext, report.capstderr, file=file)


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="a file that gets each outcome as it comes")


def pytest_configure(config):
    if (path := config.getoption("results", None)) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Results(path))


def pytest_collection_modifyitems(items):
    """Time on a GPU may be short: the long scenarios start first, and then files take turns."""
    turns = defaultdict(itertools.count)

    def place(item):
        folder = item.path.parent.name
        rank = FOLDERS.index(folder) if folder in FOLDERS else len(FOLDERS)
        return not item.get_closest_marker("long"), next(turns[item.path]), rank

    items.sort(key=place)


def pytest_report_header():
    return f"GPU: {torch.cuda.get_device_name() if REAL else 'simulated'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not REAL:
        pytest.skip("needs a real GPU")


@pytest.fixture
def gpu():
    device = torch.device("cuda" if REAL else "sim", 0)
    getattr(torch, device.type).synchronize(device)  # Memory statistics need CUDA started.
    with torch.autograd.set_multithreading_enabled(True):
        yield device
    getattr(torch, device.type).synchronize(device)
    torch.zeros(1, device=device)  # Raises what the test left behind.
    getattr(torch, device.type).empty_cache()  # Other test processes share the GPU.


@pytest.fixture
def gpu_count():
    return (torch.cuda if REAL else torch.sim).device_count()
