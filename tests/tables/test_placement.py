import torch
from hypothesis import given
from hypothesis import strategies as st

from outsize.tables.placement import Placement, deal, owners

KEYS = st.lists(st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1))
IDS = st.lists(st.integers(0, 9) | st.integers(0, 2**40 - 1))


@given(KEYS, IDS, st.integers(1, 300))
def test_each_distinct_id_goes_once_to_its_owner_in_order_of_appearance(keys, ids, workers):
    tables = [(torch.tensor(keys).long(), None), (torch.tensor(ids).long(), 2**40)]
    for (given_ids, length), dealt in zip(tables, deal(tables, workers), strict=True):
        distinct = torch.tensor(list(dict.fromkeys(given_ids.tolist()))).long()
        holders = owners(distinct, workers, keyed=length is None)
        assert torch.equal(dealt.ids, distinct[holders.argsort(stable=True)])
        assert dealt.counts == holders.bincount(minlength=workers).tolist()
        assert torch.equal(dealt.ids[dealt.slots], given_ids)


def test_an_id_out_of_range_spoils_only_its_own_table():
    tables = [(torch.tensor([4, bad]), 5) for bad in (5, -1, 0)]
    assert [dealt is None for dealt in deal(tables, 2)] == [True, True, False]


def test_regular_keys_are_spread_evenly():
    for step in (1, 8, 2**32):
        counts = owners(torch.arange(80_000) * step, 8, keyed=True).bincount()
        assert counts.min() > 9_500


def test_shares_add_up_to_the_table():
    assert [Placement(rank, 4).count(10) for rank in range(4)] == [3, 3, 2, 2]
    assert [Placement(rank, 4).count(1) for rank in range(4)] == [1, 0, 0, 0]
