from unittest import mock

import pytest

from outsize.storage import checksums
from outsize.storage.checksums import DamagedError, read_document, write_document


def test_a_change_to_any_byte_is_noticed(tmp_path):
    path = tmp_path / "list.json"
    write_document(path, "list", {"zeros": "0" * 40, "name": "é"})
    assert read_document(path, "list")["name"] == "é"
    data = path.read_bytes()
    for at, byte in enumerate(data):
        for other in {byte ^ 1, byte ^ 128, ord("\t")}:
            path.write_bytes(data[:at] + bytes([other]) + data[at + 1 :])
            with pytest.raises(DamagedError, match=r"list\.json is damaged"):
                read_document(path, "list")


def test_a_newer_version_or_another_kind_is_refused_by_name(tmp_path):
    with mock.patch.object(checksums, "VERSION", 3):
        write_document(tmp_path / "file", "list", {})
    with pytest.raises(DamagedError, match=r'version 3 of the format "list".*up to version 2'):
        read_document(tmp_path / "file", "list")
    with pytest.raises(DamagedError, match='not in the format "table"'):
        read_document(tmp_path / "file", "table")


def test_a_document_that_cannot_be_read_counts_as_damaged(tmp_path):
    with pytest.raises(DamagedError, match="cannot be read: Is a directory"):
        read_document(tmp_path, "list")
