"""Workers with a slab each give what one process gives on the whole volume."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from outsize import cluster, volumes
from outsize.errors import ArgumentError
from outsize.volumes import jobs
from outsize.volumes.running import halos

SEAMS = (0, 9, 10, 23)  # A halo reaches across the thin slab, which is empty after pooling.


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(1, 4, 5, padding=2), nn.BatchNorm3d(4), nn.Tanh())
        wrapping = nn.Conv3d(4, 4, 3, padding=1, padding_mode="circular")
        self.deep = nn.Sequential(nn.MaxPool3d(4), wrapping, nn.InstanceNorm3d(4, affine=True))
        self.last, self.gate = nn.Conv3d(8, 2, 3, padding=1), nn.Linear(4, 2)

    def forward(self, x):
        x = self.first(x)
        deep = F.interpolate(self.deep(x), x.shape[2:], mode="trilinear")
        gate = self.gate(x.amax((2, 3, 4)))
        return self.last(torch.cat([x, deep], 1)) * gate[..., None, None, None], gate


def make():
    torch.manual_seed(0)
    return Network().double(), torch.randn(1, 1, 23, 12, 13, dtype=torch.float64)


def work(folder):
    jobs.overhead, halos.ROUND_BYTES = lambda graph, sharded: 0, 4096
    (model, x), found = make(), {}
    mine = x[:, :, SEAMS[cluster.rank()] : SEAMS[cluster.rank() + 1]]
    for memory in ("1GiB", "700KiB"):
        model, slab = make()[0], mine.clone().requires_grad_()
        tiled = volumes.Tiled(model, memory, sharded=True)
        y, gate = tiled(slab)
        (y.square().sum() + gate.sum() / cluster.size()).backward()
        grads = [parameter.grad for parameter in model.parameters()]
        found[memory] = y.detach(), slab.grad, gate.detach(), grads, model.state_dict()
    found["disk"] = tiled.plan(slab).disk
    found["slab"] = volumes.apply(make()[0], mine, memory="200KiB", sharded=True)[0]
    volumes.apply(make()[0], folder / "in.npy", [folder / "out.npy", None], sharded=True)
    torch.manual_seed(5 + cluster.rank())
    found["dropped"] = volumes.Tiled(nn.Dropout(), sharded=True)(mine)
    with pytest.raises(ArgumentError, match="the same weights"):
        volumes.apply(Network().double(), mine, sharded=True)
    model = make()[0]
    model.first[1].running_mean += cluster.rank()
    with pytest.raises(ArgumentError, match="the same weights"):
        volumes.apply(model, mine, sharded=True)
    with pytest.raises(ArgumentError, match="differ only in the first spatial axis"):
        volumes.apply(model, mine[..., cluster.rank() :], sharded=True)
    return found


class Moving(nn.Module):
    """Its axes turn across the slabs, and one operator needs a whole tensor."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv3d(1, 4, 3, padding=1), nn.Linear(4, 4)

    def forward(self, x, labels):
        y = self.conv(x.transpose(2, 4)).permute(0, 4, 3, 2, 1)
        y = self.linear(y).tanh().movedim(-1, 1)
        y = y + y.softmax(2) + y.mean(2, True) + y.roll(2, 2)
        y = y * F.interpolate(F.adaptive_avg_pool3d(y, 3), y.shape[2:])
        cells = y.view(1, 2, 2, *y.shape[2:]).transpose(2, 3).flatten(2, 3)
        return cells, F.cross_entropy(y, labels.long(), ignore_index=3)


def moving(span=slice(None), wrap=lambda model: model, workers=1):
    x = make()[1][:, :, span].requires_grad_()
    model, labels = Moving().double(), torch.randint(4, (1, 23, 12, 13), dtype=torch.uint8)
    cells, loss = wrap(model)(x, labels[:, span])
    (cells.square().sum() + loss / workers).backward()
    return cells.detach(), x.grad, loss.detach(), [p.grad for p in model.parameters()]


def work_moving():
    jobs.overhead = lambda graph, sharded: 0
    span = slice(*SEAMS[cluster.rank() :][:2])
    return moving(span, lambda model: volumes.Tiled(model, "500KiB", sharded=True), 3)


def test_moved_axes_whole_tensors_and_labels_on_three_workers():
    cells, grads, *others = zip(*cluster.run(work_moving, workers=3), strict=True)
    for theirs in zip(*others, strict=True):
        torch.testing.assert_close((torch.cat(cells, 2), torch.cat(grads, 2), *theirs), moving())


def test_slabs_on_three_workers(tmp_path):
    model, x = make()
    np.save(tmp_path / "in.npy", x[0, 0].numpy())
    found = cluster.run(work, tmp_path, workers=3)
    y, gate = model(x.requires_grad_())
    (y.square().sum() + gate.sum()).backward()
    for memory in ("1GiB", "700KiB"):
        slabs, slab_grads, *others = zip(*(one[memory] for one in found), strict=True)
        assert [slab.shape[2] for slab in slabs] == np.diff(SEAMS).tolist()
        torch.testing.assert_close([torch.cat(slabs, 2), torch.cat(slab_grads, 2)], [y, x.grad])
        expected = gate, [parameter.grad for parameter in model.parameters()], model.state_dict()
        for theirs in zip(*others, strict=True):
            torch.testing.assert_close(theirs, expected)
    assert found[0]["disk"]
    evaluated = make()[0].eval()(x)[0]
    torch.testing.assert_close(torch.cat([one["slab"] for one in found], 2), evaluated)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "out.npy")), evaluated[0])
    torch.manual_seed(5)
    alone = volumes.Tiled(nn.Dropout(), sharded=True)(x)
    assert torch.equal(torch.cat([one["dropped"] for one in found], 2), alone)
