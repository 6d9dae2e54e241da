from outsize.train.jobs.runs import disk_use


def test_a_file_that_snapshots_share_counts_once(tmp_path):
    for name, size in (("1/snapshots/1/a", 100), ("1/result.json", 20), ("10/best/4/a", 3)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))
    (tmp_path / "1/snapshots/b").hardlink_to(tmp_path / "1/snapshots/1/a")
    assert disk_use(tmp_path / "1") == (120, 3)
