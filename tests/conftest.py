import contextlib
import gc
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# No deadline: the first example of a width waits for its kernel to compile.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


# A shell's background job ignores SIGINT, and so would every process that a test starts.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Otherwise every full collection would go through all the libraries that tests import.

    Tracing and compiling make so many objects that collections are also made rarer.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that CONTRIBUTING.md describes."""
    if not os.environ.get("OUTSIZE_TEST_DATA"):
        pytest.skip("OUTSIZE_TEST_DATA does not name a folder of real data sets")
    return Path(os.environ["OUTSIZE_TEST_DATA"])


class Hosts:
    """Two hosts, in network namespaces that are joined by a link and reach nothing else."""

    def __init__(self):
        self.names = [f"outsize-{uuid.uuid4().hex[:8]}" for _ in range(2)]
        self.agents = []

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True)

    def connect(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        self.ip(0, f"link add wire type veth peer name wire netns {self.names[1]}")
        for host in range(2):
            self.ip(host, f"address add 10.77.0.{host + 1}/24 dev wire")
            self.ip(host, "link set wire up")
            self.ip(host, "link set lo up")

    def torchrun(self, *arguments):
        """Run a worker on each host, and return each torchrun's status and output."""
        for host, name in enumerate(self.names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={host}", "--master-addr=10.77.0.1"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            self.agents.append(subprocess.Popen([*command, *map(str, arguments)], **pipes))
        outputs = [agent.communicate(timeout=120)[0] for agent in self.agents[-2:]]
        return [
            (agent.returncode, text) for agent, text in zip(self.agents[-2:], outputs, strict=True)
        ]

    def close(self):
        for name in self.names:
            with contextlib.suppress(OSError):
                inside = subprocess.run(["ip", "netns", "pids", name], capture_output=True)
                for pid in inside.stdout.split():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                subprocess.run(["ip", "netns", "delete", name], capture_output=True)
        for agent in self.agents:
            agent.wait()


@pytest.fixture
def hosts():
    with contextlib.closing(Hosts()) as made:
        try:
            made.connect()
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        yield made
