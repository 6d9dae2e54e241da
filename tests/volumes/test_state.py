"""`apply` leaves a model as it was, whatever its `forward` keeps."""

import copy
import pickle

import pytest
import torch
from torch import nn

from outsize import volumes
from outsize.errors import UnsupportedError


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.heads, self.seen = nn.Conv3d(1, 2, 1), [None], {"sizes": []}
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.heads[0] = self.last = self.conv(x) * self.calls
        self.level = x.mean()
        self.seen["sizes"].append(x.shape)
        return self.last


@pytest.mark.parametrize(
    "call", [volumes.apply, volumes.plan, lambda m, x: volumes.Tiled(m).plan(x)]
)
def test_attributes_lists_and_buffers_stay_as_they_were(call):
    model = Keeping()
    heads, level = model.heads, model.level
    call(model, torch.ones(1, 1, 4, 4, 4))
    assert (model.heads, model.seen, model.calls) == ([None], {"sizes": []}, 0)
    assert model.heads is heads
    assert model.level is level
    assert not hasattr(model, "last")


def test_tiles_see_a_buffer_as_the_forward_changed_it():
    model, x = Keeping(), torch.randn(1, 1, 4, 4, 4)
    torch.testing.assert_close(volumes.apply(model, x), model(x))


def test_what_a_model_kept_in_training_can_be_copied_but_has_no_data():
    model = Keeping()
    volumes.Tiled(model)(torch.ones(1, 1, 4, 4, 4))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.calls == 1
        with pytest.raises(UnsupportedError, match="Have the model return it"):
            twin.heads[0].sum()
