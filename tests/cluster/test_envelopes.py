"""What one end puts into an envelope, the other finds there, wherever it was computed."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize.cluster.envelopes import Envelope, spec

CAPACITY = 1024


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.integers(0, CAPACITY + 9),
    st.lists(st.integers(0, 300), min_size=1, max_size=4),
    st.integers(0, 3),
    st.booleans(),
    st.booleans(),
)
def test_every_tensor_arrives_or_follows_whole(length, sizes, inside, is_shared, borrows):
    envelope = Envelope(torch.zeros(CAPACITY, dtype=torch.uint8), is_shared=is_shared)
    expected = [torch.arange(size) + 1000.0 * number for number, size in enumerate(sizes)]
    sent, inside, header = list(expected), inside % len(sizes), b"h" * length
    if (blank := envelope.last(spec(sent[inside]))) is not None:
        sent[inside] = blank.copy_(sent[inside])
    _, following = envelope.fill(header, sent)

    found = [torch.zeros(size) for size in sizes]
    if borrows and (lent := envelope.lend(spec(found[-1]))) is not None:
        found[-1] = lent
    for target, source in zip(envelope.empty_into(found), following, strict=True):
        target.copy_(source)
    assert all(map(torch.equal, found, expected))
    assert not envelope.holds(length) or envelope.header() == header


def test_a_last_tensor_is_read_where_it_was_computed():
    envelope = Envelope(torch.zeros(CAPACITY, dtype=torch.uint8), is_shared=True)
    blank = envelope.last(kind := spec(torch.zeros(3, 5)))
    assert envelope.fill(b"header", [torch.ones(7), blank])[1] == []
    assert envelope.lend(kind).data_ptr() == blank.data_ptr()
