"""`voxel_map` says where a result lies. Ramps of coordinates, sent through torch, say it too."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from outsize import volumes
from outsize.volumes.jobs import Job

SIZES = (16, 24, 33)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def voxel_map(function):
    graph = Job(
        Network(function), [torch.ones(1, 3, *SIZES)], {}, None, precision="float32", sharded=False
    ).graph
    return graph.voxel_map(graph.outputs[0])


def blur(x, kernel, stride=1, padding=0):
    return F.conv3d(x, torch.ones(3, 1, *[kernel] * 3) / kernel**3, None, stride, padding, 1, 3)


def spread(x, *options):
    return F.conv_transpose3d(x, torch.ones(3, 3, 3, 3, 3), None, *options)


MOVING = {
    "crop": lambda x: x[:, :, 2:, 1:-4:3, 5:],
    "pad": lambda x: F.pad(F.pad(x, (1, 2, 0, 3, -1, 0)), (2, 0, 1, 1, 0, 0), "reflect"),
    "shift": lambda x: F.pad(x, (1, -1)),
    "flip": lambda x: x[..., 3:].flip(2, 4),
    "valid": lambda x: blur(blur(x, 3), 2),
    "stride": lambda x: blur(x, 3, 2, 1),
    "pool": lambda x: F.avg_pool3d(x, (2, 3, 4)),
    "resize": lambda x: F.interpolate(x, scale_factor=(1.5, 0.7, 1.3), mode="trilinear"),
    "corners": lambda x: F.interpolate(x, (9, 40, 50), mode="trilinear", align_corners=True),
    "every other": lambda x: F.interpolate(x, (8, 6, 11)),
    "zoom": lambda x: F.interpolate(x[..., 1:], SIZES, mode="trilinear"),
    "permute": lambda x: x[..., 2:].permute(0, 1, 4, 2, 3)[..., 1:],
    "rotate": lambda x: blur(x.rot90(1, (2, 4)), 3, 2),
    "channels last": lambda x: x.movedim(1, -1)[:, 2:, ::2].transpose(1, 3).movedim(-1, 1),
    "unshuffle": lambda x: x.unflatten(4, (11, 3)).unflatten(2, (8, 2)).mean((3, 6)),
    "roll": lambda x: x.roll((2, -1), (2, 4)),
    "projection": lambda x: x[..., 3:].mean(3, True),
    "few bins": lambda x: F.adaptive_avg_pool3d(x[:, :, 2:], (7, 4, 11)),
    "many bins": lambda x: F.adaptive_avg_pool3d(x, (8, 12, 11)),
    "whole": lambda x: x[..., 5:].flatten(2).cumsum(0).cummax(0).values.view(1, 3, 16, 24, 28).mT,
    "gated": lambda x: x[:, :, :1, :1, :1].sign().exp().clamp(max=1) * x[..., 4:],
}


@pytest.mark.parametrize("name", MOVING)
def test_the_map_gives_the_coordinates_that_torch_moves_there(name):
    moved = MOVING[name](torch.from_numpy(np.indices(SIZES, dtype="f4"))[None])[0].numpy()
    matrix = voxel_map(MOVING[name])
    mapped = np.einsum("ij,j...->...i", matrix[:3, :3], np.indices(moved.shape[1:])) + matrix[:3, 3]
    inside = (slice(3, -3), slice(2, -4), slice(3, -3))
    assert mapped[inside].size or min(moved.shape[1:]) <= 6
    middle = tuple(size // 2 for size in moved.shape[1:])
    for where in (inside, middle):
        np.testing.assert_allclose(mapped[where], np.moveaxis(moved, 0, -1)[where], atol=1e-3)


def padded(x):
    x = F.pad(x, (7, 8))
    return F.interpolate(blur(blur(x, 3, 2, 1), 3, 2, 1), scale_factor=4)[..., 7:-8]


STAYING = {
    "transposed": lambda x: spread(blur(x, 3, 2, 1), 2, 1, (1, 1, 0)),
    "interpolated": lambda x: F.interpolate(blur(blur(x, 3, 2, 1), 3, 2, 1), SIZES),
    "corners": lambda x: F.interpolate(
        F.max_pool3d(x, 4), SIZES, mode="trilinear", align_corners=True
    ),
    "skip": lambda x: F.pad(spread(blur(x, 3, 2, 1), 2, 1), (0, 0, 1, 0, 1, 0)) + x,
    "even kernel": lambda x: blur(blur(x, 4, 1, "same"), 2, 1, "same"),
    "pad, then crop": padded,
    "turned and back": lambda x: blur(x.permute(0, 1, 4, 3, 2), 3, 1, 1).permute(0, 1, 4, 3, 2),
    "shuffled": lambda x: blur(x, 3, (1, 1, 3), 1).movedim(1, -1).flatten(-2)[:, None],
    "attention": lambda x: F.interpolate(
        blur(x, 3, 4, 1).flatten(2).softmax(2).view(1, 3, 4, 6, 9), SIZES
    ),
    "statistics": lambda x: x.mean((2, 3, 4), True).expand_as(x),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", STAYING)
def test_a_network_that_returns_to_its_inputs_size_lies_on_its_grid(name):
    assert np.array_equal(voxel_map(STAYING[name]), np.eye(4))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.InstanceNorm3d(2), True),
        (nn.GroupNorm(1, 2), True),
        (nn.AdaptiveAvgPool3d(2), True),
        (Network(lambda x: x * x.mean((2, 3, 4), True)), True),
        (Network(lambda x: x - x.mean(1, True)), False),
        (nn.Softmax(2), True),
        (Network(lambda x: F.layer_norm(x.movedim(1, -1), [2]).movedim(-1, 1)), False),
        (nn.BatchNorm3d(2), False),
        (nn.MaxPool3d(2), False),
    ],
)
def test_a_plan_says_whether_the_model_takes_statistics_of_its_whole_input(layer, expected):
    assert volumes.plan(layer, torch.ones(1, 2, 8, 8, 8)).is_global is expected
