"""Training on a folder's files as they arrive."""

import errno
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outsize import bundles
from outsize.bundles import publisher
from outsize.errors import ArgumentError, DataError
from outsize.feed.records import inbox
from outsize.feed.records.ledger import Ledger
from outsize.train import snapshots
from outsize.train.jobs import follower
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.models.stream import Stream
from outsize.train.progress import Progress
from outsize.train.signals import Stopped

HEADER = "user,item,price,tags,y\n"
ASKED = {"user": [f"u{n}" for n in range(40)], "item": ["i1", "i2"] * 20, "price": [3.5] * 40}
ASKED["tags"] = [["a", "b"]] * 40


def lines(seed, count=100):
    users, items = np.random.default_rng(seed).integers([[30], [5]], size=(2, count))
    return "".join(
        f"u{user + seed},i{item},{item}.5,{'a|b|c'[: 1 + user % 3 * 2]},{item % 2}\n"
        for user, item in zip(users, items, strict=True)
    )


def put(path, text, mode="w", age=5):
    path.parent.mkdir(exist_ok=True)
    with path.open(mode) as file:
        file.write(text)
    os.utime(path, (time.time() - inbox.LAG - age,) * 2)


def finished(folder, saved=None):
    with closing(Ledger(":memory:")) as ledger:
        return [
            name for name, _ in inbox.Inbox(folder, folder / "m", saved or {}, ledger).finished()
        ]


def job(folder, out, **given):
    flags = {"label": "y", "out": out, "follow": True, "batch_size": 32, "lists": "tags"} | given
    return job_from_flags([folder], {f"--{k.replace('_', '-')}": v for k, v in flags.items()})


@pytest.fixture
def follow(monkeypatch):
    """Runs a job. Each time that it is idle, the next of `events` happens, and at last SIGTERM."""

    def run(job, *events):
        todo, seen = iter(events), SimpleNamespace(published=[], notes=[])

        def sleep(_):
            next(todo, lambda: signal.raise_signal(signal.SIGTERM))()

        monkeypatch.setattr(
            follower, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep)
        )
        progress = Progress()
        progress.note = seen.notes.append
        if job.steps:
            follower.follow(job, progress, seen.published.append)
        else:
            with pytest.raises(Stopped):
                follower.follow(job, progress, seen.published.append)
        return seen

    return run


@pytest.fixture
def models(monkeypatch):
    """The state at each publication, in place of the slow tracing."""

    def publish(self):
        found.append({name: each.clone() for name, each in self._model.state_dict().items()})

    found = []
    monkeypatch.setattr(bundles.Publisher, "publish", publish)
    return found


def test_versions_follow_the_files_with_one_tracing(tmp_path, follow, monkeypatch):
    traced, usual = [], publisher.write_version
    monkeypatch.setattr(
        publisher, "write_version", lambda *a, **k: traced.append(1) or usual(*a, **k)
    )
    folder, out = tmp_path / "in", tmp_path / "in/m"
    put(folder / "0.csv", HEADER + lines(0))
    events = [lambda n=n: put(folder / f"{n}.csv", HEADER + lines(n)) for n in range(1, 4)]
    given = {"publish_every": "0s", "max_rows": 20, "table_dtype": "int8", "model": "mf"}
    published = follow(job(folder, out, **given), *events).published
    assert (published[-1].rows, len(published), len(traced)) == (400, 16, 1)
    assert published[-1].evicted > 0
    assert published[-1].table_rows <= 20 + 5 + 3
    assert published[-1].metrics["log_loss"] < 0.6 * published[0].metrics["log_loss"]
    assert (len([*out.glob("[0-9]*")]), len([*out.glob("follow/[0-9]*")])) == (3, 2)
    clicked, ignored = bundles.load(out).predict(ASKED)["prediction"][:2]
    assert clicked > ignored
    assert bundles.load(published[-2].version)._with_values_of(published[-1].version)
    assert bundles.load(out).metadata["learnt"]["rows"] == 400


@pytest.mark.big
def test_runs_over_files_and_followers_go_on_from_each_other(tmp_path, follow):
    folder, out = tmp_path / "in", tmp_path / "m"
    put(folder / "3.csv", HEADER + lines(0, 2000))
    follow(job(folder, out, table_memory="64MiB", max_rows=25))
    flags = {"--label": "y", "--out": tmp_path / "day", "--weights": out, "--epochs": 1}
    run_job(job_from_flags([folder / "3.csv"], flags))
    again = follow(job(folder, tmp_path / "n", weights=tmp_path / "day", steps=1))
    assert again.published[0].metrics["log_loss"] < 0.3


def test_counts_are_estimated_from_a_published_version(tmp_path, follow, monkeypatch):
    def inherit(self, *arguments):
        usual(self, *arguments)
        counts.extend(self.counts["item"].take(self.model.factors["item"].keys())[:, 0].tolist())

    usual, counts = Stream.inherit, []
    monkeypatch.setattr(Stream, "inherit", inherit)
    put(tmp_path / "in/0.csv", HEADER + lines(0, 500))
    follow(job(tmp_path / "in", tmp_path / "m", model="mf"))
    monkeypatch.setattr(bundles.Publisher, "publish", lambda _: None)
    put(tmp_path / "next/0.csv", HEADER + lines(1))
    follow(job(tmp_path / "next", tmp_path / "n", weights=tmp_path / "m", steps=1))
    assert (len(counts), sum(counts)) == (5, pytest.approx(500))


def test_a_link_or_a_touch_after_a_move_repeats_no_row(tmp_path, follow, models):
    put(day := tmp_path / "in/day.csv", HEADER + lines(0))
    put(tmp_path / "elsewhere.csv", HEADER + lines(1, 10))
    (link := tmp_path / "in/latest.csv").symlink_to("day.csv")
    for name in ("a.csv", "b.csv"):
        (tmp_path / "in" / name).symlink_to(tmp_path / "elsewhere.csv")

    def archive():
        link.unlink()
        put(day.rename(tmp_path / "in/old.csv"), "", "a", age=9)

    seen = follow(job(tmp_path / "in", tmp_path / "m", label="price"), archive)
    assert seen.published[-1].rows == 110


def test_rows_that_differ_only_in_their_lists_are_new(tmp_path, follow, models):
    def write(tags, age):
        put(tmp_path / "in/0.csv", "tags,y\n" + f"{tags},0\nb|c,1\n" * 5, age=age)

    write("a|b", 9)
    seen = follow(job(tmp_path / "in", tmp_path / "m"), lambda: write("a|d", 5))
    assert seen.published[-1].rows == 20


def test_a_file_that_is_renamed_twice_keeps_its_latest_entry(tmp_path):
    put(tmp_path / "log.2", "a,b\n1,2\n")
    now = inbox.stamp_of(tmp_path / "log.2")
    before = now._replace(size=4, modified=0)
    saved = {"log.1": [now, 9, "", "", [], ""], "log": [before, 5, "", "", [], ""]}
    assert finished(tmp_path, saved) == []


def test_each_row_is_used_once_whatever_happens_to_its_file(tmp_path, follow, models):
    folder = tmp_path / "in"
    put(log := folder / "log.csv", HEADER + lines(0))
    put(folder / "bad.csv", HEADER + lines(1) + "u1,i1,2.5,a,maybe,\n")
    put(folder / "half.csv", (HEADER + lines(2))[:-9])
    put(folder / "draft.csv.tmp", HEADER + lines(3))
    put(folder / "young.csv", HEADER + lines(4), age=-60)
    put(folder / "open.csv", HEADER + lines(5))
    writer = (folder / "open.csv").open("a")
    events = {
        100: lambda: (folder / "young.csv").unlink(),
        100.0001: lambda: put(log, lines(6, 7), "a"),
        107: lambda: (log.rename(folder / "rotated.csv"), put(log, HEADER + "u1,i2,2.5,a,0\n")),
        108: lambda: put(folder / "half.csv", lines(2)[-9:], "a"),
        208: lambda: put(folder / "bad.csv", HEADER + lines(1)),
        308: writer.close,
        408: lambda: put(folder / "rotated.csv", "", "a", age=9),
    }
    seen = follow(job(folder, tmp_path / "m", publish_every="0"), *events.values())
    assert {*map(int, events)} <= {each.rows for each in seen.published}
    assert seen.published[-1].rows == 408
    assert sum("Passing over bad.csv" in note and "line 102" in note for note in seen.notes) == 1
    assert follow(job(folder, tmp_path / "m")).published[-1].rows == 408


def test_a_file_that_is_written_again_gives_only_its_new_rows(tmp_path, follow, models):
    rows = lines(0, 400).splitlines(keepends=True)
    edited = [*rows[90:150], "u99,i1,1.5,a,1\n", *rows[151:260]]
    texts = [
        (rows[:100], 100),
        (rows[:40], 100),  # cut short
        (rows[:120], 120),  # whole again, and longer
        (rows[90:250], 250),  # a window that has moved on
        (edited, 260),
        (rows[300:330] + edited + rows[330:335], 295),  # new rows at both ends
        (sorted(rows[300:330] + edited + rows[330:335]), 295),
        (lines(1, 50), 345),
    ]
    notes = []
    for age, (text, total) in enumerate(texts):  # Each is met by a follower that has resumed.
        put(tmp_path / "in/0.csv", HEADER + "".join(text), age=20 - age)
        seen = follow(job(tmp_path / "in", tmp_path / "m", model="mf"))
        assert seen.published[-1].rows == total
        notes += seen.notes
    assert sum("has 1 edited rows" in note for note in notes) == 1


def test_files_that_were_long_away_are_not_used_again(tmp_path, follow, models, monkeypatch):
    monkeypatch.setattr(inbox, "_LATELY_GONE", 1)
    folder, usual, inodes = tmp_path / "in", inbox.stamp_of, {f"{n}.csv": n for n in range(4)}
    inodes["4.csv"] = 9

    def stamp_of(path):
        return usual(path)._replace(inode=inodes[path.name])

    for module in (inbox, follower):
        monkeypatch.setattr(module, "stamp_of", stamp_of)
    for n in range(4):
        put(folder / f"{n}.csv", HEADER + lines(n))

    def take_away():
        for n in range(4):
            (folder / f"{n}.csv").unlink()
        put(folder / "4.csv", HEADER + lines(4))

    follow(job(folder, tmp_path / "m", model="mf", publish_every="0s"), take_away)
    facts = snapshots.load(tmp_path / "m/follow", random_state=False)["facts"]
    assert list(json.loads(facts)["files"]) == ["3.csv", "4.csv"]
    for n in range(4):
        inodes[f"{n}.csv"] = 3 - n  # Each gets the inode that another had.
        put(folder / f"{n}.csv", HEADER + lines(n) + lines(9, 1) * (n == 0), age=4)
    assert follow(job(folder, tmp_path / "m", model="mf")).published[-1].rows == 501


def test_a_log_that_grows_and_is_rotated_between_two_looks(tmp_path, follow, models):
    put(log := tmp_path / "in/log.csv", HEADER + lines(0))

    def rotate():
        put(log, lines(1, 7), "a")
        log.rename(tmp_path / "in/older.csv")
        put(log, HEADER + lines(2, 20))

    assert follow(job(tmp_path / "in", tmp_path / "m"), rotate).published[-1].rows == 127


@pytest.mark.parametrize("copy", ["log.csv.1", "archive/log.csv"])  # read last, and read first
def test_a_log_that_is_copied_and_emptied_and_then_compressed(
    tmp_path, follow, models, monkeypatch, copy
):
    monkeypatch.setattr(inbox, "_LATELY_GONE", 1)
    folder = tmp_path / "in"
    put(log := folder / "log.csv", HEADER + lines(0))

    def rotate():
        put(folder / copy, log.read_text() + lines(1, 7))
        put(log, HEADER + lines(2, 20))

    def move_out():
        (folder / copy).rename(tmp_path / "away")
        for seed in (3, 4):
            put(folder / f"{seed}.csv", HEADER + lines(seed, 20))

    def compress():
        (packed := folder / "old.gz").write_bytes(gzip.compress((tmp_path / "away").read_bytes()))
        put(packed, "", "a")

    events = rotate, move_out, lambda: put(log, HEADER + lines(5, 20)), compress
    seen = follow(job(folder, tmp_path / "m", model="mf", publish_every="0s"), *events)
    assert (seen.published[-1].rows, seen.notes[-1]) == (187, "old.gz has no new rows.")


def test_an_export_that_is_kept_sorted_gives_only_its_new_rows(
    tmp_path, follow, models, monkeypatch
):
    def step(self, batch):
        tags = batch["offsets_0"].diff(append=torch.tensor([len(batch["ids_0"])]))
        used.extend(zip(batch["label"].tolist(), tags.tolist(), strict=True))
        return usual(self, batch)

    def export(count):
        rows = (f"u{n * 37 % 101},{'a|b|c'[: 1 + n % 3 * 2]},{n}\n" for n in range(count))
        put(tmp_path / "in/all.csv", "user,tags,y\n" + "".join(sorted(rows)), age=200 - count)

    usual, used = Stream.step, []
    monkeypatch.setattr(Stream, "step", step)
    export(100)
    follow(job(tmp_path / "in", tmp_path / "m"), lambda: export(102), lambda: export(170))
    assert sorted(used) == [(n, 1 + n % 3) for n in range(170)]


def test_a_file_is_used_once_it_can_be_read(tmp_path, follow, models, monkeypatch):
    def guarded(path, *arguments, **options):
        if path.name == "1.csv" and next(denials, None):
            raise PermissionError(errno.EACCES, "Permission denied")
        return usual(path, *arguments, **options)

    for n in range(2):
        put(tmp_path / f"in/{n}.csv", HEADER + lines(n))
    usual, denials = Path.open, iter([True] * 8)
    monkeypatch.setattr(Path, "open", guarded)
    monkeypatch.setattr(inbox, "RETRY", 0)
    run = follow(job(tmp_path / "in", tmp_path / "m", model="mf"))
    assert run.published[-1].rows == 200
    assert sum("until it can be read" in note for note in run.notes) == 1


def test_ids_that_lose_their_zeros_in_a_later_file_are_remarked_on(tmp_path, follow, models):
    notes = []
    for n, form in enumerate(["{:03}", "{:03}", "{}", "{}"]):
        text = "".join(f"{form.format(k % 9)},{k % 2}\n" for k in range(n, 60))
        put(tmp_path / f"in/{n}.csv", "user,y\n" + text)
        notes += follow(job(tmp_path / "in", tmp_path / "m", lists=[], categorical="user")).notes
    [remark] = (note for note in notes if "007 and 7" in note)
    assert remark.startswith('In "user", 2.csv pads')


@pytest.mark.parametrize("more", [{"min_count": 2, "max_rows": 20}, {"label": "price"}])
def test_a_follower_that_goes_on_gets_the_same_bits(tmp_path, follow, models, more):
    for n in range(3):
        put(tmp_path / f"in/{n}.csv", HEADER + lines(n))
    follow(job(tmp_path / "in", tmp_path / "whole", **more))
    whole = models[-1]
    for steps in (2, 4, 9, None):
        follow(job(tmp_path / "in", tmp_path / "m", steps=steps, **more))
    torch.testing.assert_close(models[-1], whole, rtol=0, atol=0)
    with pytest.raises(ArgumentError, match=r"begun with another model\.dim"):
        follow(job(tmp_path / "in", tmp_path / "m", dim=3, **more))


def test_a_file_that_cannot_be_the_first_is_used_later(tmp_path, follow, models):
    put(tmp_path / "in/0.csv", HEADER + "u1,i2,2.5,a,0\n" * 3)
    put(tmp_path / "in/00 readme.txt", "notes,for us\n1,2\n")
    put(tmp_path / "in/1.csv", HEADER + lines(0))
    assert follow(job(tmp_path / "in", tmp_path / "m")).published[-1].rows == 103


def test_a_line_without_an_end_is_waited_for_but_not_lost(tmp_path):
    for age in (inbox.QUIET + 1, inbox.QUIET_IN_A_LINE + 1):
        put(tmp_path / f"{age}.csv", "a,b\n1,2", age=age)
    assert finished(tmp_path) == ["21.0.csv"]


def test_a_slow_clock_does_not_make_a_new_file_look_finished(tmp_path):
    put(tmp_path / "0.csv", "a,b\n1,2\n", age=100 - inbox.LAG)
    assert not finished(tmp_path)


def test_refusals(tmp_path, follow):
    put(tmp_path / "in/0.csv", HEADER + lines(0))
    with pytest.raises(DataError, match='no column "clicked"'):
        follow(job(tmp_path / "in", tmp_path / "m", label="clicked"))
    for given, message in [
        ({"epochs": 2}, "--epochs does not go with --follow"),
        ({"publish_every": "soon"}, "--publish-every must be a time"),
        ({"follow": False, "publish_every": "1s"}, "needs --follow"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            job(tmp_path / "in", tmp_path / "m", **given)
    with pytest.raises(ArgumentError, match="takes one folder"):
        job(tmp_path / "in/0.csv", tmp_path / "m")


@pytest.mark.big
def test_kills_neither_skip_nor_repeat_a_row(tmp_path):
    for n in range(6):
        put(tmp_path / f"in/{n}.csv", HEADER + lines(n, 3000))

    def run(out, rows, ending):
        command = [sys.executable, "-m", "outsize", "train", tmp_path / "in", "--out", out]
        command += ["--label", "y", "--follow", "--json", "--publish-every", "200ms"]
        command += ["--batch-size", "16", "--min-count", "2", "--max-rows", "25"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                done = next(n for line in process.stdout if (n := json.loads(line)["rows"]) >= rows)
                time.sleep(0.15 + rows / 50_000)
            finally:
                process.send_signal(ending)
            return done, process.wait(120)

    for rows in (1000, 5000, 9000):
        assert run(tmp_path / "m", rows, signal.SIGKILL)[0] < 18_000
    for out in ("m", "whole"):
        assert run(tmp_path / out, 18_000, signal.SIGTERM) == (18_000, 143)
    killed, whole = (bundles.load(tmp_path / out).predict(ASKED) for out in ("m", "whole"))
    assert torch.equal(killed["prediction"], whole["prediction"])
