"""Record files as a dataset."""

import gzip
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import xxhash

from outsize import cluster
from outsize.errors import ArgumentError, DataError, StorageError
from outsize.feed import Feed, Records


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows, header="y,user,n"):
    def cells(at):
        known = {"y": at % 2, "user": f"u{at}", "n": at}
        return ",".join(str(known[column]) for column in (header or "y,user,n").split(","))

    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.write("\n".join([*[header] * bool(header), *map(cells, rows)]))


def read(files="a.csv", **options):
    return Records(files, **{"label": "y", "numeric": "n", **options})


def numbers(batches):
    return [int(value) for batch in batches for value in batch["numeric"][:, 0]]


def test_files_of_any_format_and_column_order_are_one_dataset(tmp_path):
    (tmp_path / "days").mkdir()
    write("days/day_1.csv", range(5))
    write("days/day_2.csv.gz", range(5, 9), "n,y,user")
    write("days/day_3.csv", [])
    write("days/day_9.csv", range(9, 12), "")
    table = pa.table({"extra": [0, 0], "n": [12, 13], "user": ["u12", "u13"], "y": [0, 1]})
    pyarrow.parquet.write_table(table, "days/day_10.parquet")
    (tmp_path / "days/_SUCCESS").touch()
    (tmp_path / "days/.day_1.crc").touch()
    write("all [1].csv", range(14))

    for files in ("days", "days/*", "**/day_*", ["days/day_?.*", tmp_path / "days/day_10.parquet"]):
        records = read(files)
        (batch,) = Feed(records, 99)
        keys = [xxhash.xxh64_intdigest(f"u{at}".encode()) for at in range(14)]
        assert batch["categorical"][:, 0].numpy().view(np.uint64).tolist() == keys
        assert (numbers([batch]), batch["label"].tolist()) == (list(range(14)), [0, 1] * 7)
        assert (records.encoding.task, records.valid) == ("binary", None)
        assert records.fingerprint == read("all [1].csv").fingerprint


def test_a_file_in_a_named_encoding_gives_the_keys_of_requests():
    Path("a.csv").write_bytes("y,n,city\n0,1,Москва\n1,2,Омск\n".encode("cp1251"))
    (batch,) = Feed(read(encoding="cp1251"), 9)
    keys = [xxhash.xxh64_intdigest(city.encode()) for city in ("Москва", "Омск")]
    assert batch["categorical"][:, 0].numpy().view(np.uint64).tolist() == keys


@pytest.mark.parametrize("files", [["all"], ["early", "late"]])
def test_a_json_key_that_comes_late_is_read_if_named_and_is_never_dropped(monkeypatch, files):
    monkeypatch.setattr("outsize.feed.records.text.BLOCK", 40)
    early = "".join(f'{{"y": {at % 2}, "n": {at}, "user": "a"}}\n' for at in range(8))
    late = '{"y": 0, "n": 8, "user": "b"}\n{"y": 1, "n": 9, "Coupon": "c"}\n'
    for name, content in {"early": early, "late": late, "all": early + late}.items():
        Path(name).write_text(content)
    with pytest.raises(DataError, match=r'line (10|2): the key "Coupon" .* --categorical'):
        read(files)
    assert len(read(files, categorical="user")) == 10

    records = read("all", categorical="coupon")
    (batch,) = Feed(records, 99)
    expected = records.encoding.encode({"coupon": [None] * 9 + ["c"], "n": range(10)})
    torch.testing.assert_close({name: batch[name] for name in expected}, expected)
    with pytest.raises(DataError, match='all: there is no column "usr"'):
        read("all", categorical="usr")


def test_workers_and_readers_share_the_same_batches_and_resume(as_worker):
    write("a.csv", range(41))
    records = read()
    feed = Feed(records, 8, shuffle=True)
    batches = iter(feed)
    first, state = next(batches), feed.state_dict()
    rest = numbers(batches)
    assert sorted(numbers([first]) + rest) == list(range(41)) != numbers([first]) + rest

    shares = []
    for rank in range(3):
        as_worker(rank, 3)
        resumed = Feed(pickle.loads(pickle.dumps(records)), 8, shuffle=True, readers=rank)
        resumed.load_state_dict(state)
        shares.append(list(resumed))
    assert [n for parts in zip(*shares, strict=True) for n in numbers(parts)] == rest
    empty = {name: values[:0] for name, values in first.items()}
    torch.testing.assert_close(shares[2][-1], empty)

    write("a.csv", range(1, 42))
    with pytest.raises(ArgumentError, match="the data's fingerprint is"):
        Feed(read(), 8, shuffle=True).load_state_dict(state)


def test_held_out_rows_depend_on_the_seed_and_not_on_the_files():
    write("a.csv", range(1000)), write("b1.csv", range(300)), write("b2.csv", range(300, 1000))
    records = read(valid_fraction=0.2)
    held = numbers(Feed(records.valid, 64))
    assert sorted(held + numbers(Feed(records, 64))) == list(range(1000))
    assert len(held) == pytest.approx(200, abs=40)
    assert numbers(Feed(read("b?.csv", valid_fraction=0.2).valid, 64)) == held
    assert numbers(Feed(read(valid_fraction=0.2, seed=1).valid, 64)) != held
    assert list(Feed(read(valid_fraction=0).valid, 64, shuffle=True)) == []


def test_validation_files_follow_the_training_files_encoding(tmp_path):
    class Heard(list):
        note = list.append

        def advance(self, stage, fraction):
            self.append((stage, fraction))

    write("a.csv", range(6))
    (tmp_path / "b.csv").write_text("N;USER;Y\n\n8;u8;0\n")
    records = read(valid="b.csv", progress=(heard := Heard([None])))
    assert (len(records), numbers(Feed(records.valid, 4))) == (6, [8])
    assert records.valid.encoding == records.encoding
    passed = "b.csv: passed over line 2, which is blank, a title or a comment."
    assert heard[1:] == [("surveying a.csv", 1), ("reading a.csv", 1), ("reading b.csv", 1), passed]
    (tmp_path / "b.csv").write_text("n,user,y\n8,u8,3\n")
    with pytest.raises(DataError, match=r'b\.csv, line 2, column "y": 3 is not a class'):
        read(valid="b.csv")


@pytest.mark.parametrize(
    ("files", "options", "error", "message"),
    [
        ("b.csv", {}, DataError, "b.csv does not exist"),
        ("b*.csv", {}, DataError, r"no file matches b\*.csv"),
        ([], {}, ArgumentError, "the list of files is empty"),
        (["a.csv", "a*"], {}, ArgumentError, "a.csv is among the files twice"),
        (["a.csv", "short.csv"], {}, DataError, 'short.csv: .*"user"'),
        ("none.csv", {}, DataError, "none.csv has no rows"),
        ("same.csv", {}, DataError, 'same.csv, column "y": every label is 0'),
        ("a.csv", {"valid": "none.csv"}, DataError, "none.csv has no rows"),
        ("a.csv", {"valid": "a.csv", "valid_fraction": 0.1}, ArgumentError, "not both"),
        ("a.csv", {"valid_fraction": 1}, ArgumentError, "below 1"),
        ("a.csv", {"valid_fraction": 0.9999}, DataError, "every row of a.csv was held out"),
        ("a.csv", {"categorical": "user,N"}, ArgumentError, '"n" is named more than once'),
        ("a.csv", {"scratch": "absent"}, StorageError, "scratch file in absent"),
    ],
)
def test_what_cannot_be_read_is_named(files, options, error, message):
    write("a.csv", range(6)), write("none.csv", []), write("same.csv", [0, 2])
    write("short.csv", range(3), "y,n")
    with pytest.raises(error, match=message):
        read(files, **options)


def test_closing_gives_back_the_scratch_files(tmp_path):
    def scratch_files():
        links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) for link in links)

    write("a.csv", range(6))
    with read(valid_fraction=0.5, scratch=tmp_path) as records:
        assert scratch_files() == 2
        pickled = pickle.dumps(records)
    assert scratch_files() == 0
    with pytest.raises(StorageError, match="were closed"):
        list(Feed(records, 2))
    with pytest.raises(StorageError, match="Read the files again in this process"):
        pickle.loads(pickled)


def read_sorted_clicks(folder):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    list(Feed(read(folder / "0.parquet", scratch=folder, task="regression"), 4096, shuffle=True))
    before, total, means = peak(), 0, []
    for batch in Feed(read(folder, scratch=folder), 4096, shuffle=True):
        total += int(batch["numeric"].double().sum())
        means.append(batch["label"].mean().item())
    return peak() - before, total, means


@pytest.mark.big
def test_a_gigabyte_of_rows_sorted_by_label_is_mixed_in_little_memory(tmp_path):
    parts, rows = 24, 1 << 17
    for part in range(parts):
        n = np.arange(part * rows, (part + 1) * rows)
        columns = {"y": n / (parts * rows), "n": n, **{f"C{at}": n % 1000 for at in range(42)}}
        pyarrow.parquet.write_table(pa.table(columns), f"{part}.parquet")
    ((grown, total, means),) = cluster.run(read_sorted_clicks, tmp_path, workers=1)
    assert grown < 100 << 20
    assert total == sum(range(parts * rows))
    assert means == pytest.approx([0.5] * len(means), abs=0.03)


def test_criteo(real_data):
    path = real_data / "criteo/train.tsv"
    records = read(path, columns="y,I1..I13,C1..C26", numeric="I1..I13")
    (batch,) = Feed(records, 7200)
    expected = np.genfromtxt(path, np.float32, delimiter="\t", usecols=range(14))
    np.testing.assert_array_equal(
        torch.cat([batch["label"][:, None], batch["numeric"]], 1), expected
    )
    assert batch["categorical"].shape == (7200, 26)


@pytest.mark.parametrize("classes", [(0, 1), (-1, 1), ("FALSE", "true"), ("No", "yes")])
def test_a_model_gets_0_and_1_however_the_classes_are_written(classes):
    Path("a.csv").write_text("y,n\n" + "".join(f"{classes[at % 2]},{at}\n" for at in range(4)))
    with read() as records:
        assert next(iter(Feed(records, 4)))["label"].tolist() == [0, 1, 0, 1]


def test_brackets_and_a_tilde_in_a_folders_name_are_only_its_name():
    Path("~old [1]").mkdir()
    write("~old [1]/a.csv", range(4))
    with read("~old [1]/*.csv") as records:
        assert len(records) == 4
