import contextlib
import gc
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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


def test_workers_take_the_callers_present_umask_and_limits():
    cluster.run(cluster.rank, workers=1)
    files = resource.RLIMIT_NOFILE
    umask, (soft, hard) = os.umask(0o027), resource.getrlimit(files)
    resource.setrlimit(files, (soft - 1, hard))
    try:
        found = cluster.run(lambda: (os.umask(0), resource.getrlimit(files)[0]), workers=1)
    finally:
        os.umask(umask)
        resource.setrlimit(files, (soft, hard))
    assert found == [(0o027, soft - 1)]


def test_runs_from_two_threads_keep_apart_and_leave_nothing_open():
    def work(tensor):
        return cluster.recv(0) + tensor if cluster.rank() else cluster.send(tensor, 1)

    def descriptors():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir()))

    cluster.run(cluster.rank, workers=1)
    before, tensors = descriptors(), [torch.randn(3_000_000) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda tensor: cluster.run(work, tensor)[1], tensors))
    torch.testing.assert_close(found, [2 * tensor for tensor in tensors])
    assert descriptors() <= before


def test_a_small_view_travels_without_the_tensor_behind_it():
    def work(view):
        return view.untyped_storage().nbytes(), view.repeat(99)[2:4]

    ((nbytes, view),) = cluster.run(work, torch.arange(1000.0)[1:4:2], workers=1)
    assert (nbytes, view.untyped_storage().nbytes()) == (8, 8)
    assert view.tolist() == [1, 3]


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


def await_stopped(pids, stopped):
    deadline = time.monotonic() + 30
    while any((") T " in Path(f"/proc/{pid}/stat").read_text()) != stopped for pid in pids):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_workers_stop_and_go_on_with_a_script_and_end_when_it_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-"], **pipes) as parent:
        try:
            parent.stdin.write(UNGUARDED)
            parent.stdin.close()
            lines = [[*map(int, parent.stdout.readline().split())] for _ in range(2)]
            handles = [os.pidfd_open(pid) for pid in {*lines[0], *lines[1]}]
            for number in (signal.SIGTSTP, signal.SIGCONT, signal.SIGTSTP):
                parent.send_signal(number)
                await_stopped([parent.pid, lines[0][0], lines[1][0]], number == signal.SIGTSTP)
        finally:
            parent.kill()
    assert len(handles) == 5
    for handle in handles:
        assert select.select([handle], [], [], 30)[0]
        os.close(handle)
