import re
from pathlib import Path

import pytest

from outsize.errors import ArgumentError
from outsize.train.jobs.job_file import job_from_file

JOB = """\
out = "modèles/my net"
epochs = 2
batch_size = 8
loss = "mse"

[model]
name = "net.py:make"

[data]
source = "images"
path = "~/café"

[optimizer]
name = "sgd"
lr = 0.1
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **flags):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return job_from_file(tmp_path / "job.toml", {f"--{k}": v for k, v in flags.items()})

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_paths_start_at_the_file_however_it_was_saved(read, tmp_path, encoding, ending):
    job = read(JOB.replace("\n", ending), encoding)
    assert (job.out, job.data.path) == (tmp_path / "modèles/my net", (Path.home() / "café",))


def test_a_job_file_in_another_encoding_is_refused_with_its_line(read):
    with pytest.raises(ArgumentError, match="line 2: a job file must be saved as UTF-8"):
        read('epochs = 1\nout = "модели"', "cp1251")


def test_a_flag_wins_and_its_path_starts_at_the_working_folder(read, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    job = read(JOB, steps=7, workers=3, out=Path("m"))
    assert (job.epochs, job.steps, job.workers, job.out) == (None, 7, 3, tmp_path / "here/m")
    with pytest.raises(ArgumentError, match="--workers must be at least 1, not 0"):
        read(JOB, workers=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", 'no key "epoch". Did you mean "epochs"?'),
        ("batch_size", "Batch-Size", 'Did you mean "batch_size"?'),
        ("[data]", "[dat]", 'Did you mean "data"?'),
        ("path =", "pth =", 'no key "pth" in [data]. Did you mean "path"?'),
        ("[data]", "[data]\nseed = 1", '"seed" at the top, before the first [section]'),
        ("epochs", "prefetch", 'Did you mean "prefetch" in [data]?'),
        ("epochs", "base_lr", 'Did you mean "lr" in [optimizer]?'),
        ("lr =", "momentun =", 'no argument "momentun". Did you mean "momentum"?'),
        ("lr =", "learning_rate =", 'Did you mean "lr"?'),
        ("lr = 0.1", 'momentum = "0.9"', 'Write 0.9, not "0.9"'),
        ("lr = 0.1", "lr = nan", "optimizer.lr must be a finite number"),
        ('"sgd"', '"adma"', 'Did you mean "adam"?'),
        ('"mse"', '"crossentropy"', 'Did you mean "cross_entropy"?'),
        ('"images"', '"image"', 'Did you mean "images"?'),
        ('"net.py:make"', '"net.py"', 'Name your own as "file.py:name"'),
        ('"net.py:make"', '"dlrm"', "read record files only"),
        ("= 2", "= true", "epochs must be a number, not true"),
        ("= 2", "= 2.5", "epochs must be a whole number, not 2.5"),
        ("epochs = 2", "", "give epochs, steps, or both"),
        ('loss = "mse"', "", "loss is missing"),
        ('out = "modèles/my net"', "", "out is missing"),
        ('"modèles/my net"', '" "', "out must not be empty"),
        ("[data]", '[data]\nlabel = "y"', 'data.label is for source = "records" only'),
        ("[data]", "[valid]\nevery = 5\n[data]", "[valid] names no samples"),
        ("[data]", '[schedule]\nname = "step"\n[data]', 'needs a value for "every"'),
        ("[data]", '[schedule]\nname = "step"\nevery = 0\n[data]', "every must be at least 1"),
        ("[data]", "[schedule]\ngamma = 0.1\n[data]", 'schedule "fixed": there is no argument'),
        ('"mse"', "mse", 'line 4, column 8), in: loss = mse. Text goes between "quotes"'),
        ('"mse"', "\u201cmse\u201d", "Quotes must be straight"),
        ("loss = ", "loss =\u00a0", "no-break space"),
        ("~/café", r"C:\Users", "Write paths with /"),
        ("~/café", r"data\train", "Write paths with /"),
    ],
)
def test_a_mistake_is_named_with_its_fix(read, old, new, message):
    with pytest.raises(ArgumentError, match=r"job\.toml.*" + re.escape(message)):
        read(JOB.replace(old, new))
