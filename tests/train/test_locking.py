import pytest

from outsize import cluster
from outsize.errors import StorageError
from outsize.train.archive import locked


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    def enter():
        with locked(tmp_path / "run"):
            return True

    with locked(tmp_path / "run"):
        for attempt in (enter, lambda: cluster.run(enter, workers=1)):
            with pytest.raises(StorageError, match="another run is training in"):
                attempt()
    assert enter()
