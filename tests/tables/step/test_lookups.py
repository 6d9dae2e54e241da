"""Lookups and their gradients, against torch's modules."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from outsize import optim
from outsize.tables import Embedding, EmbeddingBag

# Below one vector, a few with a tail, and more than one block.
WIDTHS = st.sampled_from([1, 19, 150])
SEEDS = st.integers(0, 2**32)
ID_DTYPES = st.sampled_from([torch.int32, torch.int64])


@st.composite
def options(draw):
    rows = draw(st.integers(1, 40))
    return rows, {
        "padding_idx": draw(st.none() | st.integers(-rows, rows - 1)),
        "max_norm": draw(st.sampled_from([None, None, 0.5, 4.0])),
        "norm_type": draw(st.sampled_from([1.0, 2.0, float("inf")])),
        "sparse": draw(st.booleans()),
    }


def twins(ours, theirs, weight, **arguments):
    return [kind.from_pretrained(weight.clone(), False, **arguments) for kind in (ours, theirs)]


def compare(ours, theirs, inputs, their_inputs=None):
    found, expected = ours(*inputs), theirs(*(their_inputs or inputs))
    assert_close(found, expected)
    assert_close(ours.weight, theirs.weight)
    gradient = torch.randn_like(expected)
    found.backward(gradient)
    expected.backward(gradient)
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


@settings(max_examples=150)
@given(options(), WIDTHS, st.lists(st.integers(0, 5), max_size=3), ID_DTYPES, st.booleans(), SEEDS)
def test_embedding_is_torchs(options, width, shape, id_dtype, owned, seed):
    torch.manual_seed(seed)
    rows, arguments = options
    arguments["sparse"] &= bool(shape)  # torch's own sparse gradient fails on a scalar id.
    ours, theirs = twins(Embedding, nn.Embedding, torch.randn(rows, width), **arguments)
    optimizer = optim.SGD(ours.parameters()) if owned else None
    compare(ours, theirs, [torch.randint(rows, shape, dtype=id_dtype)])
    if optimizer is None:
        assert type(ours.weight.grad) is torch.Tensor
        assert ours.weight.grad.layout == theirs.weight.grad.layout


@settings(max_examples=500)
@given(
    options(),
    WIDTHS,
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.sampled_from(["offsets", "last offset", "matrix"]),
    st.lists(st.integers(0, 6), min_size=1, max_size=8),
    ID_DTYPES,
    st.booleans(),
    SEEDS,
)
def test_embedding_bag_is_torchs(options, width, mode, form, lengths, id_dtype, owned, seed):
    torch.manual_seed(seed)
    rows, arguments = options
    arguments |= {
        "mode": "sum" if mode == "weighted" else mode,
        "include_last_offset": form == "last offset",
        "sparse": arguments["sparse"] and mode != "max",
    }
    ours, theirs = twins(EmbeddingBag, nn.EmbeddingBag, torch.randn(rows, width), **arguments)
    _optimizer = optim.SGD(ours.parameters()) if owned else None
    if form == "matrix":
        ids, offsets = torch.randint(rows, (len(lengths), lengths[0] + 1), dtype=id_dtype), None
    else:
        ids = torch.randint(rows, (sum(lengths),), dtype=id_dtype)
        offsets = torch.tensor([0, *lengths]).cumsum(0).to(id_dtype)
        offsets = offsets if form == "last offset" else offsets[:-1]
    if mode != "weighted":
        compare(ours, theirs, [ids, offsets])
        return
    scales = torch.randn(ids.shape, requires_grad=True)
    their_scales = scales.detach().clone().requires_grad_()
    compare(ours, theirs, [ids, offsets, scales], [ids, offsets, their_scales])
    assert_close(scales.grad, their_scales.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_batch_that_is_cut_into_many_parts_is_torchs(mode):
    weight = torch.randint(-8, 9, (30_000, 150)).float()  # Ties test which maximum wins.
    ours, theirs = twins(EmbeddingBag, nn.EmbeddingBag, weight, mode=mode, padding_idx=0)
    lengths = torch.randint(12, (6000,))
    compare(
        ours, theirs, [torch.randint(30_000, (int(lengths.sum()),)), lengths.cumsum(0) - lengths]
    )


def test_a_very_wide_table_is_torchs():
    ours, theirs = twins(EmbeddingBag, nn.EmbeddingBag, torch.randn(5, 100_003), mode="sum")
    compare(ours, theirs, [torch.tensor([[0, 4], [4, 2]])])


def test_strided_inputs_are_read_as_they_are():
    ours, theirs = twins(EmbeddingBag, nn.EmbeddingBag, torch.randn(19, 50).T, mode="sum")
    ids, scales = torch.randint(50, (6, 4)), torch.randn(4, 6)
    compare(ours, theirs, [ids.T, None, scales])
    compare(ours, theirs, [ids, None, scales.T])
    compare(ours, theirs, [ids[:, 1], torch.tensor([0, 9, 2, 9])[::2]])
    compare(ours, theirs, [ids[0, :1].expand(3, 5)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_rows_are_summed_in_float32_and_rounded_once(dtype):
    weight = (torch.randint(-100, 100, (50, 19)) / 16).to(dtype)  # Their float32 sums are exact.
    ids = torch.randint(50, (8, 3000))
    for mode in ("sum", "mean", "max"):
        expected = nn.functional.embedding_bag(ids, weight.float(), mode=mode).to(dtype)
        assert torch.equal(EmbeddingBag.from_pretrained(weight, mode=mode)(ids), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_survives_a_lookup(dtype):
    weight = (torch.arange(3450 * 19) - 2**15).short().view(dtype).view(-1, 19)
    found = Embedding.from_pretrained(weight)(torch.arange(3450))
    assert torch.equal(found.isnan(), weight.isnan())
    assert torch.equal(
        found[~found.isnan()].view(torch.int16), weight[~weight.isnan()].view(torch.int16)
    )


def test_weights_get_a_gradient_from_a_frozen_table():
    weight, ids = torch.randn(9, 19), torch.tensor([[1, 2], [3, 3]])
    scales = torch.ones(2, 2, requires_grad=True)
    table = EmbeddingBag.from_pretrained(weight, mode="sum")
    assert not table(ids).requires_grad
    table(ids, None, scales).sum().backward()
    assert_close(scales.grad, weight[ids].sum(2))
    assert table.weight.grad is None


def test_a_step_between_forward_and_backward_is_noticed():
    table = EmbeddingBag(9, 19, mode="sum")
    optimizer, ids = optim.SGD(table.parameters()), torch.tensor([[1, 2]])
    late = table(ids, None, torch.ones(1, 2, requires_grad=True))
    table(ids).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.sum().backward()


def test_results_may_be_modified_in_place():
    table = Embedding(9, 19)
    table(torch.tensor([[1, 2]])).mul_(3).sum().backward()
    assert table.weight.grad[1:3].unique().tolist() == [3]
