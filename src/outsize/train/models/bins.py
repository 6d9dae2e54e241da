"""Cut each number's range into bins of equal counts, so that a model can learn any curve of it."""

from typing import Any

import torch
from torch import Tensor, nn

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import CURVE_BLOCK, Curves
from outsize.kernels.launch import launch
from outsize.train.models.fields import suits_kernels

_OUTLIER = 4.0  # standard deviations


def choose_bins(rows: int) -> int:
    return min(max(round(rows**0.5 / 2), 8), 32)


class Bins(nn.Module):
    """Maps [rows, columns] to [rows, columns, bins + 1].

    For each bin there is how much of it lies below the number (Gorishniy et al., 2022), and last
    comes the number's standard score. All have mean 0, which is also what a missing number gets.
    """

    starts: Tensor
    slopes: Tensor
    means: Tensor

    def __init__(self, sample: Tensor, bins: int) -> None:
        super().__init__()
        self.width = bins + 1
        sample = sample.double()
        edges = torch.stack([_edges(column[~column.isnan()], bins) for column in sample.T])
        mean = sample.nanmean(0).nan_to_num()
        reach = _OUTLIER * (sample - mean).square().nanmean(0).nan_to_num().sqrt()
        starts = torch.cat([edges[:, :-1], (mean - reach)[:, None]], dim=1)
        widths = torch.cat([edges.diff(), 2 * reach[:, None]], dim=1)
        self.register_buffer("starts", starts.float().nan_to_num())
        self.register_buffer("slopes", (1 / widths).where(widths > 1e-30, 0).float())
        self.register_buffer("means", torch.zeros_like(self.starts))
        self.register_buffer("gains", torch.tensor([1.0] * bins + [2 * _OUTLIER]))
        sums = sum(self._filled(part.float()).nansum(0) for part in sample.split(1024))
        self.means += sums / (~sample.isnan()).sum(0).clamp(min=1)[:, None]

    def _filled(self, numeric: Tensor) -> Tensor:
        return ((numeric[..., None] - self.starts) * self.slopes).clamp(0, 1)

    def forward(self, numeric: Tensor) -> Tensor:
        return (self._filled(numeric) - self.means).nan_to_num() * self.get_buffer("gains")


class Binned:
    """A batch's numbers in their bins. A weighted sum of those needs no tensor of them all."""

    def __init__(self, bins: Bins, numeric: Tensor) -> None:
        self._bins, self._numeric = bins, numeric
        self._each: Tensor | None = None

    def each(self) -> Tensor:
        """[rows, columns, bins + 1]"""
        if self._each is None:
            self._each = self._bins(self._numeric)
        return self._each

    def weighted(self, weights: Tensor) -> Tensor:
        """From [columns * (bins + 1), outputs] to [rows, outputs]."""
        # The bits of torch's product would depend on the number of threads.
        if weights.shape[1] > 1 or not suits_kernels(self._numeric, any_size=True):
            return self.each().flatten(1) @ weights
        weights = weights.view(-1, self._bins.width) * self._bins.get_buffer("gains")
        return _Curves.apply(weights, self._numeric, self._bins)[:, None]  # type: ignore[no-any-return,no-untyped-call]


class _Curves(torch.autograd.Function):
    """Only the weights get a gradient."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, numeric: Tensor, bins: Bins) -> Tensor:
        ctx.bins, ctx.numbers = bins, _in_blocks(numeric.T)
        sums = numeric.new_empty(ctx.numbers.shape[1])
        _Curves.launch(ctx, "curves", weights.contiguous(), sums, len(sums) // 512 + 1)
        return sums[: len(numeric)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights = gradient.new_empty(ctx.bins.starts.shape)
        _Curves.launch(ctx, "curves_gradient", weights, _in_blocks(gradient), len(weights))
        return weights, None, None

    @staticmethod
    def launch(ctx: Any, operation: str, weights: Tensor, sums: Tensor, parts: int) -> None:
        bins, numbers = ctx.bins, ctx.numbers
        arrays = [t.contiguous() for t in (bins.starts, bins.slopes, bins.means, weights, sums)]
        sizes = len(numbers), len(sums) // CURVE_BLOCK, bins.width
        job = Curves(numbers.data_ptr(), *sizes, *(array.data_ptr() for array in arrays))
        launch(Kernel(operation), [(job, parts)])


def _in_blocks(values: Tensor) -> Tensor:
    return nn.functional.pad(values, (0, -values.shape[-1] % CURVE_BLOCK)).contiguous()


def _edges(values: Tensor, bins: int) -> Tensor:
    """Bins that a common value would swallow go to the other values. Any left over are empty."""
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) > bins + 1:
        weights = counts.double()
        for _ in range(8):
            weights = weights.clamp(max=float(weights.sum()) / bins)
        middles = weights.cumsum(0) - weights / 2
        places = torch.searchsorted(middles, torch.linspace(0, float(weights.sum()), bins + 1))
        distinct = distinct[places.clamp(max=len(distinct) - 1)]
    last = distinct[-1:] if len(distinct) else values.new_zeros(1)
    return torch.cat([distinct, last.expand(bins + 1 - len(distinct))])
