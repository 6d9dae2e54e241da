"""Cut each number's range into bins of equal counts, so that a model can learn any curve of it."""

import torch
from torch import Tensor, nn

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
