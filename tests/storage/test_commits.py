import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from outsize.storage import commits
from outsize.storage.commits import commit, draft_folder, numbered_folders


def write_version(parent, text):
    with draft_folder(parent) as draft:
        (draft / "file").write_text(text)
        return commit(draft)


def names(parent):
    return sorted(path.name for path in parent.iterdir())


def test_numbers_follow_the_highest_name_that_is_a_number(tmp_path):
    for name in ("00000009", "10", "-3", "1e3", "\N{ARABIC-INDIC DIGIT ONE}", "latest"):
        (tmp_path / name).mkdir()
    (tmp_path / "11").touch()
    assert write_version(tmp_path, "") == tmp_path / "12"
    assert list(numbered_folders(tmp_path)) == [9, 10, 12]


def test_a_version_is_as_readable_as_any_new_folder(tmp_path):
    (tmp_path / "plain").mkdir()
    version = write_version(tmp_path / "a" / "b", "")
    assert version.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_writer_leaves_nothing(tmp_path):
    with pytest.raises(TypeError):
        write_version(tmp_path, None)
    assert names(tmp_path) == []


def test_a_writer_that_loses_the_race_takes_the_next_number(tmp_path, monkeypatch):
    rename = Path.rename

    def overtaken(draft, target):
        monkeypatch.undo()
        write_version(tmp_path, "fast")
        return rename(draft, target)

    monkeypatch.setattr(Path, "rename", overtaken)
    assert write_version(tmp_path, "slow") == tmp_path / "2"
    assert [(tmp_path / name / "file").read_text() for name in names(tmp_path)] == ["fast", "slow"]


def test_the_draft_of_a_killed_writer_is_hidden_and_then_removed(tmp_path):
    script = (
        "import os, pathlib, sys; from outsize.storage.commits import draft_folder\n"
        "with draft_folder(pathlib.Path(sys.argv[1])) as draft:\n"
        "    (draft / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("half"))
    assert numbered_folders(tmp_path) == {}
    write_version(tmp_path, "")
    assert names(tmp_path) == ["1"]


def test_the_folder_is_synced_before_the_rename_and_its_parent_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, committed())))

    def committed():
        return bool(numbered_folders(tmp_path))

    version = write_version(tmp_path, "")
    assert synced == [(version.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("differs", ["host", "mount"])
def test_a_draft_from_elsewhere_outlasts_a_lock_that_is_granted_twice(
    tmp_path, monkeypatch, differs
):
    with draft_folder(parent := tmp_path / "versions") as draft:
        (draft / "file").touch()
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        if differs == "host":
            monkeypatch.setattr(socket, "gethostname", lambda: "another")
        else:
            (tmp_path / "boot").write_text("another")
            monkeypatch.setattr(commits, "_BOOT", tmp_path / "boot")
        long_ago = (time.time() - 8 * 24 * 3600,) * 2
        os.utime(draft.with_suffix(".lock"), long_ago)
        write_version(parent, "")
        assert names(draft) == ["file"]
        os.utime(draft / "file", long_ago)
        write_version(parent, "")
        assert names(parent) == ["1", "2"]


def refuse(*_):
    raise OSError(errno.ENOTSUP, "Operation not supported")


def test_a_mount_that_cannot_rename_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(OSError, match="cannot rename a folder"), draft_folder(tmp_path):
        pytest.fail("the work began")
    assert names(tmp_path) == []


def test_a_finished_draft_that_cannot_be_renamed_is_kept_for_good(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "rename", refuse)
    with pytest.raises(OSError, match="is kept as") as error:
        write_version(tmp_path, "hours of work")
    monkeypatch.undo()
    write_version(tmp_path, "")
    kept = Path(error.value.strerror.rpartition("kept as ")[2])
    assert (kept / "file").read_text() == "hours of work"
