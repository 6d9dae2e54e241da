"""Finding the rows of a file that an earlier form of it had."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import StorageError
from outsize.feed.records.ledger import Ledger, repeated_span

SIZES = st.integers(0, 60)


def prints(seed, count, distinct=2**32):
    return np.random.default_rng(seed).integers(distinct, size=count, dtype=np.uint32)


@given(SIZES, st.integers(16, 60), SIZES, SIZES, SIZES)
def test_a_kept_run_is_found_whatever_is_around_it(lost, kept, cut, before, after):
    old = prints(0, lost + kept + cut)
    new = np.concatenate([prints(1, before), old[lost : lost + kept], prints(2, after)])
    assert repeated_span(old, new) == (before, before + kept, 0)


@pytest.mark.parametrize("distinct", [1, 4, 50])
@pytest.mark.parametrize("order", [np.array, np.sort])
def test_other_rows_of_few_kinds_are_new(distinct, order):
    old, new = (order(prints(seed, 5000 + seed, distinct)) for seed in (0, 1))
    assert repeated_span(old, new) == (0, 0, 0)


def test_a_damaged_ledger_is_named(tmp_path):
    (path := tmp_path / "ledger").write_text("not a database" * 20)
    with pytest.raises(StorageError, match="ledger cannot be used"):
        Ledger(path)
