"""Each row of a folder is given out once, whatever is done to its files."""

import itertools
import json
import os
import random
import shutil
from contextlib import closing

import numpy as np
import pytest

from outsize.feed.records import inbox
from outsize.feed.records.inbox import Inbox
from outsize.feed.records.ledger import Ledger


class Folder:
    """A row is a number that no other row has."""

    def __init__(self, path, seed):
        self.path, self.random = path, random.Random(seed)
        self._rows, self._times = itertools.count(), itertools.count(1)
        path.mkdir()
        self.write("log", self.fresh())
        self.write("window", self.fresh() + self.fresh())

    def fresh(self):
        return [*itertools.islice(self._rows, self.random.randint(20, 40))]

    def read(self, name):
        return [*map(int, (self.path / name).read_text().split())]

    def write(self, name, rows):
        (self.path / name).write_text("".join(f"{row}\n" for row in rows))
        os.utime(self.path / name, (next(self._times),) * 2)

    def old(self):
        return sorted(each.name for each in self.path.glob("log.*"))

    def grow(self):
        self.write("log", self.read("log") + self.fresh())

    def rsync(self):
        self.write(".draft", self.read("log") + self.fresh())
        (self.path / ".draft").replace(self.path / "log")

    def rotate(self, move=os.replace):
        for number in (3, 2, 1):
            if (older := self.path / f"log.{number}").exists():
                older.replace(self.path / f"log.{number + 1}")
        move(self.path / "log", self.path / "log.1")
        self.write("log", self.fresh())

    def copy_and_truncate(self):
        self.rotate(shutil.copy2)

    def back_up(self):
        self.write("backup", self.read("log"))

    def compress(self):
        for name in self.old()[:1]:
            self.write(f"packed{next(self._times)}", self.read(name))
            (self.path / name).unlink()

    def delete(self):
        for each in self.path.glob("packed*"):
            each.unlink()

    def slide(self):
        self.write("window", self.read("window")[3:] + self.fresh())


@pytest.mark.parametrize("seed", range(3))
def test_no_row_is_skipped_or_repeated(tmp_path, seed):
    folder, saved, kept = Folder(tmp_path / "in", seed), "{}", []
    deeds = [folder.grow, folder.rsync, folder.rotate, folder.copy_and_truncate, folder.back_up]
    deeds += [folder.compress, folder.delete, folder.slide]
    for _ in range(8):  # Each ends in a kill.
        with closing(Ledger(tmp_path / "ledger")) as ledger:
            box, used = Inbox(folder.path, tmp_path / "out", json.loads(saved), ledger), [*kept]
            for _ in range(6):
                for deed in folder.random.choices(deeds, k=2):
                    deed()
                for name, stamp in box.finished():
                    rows = np.array(folder.read(name), np.uint32)
                    entry, edited = box.enter(name, stamp, rows)
                    used += rows[entry.unused()].tolist()
                    box.entries[name] = entry.after(len(rows))
                    assert not edited
                present = {row for each in folder.path.iterdir() for row in folder.read(each.name)}
                assert len(used) == len({*used, *present})
                if folder.random.random() < 0.5:
                    ledger.commit()
                    saved, kept = json.dumps(box.entries), [*used]
                    box.tidy()
    assert len(json.loads(saved)) < 3 * inbox._LATELY_GONE
