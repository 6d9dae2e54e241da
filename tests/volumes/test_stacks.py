"""A 2-D network over the slices of a volume gives what torch gives on each slice."""

import numpy as np
import pytest
import tifffile
import torch
from torch import nn
from torch.nn import functional as F

from outsize import cluster, volumes
from outsize.errors import ArgumentError
from outsize.volumes.stacks import choose_job


class Flat(nn.Module):
    def __init__(self, prepare=torch.clone):
        super().__init__()
        torch.manual_seed(0)
        self.prepare, self.conv = prepare, nn.Conv2d(1, 3, 3)

    def forward(self, x):
        _, _, _, _ = x.shape
        y = F.instance_norm(self.conv(self.prepare(x))).mT
        return y, y.amax((2, 3))


def volume(batch=1):
    return torch.randn(batch, 1, 5, 20, 31, generator=torch.Generator().manual_seed(1))


def by_slice(model, x):
    return [torch.stack(parts, 2) for parts in zip(*map(model, x.unbind(2)), strict=True)]


def stack_file(folder, x):
    tifffile.imwrite(folder / "in.tif", x[0, 0].numpy(), imagej=True, metadata={"axes": "ZYX"})
    return folder / "in.tif"


def test_a_tensor_of_five_axes_is_taken_slice_by_slice(tight):
    model, x, done = Flat(), volume(2), []
    found = volumes.apply(model, x, memory="32KiB", progress=done.append)
    torch.testing.assert_close(found, by_slice(model, x))
    assert done == sorted(done)
    assert done.index(1) == len(done) - 1
    plan = volumes.plan(model, x, memory="32KiB")
    assert plan.is_global
    assert plan.tiles > 5 * plan.passes
    assert "in 5 slices" in str(plan)


def test_slices_go_to_a_file_and_a_tensor_and_lie_where_the_model_puts_them(tmp_path):
    model, x, tops = Flat(), volume(), torch.empty(1, 3, 5)
    volumes.apply(model, x, [tmp_path / "out.npy", tops])
    found = torch.from_numpy(np.load(tmp_path / "out.npy"))[None], tops
    torch.testing.assert_close(found, by_slice(model, x))
    graph = choose_job(model, [x], None, precision="float32", sharded=False, workers=1).graph
    expected = [[1, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1]]
    assert graph.voxel_map(graph.outputs[0]).tolist() == expected


def test_normalising_and_labels_work_on_slices():
    model, x = nn.Conv2d(1, 3, 3), volume() * 3 + 5
    scaled = (x - x.mean()) / x.std(correction=0)
    expected = torch.stack([model(one).argmax(1, True) for one in scaled.unbind(2)], 2)
    assert torch.equal(volumes.apply(model, x, normalize=True, argmax=True), expected.byte())


@pytest.mark.parametrize(
    ("prepare", "is_cut"),
    [
        (torch.tanh, True),
        (lambda x: (x / x.amax((1, 2, 3), True)).tanh(), True),
        (lambda x: (x / x.amax()).tanh(), False),
        (lambda x: x + x.roll(1, 0), False),
        (lambda x: F.batch_norm(x, None, None, training=True).tanh(), False),
        (lambda x: (x + torch.arange(len(x)).view(-1, 1, 1, 1)).tanh(), False),
    ],
)
def test_a_files_slices_are_one_batch_and_run_apart_where_that_is_the_same(
    prepare, is_cut, tmp_path
):
    model, source = Flat(prepare), stack_file(tmp_path, x := volume())
    torch.testing.assert_close(volumes.apply(model, source), model(x[0].transpose(0, 1)))
    assert ("slices" in str(volumes.plan(model, source)).splitlines()[-1]) == is_cut


def test_a_model_that_takes_five_axes_itself_gets_them():
    class Video(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.transpose(1, 2).flatten(0, 1))

    model = Video(1, 2, 3)
    torch.testing.assert_close(volumes.apply(model, volume()), model(volume()))


def test_training_takes_no_slices():
    with pytest.raises(ArgumentError, match="takes a tensor with axes N, C and 2 more"):
        volumes.Tiled(nn.Conv2d(1, 2, 3))(volume())


def work(folder):
    model, source = Flat(), folder / "in.tif"
    mine = volume().split([1, 4], 2)[cluster.rank()]
    volumes.apply(model, mine, [folder / "slabs.npy", None], sharded=True)
    _, tops = volumes.apply(model, source, [folder / "batch.npy", None], sharded=True)
    return *(volumes.apply(model, one, sharded=True) for one in (mine, source)), tops


def test_workers_share_the_slices(tmp_path):
    stack_file(tmp_path, volume())
    first, second = cluster.run(work, tmp_path, workers=2)
    y, tops = by_slice(Flat(), volume())
    batch = y[0].transpose(0, 1)
    torch.testing.assert_close(torch.cat([first[0][0], second[0][0]], 2), y)
    torch.testing.assert_close(torch.cat([first[1][0], second[1][0]], 2), batch)
    for found in (first, second):
        torch.testing.assert_close([found[0][1], found[2]], [tops, tops[0].T])
    for name in ("slabs.npy", "batch.npy"):
        torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / name)), y[0])
