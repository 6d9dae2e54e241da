import torch

from outsize.feed import Records
from outsize.tables import Embedding


def test_scratch_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "rows.csv").write_text("y,item\n1,tea\n0,jam\n")
    with Records("~/rows.csv", label="y", scratch="~") as records:
        assert len(records) == 2


def test_a_table_may_have_a_name_that_starts_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = Embedding(10, 4, path="~old items", memory="1MiB")
    table(torch.tensor([1]))
    table.close()
    assert (tmp_path / "~old items" / "table.json").exists()
