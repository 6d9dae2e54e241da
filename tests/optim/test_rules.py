"""Each optimizer against torch's, or against its formula in float64 where torch has none."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from outsize import optim
from outsize.tables import Embedding, EmbeddingBag

WIDTHS = st.sampled_from([1, 19, 150])
SEEDS = st.integers(0, 2**32)
DECAYS = st.sampled_from([0, 0.1])
SGD_OPTIONS = st.sampled_from([{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}])
ADAGRAD_OPTIONS = st.fixed_dictionaries(
    {"lr_decay": DECAYS, "initial_accumulator_value": DECAYS, "eps": st.just(1e-3)}
)
ADAM_OPTIONS = st.sampled_from([{"eps": 1e-3}, {"eps": 1e-2, "betas": (0.5, 0.8)}])


def train(table, optimizer, seed, width):
    random = torch.Generator().manual_seed(seed)
    for _ in range(4):
        optimizer.zero_grad()
        result = table(torch.randint(25, (6, 3), generator=random))
        result.backward(torch.randn(6, width, generator=random).to(result.dtype))
        optimizer.step()
    return table.weight.detach().float()


def check(width, seed, make_ours, make_theirs, sparse):
    weight = torch.randn(30, width, generator=torch.Generator().manual_seed(seed))
    ours = EmbeddingBag.from_pretrained(weight.clone(), False)
    theirs = nn.EmbeddingBag.from_pretrained(weight.double(), False, sparse=sparse)
    found = train(ours, make_ours(ours.parameters()), seed, width)
    assert_close(found, train(theirs, make_theirs(theirs.parameters()), seed, width))
    assert torch.equal(found[25:], weight[25:])


class RowByRow:
    """torch's dense optimizer on each row alone, which steps only if the row was looked up."""

    def __init__(self, parameters, kind, **options):
        [self.weight] = parameters
        self.rows = list(self.weight.detach())
        self.optimizer = kind(self.rows, **options)

    def zero_grad(self):
        self.weight.grad = None

    def step(self):
        for row, gradient in zip(self.rows, self.weight.grad, strict=True):
            row.grad = gradient if gradient.any() else None
        self.optimizer.step()


class Formula(torch.optim.Optimizer):
    def __init__(self, parameters, rule):
        super().__init__(parameters, {})
        self.rule, self.steps = rule, 0

    @torch.no_grad()
    def step(self):
        [weight] = self.param_groups[0]["params"]
        self.steps += 1
        rows = weight.grad.any(1)
        weight[rows] = self.rule(weight[rows], weight.grad[rows], rows, self.steps)


@settings(max_examples=60)
@given(WIDTHS, SEEDS, SGD_OPTIONS, DECAYS, st.booleans())
def test_sgd_is_torchs_on_the_rows_looked_up(width, seed, options, decay, maximize):
    options = {"lr": 0.1, "weight_decay": decay, "maximize": maximize, **options}
    check(
        width,
        seed,
        lambda p: optim.SGD(p, **options),
        lambda p: RowByRow(p, torch.optim.SGD, **options),
        False,
    )


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@settings(max_examples=40)
@given(WIDTHS, SEEDS, ADAGRAD_OPTIONS)
def test_adagrad_is_torchs(width, seed, options):
    check(
        width,
        seed,
        lambda p: optim.Adagrad(p, 0.1, **options),
        lambda p: torch.optim.Adagrad(p, 0.1, **options),
        True,
    )


@given(WIDTHS, SEEDS)
@settings(max_examples=10)
def test_adagrads_decay_is_torchs_on_the_rows_looked_up(width, seed):
    options = {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3}
    check(
        width,
        seed,
        lambda p: optim.Adagrad(p, **options),
        lambda p: RowByRow(p, torch.optim.Adagrad, **options),
        False,
    )


@settings(max_examples=40)
@given(WIDTHS, SEEDS, ADAM_OPTIONS)
def test_adam_is_sparse_adam(width, seed, options):
    check(
        width,
        seed,
        lambda p: optim.Adam(p, 0.1, **options),
        lambda p: torch.optim.SparseAdam(p, 0.1, **options),
        True,
    )


@settings(max_examples=20)
@given(WIDTHS, SEEDS, st.booleans())
def test_adams_decay_follows_its_formula(width, seed, decoupled):
    mean, square = torch.zeros(2, 30, width, dtype=torch.float64)

    def rule(w, g, rows, step):
        w, g = (w * (1 - 0.1 * 0.3), g) if decoupled else (w, g + 0.3 * w)
        mean[rows] = 0.9 * mean[rows] + 0.1 * g
        square[rows] = 0.999 * square[rows] + 0.001 * g * g
        rate = 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        return w - rate * mean[rows] / (square[rows].sqrt() + 1e-3)

    options = {"eps": 1e-3, "weight_decay": 0.3, "decoupled_weight_decay": decoupled}
    check(width, seed, lambda p: optim.Adam(p, 0.1, **options), lambda p: Formula(p, rule), False)


@settings(max_examples=40)
@given(WIDTHS, SEEDS, ADAGRAD_OPTIONS, DECAYS)
def test_rowwise_adagrad_follows_its_formula(width, seed, options, decay):
    total = torch.full((30, 1), options["initial_accumulator_value"], dtype=torch.float64)

    def rule(w, g, rows, step):
        g = g + decay * w
        total[rows] += g.square().mean(1, keepdim=True)
        rate = 0.1 / (1 + (step - 1) * options["lr_decay"])
        return w - rate * g / (total[rows].sqrt() + options["eps"])

    check(
        width,
        seed,
        lambda p: optim.RowwiseAdagrad(p, 0.1, weight_decay=decay, **options),
        lambda p: Formula(p, rule),
        False,
    )


def test_duplicates_are_summed_before_the_update():
    table = Embedding.from_pretrained(torch.zeros(2, 1), False)
    optimizer = optim.Adagrad(table.parameters(), lr=1)
    table(torch.tensor([0, 0, 1, 1])).backward(torch.tensor([[3.0], [4.0], [2.0], [-2.0]]))
    optimizer.step()
    assert table.weight.flatten().tolist() == [-1, 0]
    assert optimizer.state[table.weight]["sum"].flatten().tolist() == [49, 0]


@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [
        (torch.bfloat16, 1.0, 2**-12),
        (torch.bfloat16, -1.0, 2**-12),
        (torch.float16, 1.0, -(2**-15)),
        (torch.float16, 0.0, -(2**-28)),  # below the smallest subnormal
    ],
)
def test_updates_too_small_for_16_bits_are_kept_on_average(dtype, start, change):
    table = Embedding.from_pretrained(torch.full((500, 19), start, dtype=dtype), False)
    optimizer = optim.SGD(table.parameters(), lr=abs(change))
    table(torch.arange(500)).backward(torch.full((500, 19), -change / abs(change), dtype=dtype))
    for _ in range(200):
        optimizer.step()
    moved = table.weight.double() - start
    assert moved.mean().item() == pytest.approx(200 * change, rel=0.02)
    assert len(moved.unique(dim=0)) == 500  # Each row and column has noise of its own.
    assert moved.unique(dim=1).shape[1] == 19


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_leaves_exact_values_alone(dtype):
    weight = (torch.arange(3450 * 19) - 2**15).short().view(dtype).view(-1, 19)
    table = Embedding.from_pretrained(weight.clone())
    table.add(torch.arange(3450), torch.zeros(3450, 19))
    assert_close(table.weight, weight, rtol=0, atol=0, equal_nan=True)
