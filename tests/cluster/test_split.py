import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from outsize import cluster, optim, train, volumes
from outsize.errors import ArgumentError, ClusterError, UnsupportedError
from outsize.tables import EmbeddingBag


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv3d(1, 1, 5, padding=2, bias=False) for _ in range(2))
        self.conv2.weight = self.conv1.weight

    def forward(self, x):
        a = self.conv1(x)
        return a + self.conv2(a)


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self.twice, self.unplaced, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.relu, self.shift = nn.ReLU(inplace=True), nn.Parameter(torch.randn(4))
        self.unplaced.weight = self.twice.weight

    def forward(self, x, *, scale):
        a = self.body(nn.functional.dropout(x) + self.shift)
        b = self.twice(self.twice(a) * scale) + torch.ones(4, device=a.device)
        self.relu(b)
        total = torch.zeros(len(x), 4)
        total[:, :2] += b[:, 2:]
        if (b > 0).sum() > 1:
            total = total + self.unplaced(a) @ self.body[0].weight
        return {"sum": total, "pair": (b[b > 0], a.max(1).indices), "rows": a.shape[0]}


@pytest.mark.parametrize("order", [2, torch.inf])
def test_clipping_takes_the_norm_over_all_workers_and_a_tied_weight_once(order):
    def work():
        torch.manual_seed(0)
        whole, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.randn(5, 3)
        whole[2].weight = whole[0].weight
        with pytest.raises(ArgumentError, match="the model that split returned"):
            cluster.clip_grad_norm_(whole, 1)
        part = cluster.split(copy.deepcopy(whole), {"0": 0, "1": 1, "2": 1})
        for model in (whole, part):
            model(x).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1, order)
        if cluster.rank() < 2:  # The third has no share.
            with pytest.raises(UnsupportedError, match=r"Call cluster\.clip_grad_norm_"):
                clip_grad_norm_(part.parameters(), 0.1, order)
        assert_close(cluster.clip_grad_norm_(part, 0.1, order), norm)
        for name, parameter in part.named_parameters():
            assert_close(parameter.grad, whole.get_parameter(name).grad)
        with pytest.raises(UnsupportedError, match="a split model"):
            train.parallel(part)

    cluster.run(work, workers=3)


def test_an_overflow_on_one_worker_makes_every_scaler_skip_the_step():
    def train(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2, 3)).square().mean()).backward()
            if step == 0 and isinstance(model[0].weight, nn.Parameter):
                model[0].weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    def work():
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        part = cluster.split(copy.deepcopy(whole), {"0": 0, "1": 1})
        assert train(part) == train(whole) == 2**15
        for name, parameter in part.named_parameters():
            assert_close(parameter, whole.get_parameter(name))

    cluster.run(work)


def test_training_a_tangled_model_equals_one_process():
    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
        for step in range(3):
            torch.manual_seed(step)
            x = torch.randn(6, 4, requires_grad=True)
            out = model(x, scale=2)
            optimizer.zero_grad()
            (out["sum"].square().mean() + out["pair"][0].sum()).backward()
            optimizer.step()
            seen.append((out, x.grad))
        with torch.inference_mode():
            return seen, model.eval()(torch.ones(2, 4), scale=1)

    def work(model):
        model = cluster.split(model, {"body": 1, "body.3": 2, "twice": 2, "relu": 0})
        assert_close(train(model), expected)
        return set(dict(model.named_parameters())), cluster.gather_state(model)

    model = Tangle()
    expected = train(whole := copy.deepcopy(model))
    (_, state), (second, _), (third, _) = cluster.run(work, model, workers=3)
    assert second == {f"body.{i}.{kind}" for i in (0, 1) for kind in ("weight", "bias")}
    assert third == {"body.3.weight", "body.3.bias", "twice.weight", "twice.bias"}
    assert_close(state, dict(whole.state_dict()))


def test_a_meta_input_and_an_output_on_one_worker():
    def work(model, x):
        if cluster.rank() == 1:
            nn.init.zeros_(model.conv2.weight)
        model = cluster.split(model, {"conv1": 0, "conv2": 1}, output=0)
        x = x.to("meta") if cluster.rank() else x
        y = model(x)
        (grad,) = torch.autograd.grad(y.square().sum(), list(model.parameters()))
        gc.disable()
        seen = []
        for conv in (model.conv1, model.conv2):
            conv.register_forward_hook(lambda _, __, out: seen.append(weakref.ref(out)))
        with torch.no_grad():
            model(x)
        assert [reference() for reference in seen] == [None, None]
        return y.detach(), grad

    model, x = Residual(), torch.randn(1, 1, 6, 7, 8)
    (y, first), (absent, second) = cluster.run(work, model, x)
    model(x).square().sum().backward()
    assert_close((y, first), (model(x), model.conv1.weight.grad))
    assert torch.equal(first, second)
    assert (absent.is_meta, absent.shape) == (True, y.shape)


def test_a_table_trains_on_its_worker():
    def train(placement):
        torch.manual_seed(0)
        model = nn.Sequential(EmbeddingBag(None, 4, mode="sum"), nn.Linear(4, 1))
        optimizer = optim.SGD(cluster.split(model, placement).parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(torch.tensor([[1, 2**40], [2, 1]])).square().sum()).backward()
            optimizer.step()
        return loss.detach()

    assert_close(cluster.run(train, {"0": 1}), [train({})] * 2)


def test_mistakes_are_named():
    def work():
        with pytest.raises(ArgumentError, match=r"no submodule 'cnv2'\. Did you mean 'conv2'"):
            cluster.split(Residual(), {"cnv2": 1})
        with pytest.raises(ArgumentError, match="'conv2' is 2, but the workers are 0 to 1"):
            cluster.split(Residual(), {"conv2": 2})
        with pytest.raises(ClusterError, match="place them differently"):
            cluster.split(Residual(), {"conv2": cluster.rank()})
        model = cluster.split(Residual(), {"conv2": 1})
        with pytest.raises(ClusterError, match="differs between workers 0 and 1 in its values"):
            model(torch.full((1, 1, 2, 2, 2), float(cluster.rank())))
        with pytest.raises(ClusterError, match=r"\[1, 1, 2, 2, 2\].*\[1, 1, 2, 2, 3\]"):
            model(torch.ones(1, 1, 2, 2, 2 + cluster.rank()))

    cluster.run(work)


def test_tiled_layers_share_one_kernel_across_workers():
    def work(model, x):
        model.conv1, model.conv2 = (volumes.Tiled(model.conv1, "64MiB") for _ in range(2))
        model = cluster.split(model, {"conv1": 0, "conv2": 1})
        (y := model(x)).square().mean().backward()
        return y.detach(), [parameter.grad for parameter in model.parameters()]

    model, x = Residual().double(), torch.randn(1, 1, 6, 7, 8, dtype=torch.float64)
    found = cluster.run(work, model, x)
    (y := model(x)).square().mean().backward()
    assert_close(found, [(y, [model.conv1.weight.grad])] * 2)
