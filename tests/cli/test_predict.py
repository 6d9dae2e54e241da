import gzip

import numpy as np
from typer.testing import CliRunner

from outsize import bundles
from outsize.cli.main import build_app


def outsize(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_predict_reads_files_like_the_training_file_and_agrees_with_raw_values(tmp_path):
    train, test, model = tmp_path / "train.dat", tmp_path / "test.dat", tmp_path / "model"
    train.write_text("".join(f"{n % 7}::{n % 5:07}::{n % 7 + n % 5}::{n}\n" for n in range(300)))
    outsize(
        *("train", train, "--columns", "user,item,rating,time", "--label", "rating"),
        *("--categorical", "user,item", "--model", "dlrm", "--epochs", 2, "--out", model),
    )

    test.write_text("6::0000004::1\n\n0::0000000::2\nnew::0000004::3\n")
    result = outsize("predict", model, test, "--keep", "item")
    header, *rows = (line.split(",") for line in result.stdout.splitlines())
    assert header == ["item", "prediction"]
    assert [item for item, _ in rows] == ["0000004", "0000000", "0000004"]
    assert "passed over line 2, which is blank" in result.stderr
    assert "columns are taken to be user, item, time." in result.stderr

    scores = np.array([score for _, score in rows], np.float32)
    direct = bundles.load(model).predict({"user": [6, "0", "other"], "item": [4, 0, "4"]})
    assert np.array_equal(scores, direct["prediction"])
    assert scores[0] > scores[2] > scores[1]


def test_a_spreadsheets_file_and_a_job_give_the_predictions_of_a_clean_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = [(2**63 - 1 - n % 7, ["café", "a;b"][n % 2], n / 4, n % 3 // 2) for n in range(60)]
    clean = "".join(",".join(map(str, row)) + "\n" for row in rows)
    (tmp_path / "clean.csv").write_text("user,item,price,y\n" + clean, "utf-8")
    outsize("train", "clean.csv", "--label=y", "--numeric=price", "--epochs=2", "--out=clean")
    expected = outsize("predict", "clean", "clean.csv", "--keep=user,item").stdout
    assert len({line.rpartition(",")[2] for line in expected.splitlines()}) > 50

    lines = ["Ventes d'été;;;", "", " Y ;USER;Item;Price", ";;;"]
    lines += [f'{2 * y - 1};{u};"{i}";{p}'.replace(".", ",") for u, i, p, y in rows]
    (folder := tmp_path / "mes données").mkdir()
    (folder / "été 1.csv").write_bytes(gzip.compress("\r\n".join(lines).encode("cp1252")))
    job = 'out = "~/odd"\nepochs = 2\n[data]\npath = "été 1.csv"\nlabel = "y"\nnumeric = "price"'
    job += '\nencoding = "cp1252"'
    (folder / "job.toml").write_text(job, "utf-8-sig", newline="\r\n")
    outsize("train", "mes données/job.toml")
    for file in (["clean.csv"], ["~/mes données/été 1.csv", "--encoding=cp1252"]):
        assert outsize("predict", "~/odd", *file, "--keep=user,item").stdout == expected
