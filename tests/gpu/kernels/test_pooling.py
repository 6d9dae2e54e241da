import pytest
import torch

KINDS = [(torch.float32, 1), (torch.float32, 150), (torch.bfloat16, 16), (torch.float16, 16)]
LENGTHS = [0, 1, 9, 0, 4, 2, 1, 1, 3, 0]


def lookup_for(kernels, gpu, table, batch, winners=None):
    pooled = table.new_full((batch.bags + 1, table.shape[1]), 7).to(gpu)
    return kernels.Lookup(table.to(gpu), batch.on(gpu), pooled, winners is not None, winners)


@pytest.mark.parametrize(("dtype", "width"), KINDS)
@pytest.mark.first
def test_sums_and_means_of_many_tables_are_the_cpus(kernels, host, gpu, dtype, width):
    batches = [
        host.ragged(LENGTHS, 5, spare=3),
        host.ragged([], 5),
        host.ragged(LENGTHS, 5, mean=True),
        host.Batch(torch.randint(-1, 5, (12,)), length=3, mean=True),
        host.ragged(LENGTHS, 5, weighted=True),
    ]
    tables = [torch.randn(5, width).to(dtype) for _ in batches]
    lookups = [lookup_for(kernels, gpu, *pair) for pair in zip(tables, batches, strict=True)]
    kernels.pool(lookups)
    for table, batch, lookup in zip(tables, batches, lookups, strict=True):
        exact = {"rtol": 0, "atol": 0} if batch.weights is None else {}  # Products may be fused.
        torch.testing.assert_close(lookup.pooled[:-1].cpu(), host.pool(table, batch), **exact)
        assert (lookup.pooled[-1] == 7).all()


def test_single_rows_of_tables_of_several_kinds_keep_their_bits(kernels, host, gpu):
    rows = torch.randint(0, 6, (70,))
    tables = [torch.randn(6, width).to(dtype) for dtype, width in KINDS]
    for table in tables:
        table[:4, 0] = torch.tensor([-0.0, torch.inf, -torch.inf, 1e-7])
    lookups = [lookup_for(kernels, gpu, table, host.Batch(rows)) for table in tables]
    kernels.pool(lookups)
    for table, lookup in zip(tables, lookups, strict=True):
        found = lookup.pooled[:-1].cpu()
        assert torch.equal(found.view(torch.uint8), table[rows].view(torch.uint8))


@pytest.mark.parametrize(("dtype", "width"), KINDS[1:3])
@pytest.mark.first
def test_maxima_and_their_places_are_the_cpus(kernels, host, gpu, dtype, width):
    table = torch.randint(-3, 2, (5, width)).to(dtype)  # with ties
    table[2, 0] = torch.nan
    batch = host.ragged(LENGTHS, 5)
    winners = torch.zeros(batch.bags, width, dtype=torch.int32)
    lookup = lookup_for(kernels, gpu, table, batch, winners.to(gpu))
    unrecorded = lookup_for(kernels, gpu, table, batch)._replace(is_max=True)
    kernels.pool([lookup, unrecorded])
    expected = host.pool(table, batch, winners)
    for pooled in (lookup.pooled, unrecorded.pooled):
        torch.testing.assert_close(pooled[:-1].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(lookup.winners.cpu(), winners)


@pytest.mark.parametrize(("dtype", "width"), KINDS[:3])
def test_weight_gradients_are_dot_products(kernels, host, gpu, dtype, width):
    table = torch.randn(5, width).to(dtype)
    ragged = host.ragged(LENGTHS, 5, spare=2)
    for batch, lengths in [(ragged, LENGTHS), (host.Batch(ragged.rows[:21], length=3), [3] * 7)]:
        gradient = torch.randn(batch.bags, width)
        found = kernels.weight_gradient(table.to(gpu), batch.on(gpu), gradient.to(gpu))
        rows = batch.rows[: sum(lengths)]
        products = gradient.repeat_interleave(torch.tensor(lengths), 0).double() * table[rows]
        expected = torch.zeros(len(batch.rows))
        expected[: len(rows)] = products.sum(1) * (rows >= 0)
        torch.testing.assert_close(found.cpu(), expected)
