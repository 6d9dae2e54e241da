import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from outsize import cluster
from outsize.errors import ArgumentError


def listening_addresses():
    own = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(str(entry.readlink()))
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_workers_inherit_the_callers_present_and_listen_on_loopback(tmp_path, monkeypatch, capfd):
    def work():
        import late_module

        print("from", cluster.rank())
        found = os.environ["LATE"], Path.cwd(), late_module.VALUE, listening_addresses()
        return found, torch.get_num_threads(), torch.rand(4)

    cluster.run(cluster.rank, workers=1)
    (tmp_path / "late_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "yes")
    first, second = cluster.run(work)
    assert first[0] == second[0] == ("yes", tmp_path, 7, {"0100007F"})
    share = int(os.environ.get("OMP_NUM_THREADS", max(1, torch.get_num_threads() // 2)))
    assert first[1] == second[1] == share
    assert not first[2].equal(second[2])
    out, err = capfd.readouterr()
    assert (sorted(out.splitlines()), err) == (["from 0", "from 1"], "")


def test_bad_calls_are_refused():
    for options in ({"workers": 0}, {"workers": 1.5}, {"timeout": 0}, {"max_restarts": -1}):
        with pytest.raises(ArgumentError, match=next(iter(options))):
            cluster.run(cluster.rank, **options)
    with pytest.raises(ArgumentError, match="cannot be sent to the workers"):
        cluster.run(print, threading.Lock())
    with pytest.raises(ArgumentError, match="already a worker"):
        cluster.run(cluster.run, print, workers=1)


def test_signals_are_passed_on():
    def work(caller, number, handles):
        stop = threading.Event()
        if handles:
            signal.signal(number, lambda *_: stop.set())
        cluster.collectives.barrier(what="ready")
        if cluster.rank() == 0:
            os.kill(caller, number)
        return any(stop.wait(0.05) for _ in range(1200))

    assert cluster.run(work, os.getpid(), signal.SIGTERM, True) == [True, True]
    with pytest.raises(SystemExit, match="143"):
        cluster.run(work, os.getpid(), signal.SIGTERM, False)
    with pytest.raises(KeyboardInterrupt):
        cluster.run(work, os.getpid(), signal.SIGINT, False)


UNGUARDED = """
import os, subprocess, time
from outsize import cluster

def work():
    print(os.getpid(), os.getppid(), subprocess.Popen(["sleep", "100"]).pid)
    time.sleep(100)

cluster.run(work)
"""


def test_a_killed_script_leaves_no_process(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            pids = {int(pid) for _ in range(2) for pid in parent.stdout.readline().split()}
            handles = [os.pidfd_open(pid) for pid in pids]
        finally:
            parent.kill()
    assert len(handles) == 5
    for handle in handles:
        assert select.select([handle], [], [], 30)[0]
        os.close(handle)
