"""Tables under torch's tracers, hooks, modes and tensor subclasses: right, or a clear error."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from outsize import optim
from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection

IDS, OTHERS = torch.tensor([1, 2, 2, 5]), torch.tensor([0, 8, 3, 3])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda table: make_fx(table)(IDS),
        pytest.param(
            lambda table: torch.jit.trace(table, IDS),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch dropped it"),
        ),
        lambda table: torch.export.export(table, (IDS,)).module(),
    ],
)
def test_a_traced_table_looks_up_new_ids(trace):
    table = Embedding(9, 19)
    assert torch.equal(trace(table)(OTHERS), table.weight[OTHERS])


def test_fake_tensors_give_shapes():
    with FakeTensorMode():
        table = Embedding(9, 19, _weight=torch.empty(9, 19))
        assert table(torch.zeros(2, 3, dtype=torch.int64)).shape == (2, 3, 19)


def test_a_collectives_pending_result_may_be_the_ids():
    table = Embedding(9, 19)
    assert torch.equal(table(AsyncCollectiveTensor(IDS)), table.weight[IDS])


def test_a_freed_weight_is_refused():
    table = Embedding.from_pretrained(torch.ones(9, 19))
    table.weight.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match="no memory of its own"):
        table(IDS)


def test_the_weights_gradient_is_refused_if_the_table_shrank():
    table = EmbeddingBag.from_pretrained(torch.ones(9, 19), mode="sum")
    result = table(IDS[None], None, torch.ones(1, 4, requires_grad=True))
    table.weight.data = torch.ones(2, 19)
    with pytest.raises(ArgumentError, match="changed shape"):
        result.sum().backward()


def test_a_second_derivative_raises_and_is_never_dropped():
    table = Embedding(9, 19)
    [first] = torch.autograd.grad(table(IDS).pow(3).sum(), table.weight, create_graph=True)
    assert_close(first[5], 3 * table.weight[5] ** 2)
    with pytest.raises(UnsupportedError, match="cannot be differentiated again"):
        torch.autograd.grad(first.square().sum() + table(IDS).sum(), table.weight)


def test_a_collection_runs_its_tables_hooks():
    many = EmbeddingBagCollection({"a": (9, 19), "b": (9, 19)})
    many["b"].register_forward_hook(lambda module, inputs, result: -result)
    nn.utils.spectral_norm(many["a"])
    found = many({"a": IDS, "b": IDS})
    found["a"].sum().backward()
    assert many["a"].weight_orig.grad.any()
    assert torch.equal(found["b"], -many["b"].weight[IDS])


def test_a_collections_results_may_go_backward_one_by_one():
    many = EmbeddingBagCollection({"a": (9, 1), "b": (9, 1)})
    for result in many({"a": IDS, "b": IDS}).values():
        result.sum().backward()
    assert [many[name].weight.grad.sum() for name in many] == [4, 4]


def test_a_keyed_table_can_be_saved_in_inference_mode():
    table = Embedding(None, 19)
    table(IDS).sum().backward()
    with torch.inference_mode():
        assert table.state_dict()["keys"].tolist() == [1, 2, 5]
        assert table.weight.grad.detach().sum() == 4 * 19


def test_a_subclass_may_choose_a_keyed_tables_initial_values():
    class Sevens(Embedding):
        def reset_parameters(self):
            nn.init.constant_(self.weight, 7)

    assert Sevens(None, 19)(IDS).unique().tolist() == [7]


def test_a_keyed_weights_data_cannot_be_assigned():
    with pytest.raises(UnsupportedError, match="load_state_dict"):
        Embedding(None, 19).weight.data = Embedding(None, 19).weight.data


def test_a_negative_padding_index_may_be_set_later():
    table = EmbeddingBag(6, 19, mode="sum")
    table.padding_idx = -1
    assert torch.equal(table(torch.tensor([[1, 5]]))[0], table.weight[1])


def test_parameters_may_be_swapped_on_conversion(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    table = Embedding(9, 19).bfloat16()
    table.load_state_dict({"weight": torch.ones(9, 19)})
    assert table(IDS).unique().tolist() == [1]


def test_reloading_only_a_keyed_table_never_hands_a_key_anothers_state():
    table = Embedding(None, 1)
    nn.init.zeros_(table.weight)
    optimizer = optim.Adagrad(table.parameters(), lr=1)

    def step(keys, gradient):
        optimizer.zero_grad()
        table(torch.tensor(keys)).sum().mul(gradient).backward()
        optimizer.step()

    step([7], 3)
    best = {name: value.clone() for name, value in table.state_dict().items()}
    step([8], 1e4)
    table.load_state_dict(best)
    step([7, 9], 4)
    assert_close(table.take(torch.tensor([7, 9])).flatten(), torch.tensor([-1 - 4 / 5, -1]))
