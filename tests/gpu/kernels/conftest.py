from typing import NamedTuple

import pytest
import torch

from outsize.kernels import jobs, workspace
from outsize.kernels.catalog import Kernel
from outsize.kernels.launch import launch


def address(tensor):
    return 0 if tensor is None else tensor.data_ptr()


def kernel_for(operation, table):
    return Kernel(operation, str(table.dtype).removeprefix("torch."), table.shape[1])


class Batch(NamedTuple):
    """Resolved ids on the host, which both kinds of kernel can be given."""

    rows: torch.Tensor
    bounds: torch.Tensor | None = None
    length: int = 1
    weights: torch.Tensor | None = None
    mean: bool = False

    @property
    def bags(self):
        return len(self.rows) // self.length if self.bounds is None else len(self.bounds) - 1

    def words(self):
        lengths = (self.length, self.bags)
        return address(self.rows), address(self.bounds), *lengths, address(self.weights), self.mean

    def on(self, device):
        from outsize.kernels.gpu import Bags

        size, ragged = len(self.rows), self.bounds is not None
        memory = (torch.cat([self.rows, self.bounds]) if ragged else self.rows).to(device)
        weights = None if self.weights is None else self.weights.to(device)
        start = memory.data_ptr()
        bounds = start + 8 * size if ragged else 0
        return Bags(memory, start, size, self.bags, bounds, self.length, weights, self.mean)


class Host:
    """The CPU kernels."""

    Batch = Batch

    @staticmethod
    def ragged(lengths, limit, *, weighted=False, mean=False, spare=0):
        """Random rows, some of them padding. `spare` ids follow the last bag."""
        bounds = torch.tensor([0, *lengths]).cumsum(0)
        rows = torch.randint(-1, limit, (int(bounds[-1]) + spare,))
        return Batch(rows, bounds, 1, torch.randn(len(rows)) if weighted else None, mean)

    @staticmethod
    def fill(table, seed, normal, shift, scale, numbering=(0, 1)):
        job = jobs.Fill(address(table), 0, len(table), 0, seed, normal, shift, scale, *numbering)
        launch(kernel_for("fill", table), [(job, 1)])
        return table

    @staticmethod
    def pool(table, batch, winners=None):
        pooled = table.new_empty(batch.bags, table.shape[1])
        job = jobs.Pool(address(table), *batch.words(), address(pooled), address(winners))
        launch(kernel_for("pool" if winners is None else "pool_max", table), [(job, 1)])
        return pooled

    @staticmethod
    def update(rule, table, gradients, seed, state, numbers, numbering=(0, 1)):
        plan = workspace.Plan([(table.shape[1], *(len(batch.rows) for batch, *_ in gradients))])
        memory = plan.allocate()
        space, [(_, partitions)] = memory.ctypes.data, plan.tables
        for (batch, values, factor), lookup in zip(gradients, plan.lookups, strict=True):
            source, (_, entry, chunk, chunks) = (address(values), 4 * values.stride(0)), lookup
            job = jobs.Scatter(space, *batch.words(), *source, factor, entry, chunk)
            launch(Kernel("scatter"), [(job, chunks)])
        launch(Kernel("group"), [(jobs.Group(space), partitions)])
        states = (*map(address, state), 0, 0)[:2]
        job = jobs.Update(space, address(table), 0, seed, *states, *numbers, *numbering)
        launch(kernel_for(rule, table), [(job, partitions)])


@pytest.fixture
def host():
    torch.manual_seed(0)
    return Host


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    from outsize.kernels import gpu

    return gpu
