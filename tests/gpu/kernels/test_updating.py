import pytest
import torch

# Each rule's numbers, and the number of its states of a row's width.
RULES = {
    "sgd": ((0.1, 0.01, 0, 0, 0, 0), 0),
    "momentum": ((0.1, 0.01, 0, 0.9, 0, 0), 1),
    "nesterov": ((0.1, 0, 0, 0.9, 0.9, 0), 1),
    "adagrad": ((0.1, 0.01, 0, 0, 0, 1e-3), 1),
    "rowwise_adagrad": ((0.1, 0.01, 0, 0, 0, 1e-3), 0),
    "adam": ((0.1, 0.01, 0.02, 0.1, 0.01, 1e-3), 2),
}
PLAIN = (1.0, 0, 0, 0, 0, 0)


@pytest.fixture
def moved(kernels, gpu):
    """Copy the arguments of `host.update` into a step on the GPU."""

    def move(rule, table, gradients, seed, state, *rest):
        gradients = [kernels.Gradient(b.on(gpu), v.to(gpu), factor) for b, v, factor in gradients]
        return kernels.Step(rule, table.to(gpu), gradients, seed, [s.to(gpu) for s in state], *rest)

    return move


def arguments(host, name, width, dtype=torch.float32):
    numbers, states = RULES[name]
    state = [torch.rand(30, width) for _ in range(states)]
    if name == "rowwise_adagrad":
        state = [torch.rand(30)]
    batches = [
        host.ragged([3, 0, 7, 1], 20, mean=True, spare=2),
        host.ragged([2, 5, 0], 20, weighted=True),
        host.Batch(torch.tensor([29, 0, -1] + [7] * 21), length=2),
    ]
    gradients = [(batch, torch.randn(batch.bags, width), 0.5) for batch in batches]
    rule = "momentum" if name == "nesterov" else name
    return rule, torch.randn(30, width).to(dtype), gradients, 11, state, numbers, (5, 2)


def assert_as_on_the_cpu(kernels, host, moved, changes, **tolerances):
    steps = [moved(*change) for change in changes]
    kernels.update(steps)
    for change, step in zip(changes, steps, strict=True):
        before = change[1].clone()
        host.update(*change)
        assert not torch.equal(change[1], before)
        torch.testing.assert_close(step.table.cpu(), change[1], **tolerances)
        torch.testing.assert_close([state.cpu() for state in step.state], change[4])


@pytest.mark.parametrize(
    ("name", "width"), [*((name, 3) for name in RULES), ("rowwise_adagrad", 150), ("adam", 150)]
)
@pytest.mark.first
def test_each_rule_is_the_cpus(kernels, host, moved, name, width):
    assert_as_on_the_cpu(kernels, host, moved, [arguments(host, name, width)])


def test_tables_of_several_kinds_share_one_update(kernels, host, moved):
    changes = [arguments(host, *kind) for kind in [("sgd", 3), ("adam", 3), ("sgd", 1), ("sgd", 3)]]
    assert_as_on_the_cpu(kernels, host, moved, changes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with NumPy.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_has_the_cpus_bits(kernels, host, moved, dtype):
    scales = 2.0 ** torch.arange(-26, 14)[:, None]  # from below float16's subnormals on
    table = (torch.randn(40, 16) * scales).to(dtype)
    values = torch.randn(40, 16) * scales
    table[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    values[1, 0] = 1e6
    change = (
        "sgd",
        table,
        [(host.Batch(torch.arange(40)), values, 1.0)],
        -7,
        [],
        PLAIN,
        (2**35, 3),
    )
    assert_as_on_the_cpu(kernels, host, moved, [change], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("counts", [[32, 32], [31, 1, 33, 64, 2], [5, 1100, 3]])
def test_a_row_is_summed_once_wherever_chunks_cut_it(kernels, host, gpu, counts):
    rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)) * 2
    rows = torch.cat([rows, torch.full((40,), -1)])[torch.randperm(len(rows) + 40)]
    values = torch.randint(-99, 99, (len(rows), 2)).float()  # Any order gives the same sum.
    gradient = kernels.Gradient(host.Batch(rows).on(gpu), values.to(gpu))
    found, sums = kernels.coalesce([gradient], 20, 2, gpu)
    assert found.tolist() == list(range(0, 2 * len(counts), 2))
    assert torch.equal(sums.cpu(), torch.stack([values[rows == row].sum(0) for row in found.cpu()]))


def test_gradients_may_be_strided_or_repeated_and_rows_past_32_bits(kernels, host, gpu):
    wide = torch.randn(3, 9)
    bags = host.Batch(torch.tensor([2**40, 1, 2**32 + 1])).on(gpu)
    views = [wide.to(gpu)[:, 1:5], wide.to(gpu)[:1, :4].expand(3, 4)]
    rows, sums = kernels.coalesce([kernels.Gradient(bags, view) for view in views], 2**41, 4, gpu)
    assert rows.tolist() == [1, 2**32 + 1, 2**40]
    assert torch.equal(sums.cpu(), (wide[:, 1:5] + wide[:1, :4])[[1, 2, 0]])


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="needs a newer torch")
def test_a_gradient_that_is_shared_copy_on_write_is_not_copied(kernels, host, gpu):
    device = gpu if gpu.type == "cuda" else torch.device("cpu")  # The simulator cannot share.
    values = torch.randn(2, 4, device=device)
    twin = torch._lazy_clone(values)
    gradient = kernels.Gradient(host.Batch(torch.tensor([0, 1])).on(device), twin)
    _, sums = kernels.coalesce([gradient], 2, 4, device)
    assert twin.const_data_ptr() == values.const_data_ptr()
    assert torch.equal(sums, values)


@pytest.mark.parametrize("rows", [[], [-1, -2], [6]])
def test_no_row_of_the_table_changes_nothing(kernels, host, gpu, moved, rows):
    gradients = [(host.Batch(torch.tensor(rows, dtype=torch.int64)), torch.ones(len(rows), 3), 1.0)]
    step = moved("sgd", torch.ones(7, 3), gradients, 0, [], PLAIN)
    kernels.update([step._replace(table=step.table[:6])])
    assert (step.table == 1).all()
    found, sums = kernels.coalesce(step.gradients, 6, 3, gpu)
    assert (found.shape, sums.shape) == ((0,), (0, 3))


def test_rows_past_2_to_the_31_elements_are_read_and_written(kernels, host, gpu):
    """Only the pages that are touched take memory on the simulator."""
    table = torch.empty(2**31 // 16 + 2, 16, dtype=torch.bfloat16, device=gpu)
    table[:2], table[-2:] = 0, 3
    bags = host.Batch(torch.tensor([len(table) - 1])).on(gpu)
    ones, pooled = torch.ones(1, 16, device=gpu), table.new_empty(1, 16)
    kernels.update([kernels.Step("sgd", table, [kernels.Gradient(bags, ones)], 0, [], PLAIN)])
    kernels.pool([kernels.Lookup(table, bags, pooled)])
    assert pooled.tolist() == [[2] * 16]
    assert kernels.weight_gradient(table, bags, ones).tolist() == [32]
    assert table[[0, 1, -2, -1], 0].tolist() == [0, 0, 3, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 16, 64, 150])
@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad", "adam"])
def test_a_large_skewed_batch_gives_the_cpus_rows_and_the_same_bits_twice(
    kernels, host, gpu, moved, name, width
):
    limit = 50_000
    batch = host.ragged(torch.randint(0, 40, (10_000,)).tolist(), limit)
    batch = batch._replace(rows=(limit ** torch.rand(len(batch.rows)) ** 2).long() - 1)
    numbers, states = RULES[name]
    state = [torch.rand(limit, width) for _ in range(states)]
    if name == "rowwise_adagrad":
        state = [torch.rand(limit)]
    values = torch.randint(-8, 9, (batch.bags, width)) / 64  # Any order gives the same sum.
    change = (name, torch.randn(limit, width), [(batch, values, 1.0)], 0, state, numbers)
    pooled = torch.empty(batch.bags, width, device=gpu)
    kernels.pool([kernels.Lookup(change[1].to(gpu), batch.on(gpu), pooled)])
    assert torch.equal(pooled.cpu(), host.pool(change[1], batch))
    assert_as_on_the_cpu(kernels, host, moved, [change])

    values.normal_()
    first, second = moved(*change), moved(*change)
    kernels.update([first])
    kernels.update([second])
    assert torch.equal(first.table, second.table)
