"""Only workers that hold the key are believed. All of them are ours, on loopback."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outsize import cluster
from outsize.cluster import collectives, envelopes, membership, trust
from outsize.errors import ArgumentError, ClusterError

SCRIPT = """
import os, sys
from outsize import cluster
from outsize.cluster import collectives
from outsize.errors import ClusterError

def say(text):
    os.write(1, f"{text}\\n".encode())

os.environ["OUTSIZE_CLUSTER_KEY"] = sys.argv[1 + int(os.environ["RANK"])]
try:
    cluster.join()
    say(collectives.gather_objects(cluster.rank(), what="ranks"))
except ClusterError as error:
    say(error)
"""


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv(trust.VARIABLE, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_a_pickle_from_a_worker_without_the_key_is_not_loaded(tmp_path):
    def work():
        if cluster.rank():
            membership.wire().signer = trust.Signer(trust.new_key(), b"", 1)
        with pytest.raises(ClusterError, match="lacks its key"):
            collectives.gather_objects(Marker(tmp_path / "loaded"), what="a value")

    cluster.run(work)
    assert not (tmp_path / "loaded").exists()


def test_an_envelope_is_never_unpickled(tmp_path):
    with pytest.raises(ValueError, match="decode"):
        envelopes.decode(pickle.dumps(Marker(tmp_path / "loaded")))
    assert not (tmp_path / "loaded").exists()


def test_a_signature_holds_for_one_sender_purpose_attempt_and_text():
    signed = trust.Signer(b"key", b"roll", 1).sign(b"text")
    reader, later = (trust.Signer(b"key", roll, 0) for roll in (b"roll", b"next"))
    assert reader.verified(signed, 1) == b"text"
    for signer, *arguments in (
        (reader, signed, 2),
        (reader, signed, 1, "link"),
        (reader, signed[:-1], 1),
        (later, signed, 1),
    ):
        with pytest.raises(ClusterError):
            signer.verified(*arguments)


def test_local_workers_meet_in_a_private_file():
    def work():
        store = torch.distributed.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return os.stat(os.path.dirname(store.path)).st_mode & 0o777  # noqa: PTH116, PTH120

    assert cluster.run(work) == [0o700] * 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [(["", ""], "[0, 1]"), (["a" * 16, "b" * 16], "set OUTSIZE_CLUSTER_KEY to the same secret")],
)
def test_under_torchrun_only_workers_with_one_key_join(home, keys, said):
    (home / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, home / "script.py", *keys], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.count(said) == 2, done.stdout + done.stderr


def test_the_users_key_is_made_once_and_must_be_private(home, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        (key,) = set(pool.map(lambda _: trust.users_key(), range(4)))
    (path,) = (home / ".config/outsize").iterdir()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (key, 0o600)
    path.chmod(0o644)
    with pytest.raises(ClusterError, match="must be yours alone"):
        trust.users_key()
    monkeypatch.setenv(trust.VARIABLE, "short")
    with pytest.raises(ArgumentError, match="at least 16"):
        trust.users_key()


def test_without_a_home_the_key_is_in_the_temporary_folder(home, monkeypatch):
    (home / ".config").touch()
    monkeypatch.setattr("tempfile.tempdir", str(home))
    assert trust.users_key() == (home / f"outsize-{os.getuid()}.key").read_bytes()
