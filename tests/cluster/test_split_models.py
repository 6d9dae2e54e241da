import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from outsize import cluster
from outsize.errors import UnsupportedError


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.words.weight
        self.places = nn.Parameter(torch.randn(9, 8))
        self.register_buffer("mask", torch.ones(9, 9, dtype=torch.bool).triu(1))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))

    def forward(self, ids):
        length = ids.size(1)
        hidden = self.words(ids) + self.places[:length]
        return self.head(self.encoder(hidden, self.mask[:length, :length]))


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(True), nn.Dropout2d(0.2))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(1, 4), block(4, 4)])
        self.bottom, self.up = block(4, 4), nn.ModuleList([block(8, 4), block(8, 1)])

    def forward(self, image):
        x, skips = image, []
        for down in self.down:
            skips.append(x := down(x))
            x = functional.max_pool2d(x, 2)
        x = self.bottom(x)
        for up in self.up:
            x = functional.interpolate(x, size=skips[-1].shape[2:], mode="bilinear")
            x = up(torch.cat([x, skips.pop()], 1))
        x = x * 2
        x += image
        return x.tanh_()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(3, 3), nn.LSTM(3, 3)
        self.out = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))

    def forward(self, x):
        x, state = self.first(x)
        return self.out(self.second(x, state)[0])


class Aliased(nn.Module):
    """A view that is made on another worker than its base, and then a change to one of them."""

    def __init__(self, change, use):
        super().__init__()
        self.first, self.flat = nn.Linear(3, 3), nn.Flatten(0)
        self.change, self.use = change, use

    def forward(self, x):
        base = self.first(x)
        view = self.flat(base)
        tensors = {"base": base, "view": view}
        tensors[self.change].mul_(2)
        return tensors[self.use] + 1


def train(model, batches):
    """Gradients add up over calls, also over two calls that share one backward."""
    torch.manual_seed(1)
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(2):
        optimizer.zero_grad()
        for group in (batches[:1], batches[1:]):
            outputs += (found := [model(batch) for batch in group])
            sum(output.square().mean() for output in found).backward()
        optimizer.step()
    with torch.no_grad():
        return outputs, model.eval()(batches[0])


def test_real_models_train_as_in_one_process():
    def work():
        torch.manual_seed(0)
        ids, images = torch.randint(11, (3, 2, 5)), torch.randn(3, 2, 1, 8, 8).double()
        cases = [
            (Language(), ids, {"encoder.layers.1": 1, "head": 1}),
            (Language(), ids, {"words": 1, "encoder.layers.0.self_attn": 1, "encoder.norm": 1}),
            (UNet(), images, {"down.1": 1, "bottom.2": 1, "up": 1, "up.1.1": 0}),
            (Recurrent(), torch.randn(3, 4, 2, 3).double(), {"second": 1, "out": 1}),
        ]
        for whole, batches, placement in cases:
            model = cluster.split(copy.deepcopy(whole.double()), placement)
            assert_close(train(model, batches), train(whole, batches))
            if state := cluster.gather_state(model):
                assert_close(state, dict(whole.state_dict()))

    cluster.run(work)


def test_a_recurrent_layer_lets_go_of_weights_that_another_worker_holds():
    def work():
        model = Recurrent()
        weight = weakref.ref(model.second.weight_hh_l0)
        cluster.split(model, {"second": 1})
        gc.collect()
        return weight() is not None

    assert cluster.run(work) == [False, True]


def test_a_change_in_place_that_a_view_on_another_worker_would_miss_is_refused():
    def work():
        x = torch.ones(2, 3)
        torch.manual_seed(0)
        for change, other in (("base", "view"), ("view", "base")):
            for use, worker in ((change, 1), (other, 0)):
                expected = (model := Aliased(change, use))(x)
                assert_close(cluster.split(model, {"flat": worker})(x), expected)
            with pytest.raises(UnsupportedError, match="flat returned a view"):
                cluster.split(Aliased(change, other), {"flat": 1})(x)

    cluster.run(work)
