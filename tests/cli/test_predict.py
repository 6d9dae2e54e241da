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
    assert "passed over 1 blank" in result.stderr
    assert "columns are taken to be user, item, time." in result.stderr

    scores = np.array([score for _, score in rows], np.float32)
    direct = bundles.load(model).predict({"user": [6, "0", "other"], "item": [4, 0, "4"]})
    assert np.array_equal(scores, direct["prediction"])
    assert scores[0] > scores[2] > scores[1]
