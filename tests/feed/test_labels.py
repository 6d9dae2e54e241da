import numpy as np
import pyarrow as pa
import pytest

from outsize.errors import DataError
from outsize.feed.labels import LabelCensus, read_labels


def task_of(*blocks, asked=None):
    census = LabelCensus()
    for block in blocks:
        census.add(np.array(block, np.float32))
    return census.task(asked)


@pytest.mark.parametrize(
    "pair", [("0", "1"), ("-1", "+1"), ("FALSE", "true"), ("No", " yes"), (False, True), (0.0, 1.0)]
)
def test_spellings_of_two_classes(pair):
    labels = read_labels("y", pa.array(pair), None)
    assert (labels > 0).tolist() == [False, True]
    assert task_of(labels) == "binary"


def test_the_task_is_told_from_every_row():
    assert task_of([0, 1], [1, 0], [2]) == "regression"
    assert task_of([1], [0]) == "binary"
    assert task_of([-1, 0, 1]) == task_of([1, 2]) == "regression"
    assert task_of([0, 1], asked="regression") == "regression"


def test_labels_that_cannot_be_learnt_are_refused():
    with pytest.raises(DataError, match="every label is 1"):
        task_of([1, 1], [1])
    with pytest.raises(DataError, match="both -1 and 0"):
        task_of([-1, 0, 1], asked="binary")
    with pytest.raises(DataError, match="position 1: 2 is not a class"):
        read_labels("y", pa.array(["1", "2"]), "binary")
    with pytest.raises(DataError, match="position 1: the label is missing"):
        read_labels("y", pa.array(["1", "NA"]), None)


@pytest.mark.parametrize("task", [None, "regression"])
def test_a_word_among_ratings_is_not_a_class(task):
    with pytest.raises(DataError, match='position 1: "N" is not a number'):
        read_labels("y", pa.array(["4", "N", "1"]), task)
    assert read_labels("y", pa.array(["0", "N", "yes"]), task).tolist() == [0, 0, 1]
