"""Kinds of model that must come back from a bundle answering as they did."""

import collections
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from outsize import bundles
from outsize.errors import ArgumentError, BundleError


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Bags(nn.Module):
    def __init__(self, closed):
        super().__init__()
        self.bag = nn.EmbeddingBag(10, 4, mode="sum", include_last_offset=closed)
        self.top = nn.Linear(7, 1)

    def forward(self, ids, offsets, dense):
        return self.top(torch.cat([self.bag(ids, offsets), dense], 1))


def bags(sizes, closed):
    ends = torch.tensor([0, *sizes]).cumsum(0)
    return (
        torch.randint(10, (sum(sizes),)),
        ends if closed else ends[:-1],
        torch.rand(len(sizes), 3),
    )


def round_trip(model, example, tmp_path, **options):
    bundle = bundles.load(bundles.save(model, example, tmp_path, **options))
    model.eval()
    return bundle


def test_batch_norm_and_dropout_are_saved_in_eval_mode_from_one_row(tmp_path):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model(torch.randn(32, 3))
    bundle = round_trip(model, (torch.randn(1, 3),), tmp_path)
    for rows in (0, 1, 2, 33):
        x = torch.randn(rows, 3)
        assert_close(bundle(x), model(x))
    assert not bundle(x).requires_grad


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("example", [[1], [3], [1, 1], [2, 0]])
def test_ids_and_offsets_have_independent_lengths(tmp_path, example, closed):
    model = Bags(closed)
    bundle = round_trip(model, bags(example, closed), tmp_path)
    for sizes in ([1], [0], [5], [2, 0, 7, 1], [0, 0, 1]):
        batch = bags(sizes, closed)
        assert_close(bundle(*batch), model(*batch))


def test_nested_inputs_and_outputs_keep_their_layout_and_get_names(tmp_path):
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.item = nn.Embedding(5, 2), nn.EmbeddingBag(9, 2)

        def forward(self, features, scale):
            user, item = self.user(features["user"]), self.item(*features["item"])
            return {"score": (user * item).sum(1) * scale, "parts": (user, item)}

    model = Nested()
    example = {"user": torch.tensor([1]), "item": (torch.tensor([4, 5]), torch.tensor([0]))}
    bundle = round_trip(model, (example, 2.0), tmp_path)
    batch = {"item": (torch.tensor([8, 2, 3]), torch.tensor([0, 1])), "user": torch.tensor([4, 0])}
    assert_close(bundle(scale=2.0, features=batch), model(batch, 2.0))
    names = [spec.name for spec in (*bundle.program.inputs, *bundle.program.outputs)]
    assert names == [
        *("features.user", "features.item.0", "features.item.1"),
        *("score", "parts.0", "parts.1"),
    ]
    with pytest.raises(ArgumentError, match=r"scale == 2\.0"):
        bundle(batch, 3.0)


def test_named_tuples_come_back_with_their_fields(tmp_path):
    Result = collections.namedtuple("Result", "total best")
    model, x = Function(lambda x: Result(x.sum(1), x.topk(2))), torch.rand(5, 3)
    bundle = round_trip(model, (x,), tmp_path)
    assert_close(bundle(x).total, model(x).total)
    assert_close(bundle(x).best.indices, model(x).best.indices)
    assert [spec.name for spec in bundle.program.outputs] == [
        "total",
        "best.values",
        "best.indices",
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.export.export(
            model, (torch.rand(2, 3),), dynamic_shapes=({0: Dim.AUTO},)
        ).module(),
    ],
    ids=["compiled", "exported"],
)
def test_a_wrapped_model_keeps_its_argument_names(tmp_path, wrap):
    model, x = nn.Linear(3, 2), torch.rand(5, 3)
    bundles.save(wrap(model), (x[:1],), tmp_path)
    assert_close(bundles.load(tmp_path)(input=x), model(x))


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")


def test_a_registered_dataclass_is_an_input(tmp_path):
    model = Function(lambda pair: pair.left - pair.right)
    with torch.serialization.safe_globals([Pair]):
        bundle = round_trip(model, (Pair(torch.rand(1, 2), torch.rand(1, 2)),), tmp_path)
    pair = Pair(torch.rand(5, 2), torch.rand(5, 2))
    assert_close(bundle(pair), model(pair))


def test_another_dataclass_is_refused_with_the_remedy(tmp_path):
    class Unknown(Pair):
        pass

    with pytest.raises(BundleError, match="register_dataclass"):
        bundles.save(Function(lambda x: Unknown(x, x)), (torch.rand(2, 2),), tmp_path)


def test_one_tensor_given_for_two_arguments_does_not_join_them(tmp_path):
    class Difference(nn.Module):
        def forward(self, *terms):
            return terms[0] - terms[1]

    x = torch.rand(2, 3)
    bundle = round_trip(Difference(), (x, x), tmp_path)
    assert_close(bundle(torch.ones(4, 3), torch.zeros(4, 3)), torch.ones(4, 3))


def test_an_input_without_a_batch_keeps_its_size(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x, scale, shift):
            return x * scale + shift

    model = Scaled()
    bundle = round_trip(model, (torch.rand(1, 3), torch.rand(3), torch.tensor(1.0)), tmp_path)
    batch = torch.rand(6, 3), torch.rand(3), torch.tensor(5.0)
    assert_close(bundle(*batch), model(*batch))


def test_tied_weights_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 4000, bias=False))
    model[1].weight = model[0].weight
    bundle = round_trip(model, (torch.tensor([1, 2]),), tmp_path)
    ids = torch.tensor([3999, 0, 7])
    assert_close(bundle(ids), model(ids))
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*.*"))
    assert stored < 1.1 * model[0].weight.nbytes


@pytest.mark.filterwarnings("ignore:No complete tensor")  # Torch's, about the transposed one.
def test_constants_and_unusual_tensors_survive(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.constant = torch.rand(3)
            self.transposed = nn.Parameter(torch.rand(3, 3).t())
            self.register_buffer("hidden", torch.rand(3).half(), persistent=False)
            self.register_buffer("turn", torch.tensor(1j))
            self.register_buffer("nothing", torch.zeros(0))

        def forward(self, x):
            x = (x * self.constant + self.hidden + torch.tensor([1, 2, 3])) @ self.transposed
            return (x * self.turn).imag + self.nothing.sum()

    model, x = Odd(), torch.rand(3, 5).t()
    assert_close(round_trip(model, (torch.rand(2, 3),), tmp_path)(x), model(x))


@pytest.mark.filterwarnings("ignore:The tensor attributes self._flat_weights")
@pytest.mark.parametrize(
    ("build", "row"),
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.GroupNorm(1, 3), nn.Flatten()), (2, 6, 6)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
        (lambda: nn.GRU(3, 4, batch_first=True), (2, 3)),
        (lambda: Function(lambda x: x.squeeze()), (1,)),
    ],
    ids=["convolution", "attention", "recurrence", "squeeze"],
)
def test_stock_layers_take_any_batch(tmp_path, build, row):
    model = build()
    bundle = round_trip(model, (torch.rand(1, *row),), tmp_path)
    for rows in (1, 40):
        x = torch.rand(rows, *row)
        assert_close(bundle(x), model(x))


def test_a_model_that_samples_in_eval_mode_still_samples(tmp_path):
    bundle = round_trip(Function(lambda x: x + torch.randn_like(x)), (torch.rand(2, 3),), tmp_path)
    assert not torch.equal(bundle(torch.zeros(2, 3)), bundle(torch.zeros(2, 3)))


def test_declared_sizes_are_free_within_their_bounds(tmp_path):
    model = nn.Conv1d(2, 2, 1)
    shapes = {"input": {0: Dim("batch", max=4), 2: Dim("length")}}
    bundle = round_trip(model, (torch.rand(1, 2, 1),), tmp_path, dynamic_shapes=shapes)
    x = torch.rand(4, 2, 19)
    assert_close(bundle(x), model(x))
    with pytest.raises(ArgumentError, match=r"not exported for input \[5, 2, 3\].*<= 4"):
        bundle(torch.rand(5, 2, 3))


def test_the_batch_may_be_declared_on_another_axis(tmp_path):
    model = Function(lambda x: x.sum(0))
    shapes = ((None, Dim.DYNAMIC),)
    bundle = round_trip(model, (torch.rand(3, 1),), tmp_path, dynamic_shapes=shapes)
    assert_close(bundle(torch.ones(3, 7)), torch.full((7,), 3.0))


def test_a_loop_over_the_batch_is_refused_unless_sizes_are_declared_fixed(tmp_path):
    model = Function(lambda x: torch.stack([x[row] * row for row in range(len(x))]))
    x = torch.rand(2, 3)
    with pytest.raises(BundleError, match="tied to the example's batch size"):
        bundles.save(model, (x,), tmp_path)
    assert list(tmp_path.iterdir()) == []
    bundle = round_trip(model, (x,), tmp_path, dynamic_shapes={})
    assert_close(bundle(x), model(x))
    with pytest.raises(ArgumentError, match=r"is float32 \[3, 3\], but the model takes .*\[2, 3\]"):
        bundle(torch.rand(3, 3))


def test_a_branch_on_a_single_row_is_caught(tmp_path):
    model = Function(lambda x: x if x.shape[0] == 1 else x - x.mean(0))
    with pytest.raises(BundleError, match=r"\[1, 3\]"):
        bundles.save(model, (torch.rand(4, 3),), tmp_path)


def test_a_graph_that_answers_otherwise_is_not_committed(tmp_path):
    calls = iter(range(100))
    with pytest.raises(BundleError, match="the saved graph and the model disagree"):
        bundles.save(Function(lambda x: x + next(calls)), (torch.rand(2),), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_branch_on_values_is_refused_with_torchs_reason(tmp_path):
    with pytest.raises(BundleError, match=r"(?s)torch\.export cannot capture.*data-dependent"):
        bundles.save(Function(lambda x: x if x.sum() > 0 else -x), (torch.rand(2),), tmp_path)


def test_parts_may_be_named_after_python_keywords(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"class": nn.Linear(3, 3), "class_": nn.BatchNorm1d(3)})
            self.register_buffer("lambda", torch.rand(3))
            self.register_buffer("from", torch.rand(3), persistent=False)

        def forward(self, x):
            x = self.parts["class_"](self.parts["class"](x))
            return x * getattr(self, "lambda") + getattr(self, "from")

    model, batch = Model().eval(), torch.rand(5, 3)
    assert_close(bundles.load(bundles.save(model, (batch[:1],), tmp_path))(batch), model(batch))


def test_a_model_of_very_many_tensors_answers_alike(tmp_path, monkeypatch):
    monkeypatch.setattr("outsize.bundles.program._MANY_TENSORS", 0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    model(ids := torch.arange(5))
    assert_close(round_trip(model, (ids,), tmp_path)(ids), model.eval()(ids))


def test_keywords_are_saved_in_the_order_of_forward_which_is_left_as_it_was(tmp_path):
    class Keywords(nn.Module):
        def forward(self, x, skipped=None, shift=0, **more):
            return x * more["gain"] + shift

    model, example = Keywords(), {"gain": torch.ones(1), "shift": 1, "x": torch.ones(1)}
    bundle = round_trip(model, example, tmp_path)
    assert bundle(torch.ones(3), gain=torch.arange(3.0), shift=1).tolist() == [1, 2, 3]
    assert "forward" not in vars(model)
    with pytest.raises(ArgumentError, match=r"missing a required argument: 'x'.*\(example,\)"):
        bundles.save(model, {"item": torch.ones(1)}, tmp_path)
