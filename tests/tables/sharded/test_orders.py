"""Orders for any number of workers, written and read in one process."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from outsize.errors import ClusterError
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows
from outsize.tables.sharded import orders

WEIGHT = torch.arange(40.0)[:, None].expand(40, 8).contiguous()


def written(bags, workers, mode="sum"):
    lengths = torch.tensor([len(bag) for bag in bags], dtype=torch.int64)
    ids = torch.tensor([each for bag in bags for each in bag], dtype=torch.int32)
    request = Request(Settings("", mode, padding_idx=3), WEIGHT, ids, lengths.cumsum(0) - lengths)
    with mock.patch.object(orders, "size", return_value=workers):
        [own] = orders.write_orders([request])
    return request, [orders.write_message([(0, 0, order)]) for order in own]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 39), max_size=30), max_size=4),
    st.integers(1, 9),
    st.sampled_from(["sum", "mean"]),
)
def test_the_answers_to_orders_make_up_every_bag(bags, workers, mode):
    request, messages = written(bags, workers, mode)
    answers = []
    for order in orders.read_messages(messages)[0]:
        ids, after = order.ids() * workers + order.worker, order.start + order.size
        sizes = order.message[after:][: order.sums + 1].diff().tolist() if order.sums else 1
        answers += [int(part.sum()) for part in ids.split(sizes) if len(part)]
    bounds = request.memory[request.start + request.count :][: len(bags) + 1].tolist()
    slots = request.row_tensor().tolist()
    for bag, start, stop in zip(bags, bounds, bounds[1:], strict=False):
        kept = [each for each in bag if each != 3]
        assert sum(answers[slot] for slot in slots[start:stop] if slot >= 0) == sum(kept)
        if request.scales is not None and kept:
            assert_close(request.scales[start:stop], torch.full([stop - start], 1 / len(kept)))


@pytest.mark.parametrize(("word", "value"), [(3, -1), (4, 9), (5, 99), (6, 20), (-1, 99)])
def test_a_damaged_message_reaches_no_kernel(word, value):
    _, messages = written([list(range(40))], 2)

    def read():
        orders.check_orders([(Rows(WEIGHT[:20]), orders.read_messages(messages)[0])])

    read()
    messages[1][word] = value
    with pytest.raises(ClusterError, match="a message from worker 1 does not fit"):
        read()
