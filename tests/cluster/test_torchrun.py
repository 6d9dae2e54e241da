import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, subprocess, sys, torch
from outsize import cluster
from outsize.cluster import collectives, membership

event = sys.argv[1]
if event == "adopt":
    torch.distributed.init_process_group("gloo")
cluster.join(timeout=2 if event == "cut" else 600)
total = torch.full((3_000_000,), cluster.rank() + 1)
collectives.all_reduce([total], what="first")
assert (total == 3).all()
collectives.barrier(what="checked")
if cluster.rank() == 0 and membership.attempt() == 0:
    if event == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if event == "cut":
        subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
collectives.all_reduce([total], what="second")
sys.stdout.write(f"attempt {membership.attempt()} gave {total[-1]}\\n")
"""


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    return path


def test_a_process_group_on_two_hosts_is_adopted(hosts, script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    for status, output in hosts.torchrun(script, "adopt"):
        assert (status, "attempt 0 gave 6" in output) == (0, True), output


@pytest.mark.big
def test_the_death_of_worker_0_is_seen_from_another_host(hosts, script):
    _, (status, output) = hosts.torchrun(script, "kill")
    assert status == 1
    assert "10.77.0.1) was killed or crashed while worker 1 waited for worker 0" in output


def test_a_cut_link_is_named_at_both_ends(hosts, script):
    for host, (status, output) in enumerate(hosts.torchrun(script, "cut")):
        assert status == 1
        assert f"10.77.0.{2 - host}) did not answer for 2 s" in output


def test_torchrun_restarts_the_workers(hosts, script):
    command = ["ip", "netns", "exec", hosts.names[0], sys.executable, "-m", "torch.distributed.run"]
    command += ["--nproc-per-node=2", "--max-restarts=1", script, "kill"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.count("attempt 1 gave 6")) == (0, 2), done.stderr
