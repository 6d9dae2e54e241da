"""Means and spreads of the training rows, which become constants of the model."""

import torch


class Moments:
    """Count, mean, spread and range of each column of a stream of batches, ignoring NaN."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self.count = torch.zeros(width, dtype=torch.int64)
        self.mean = torch.zeros(width, dtype=torch.float64)
        self._squares = torch.zeros(width, dtype=torch.float64)
        self.low = torch.full((width,), torch.inf, dtype=torch.float64)
        self.high = -self.low

    def add(self, values: torch.Tensor) -> None:
        values = values.double()
        self.rows += len(values)
        count = (~values.isnan()).sum(0)
        mean = values.nansum(0) / count.clamp(min=1)
        # Batches are merged by their deviations: raw squares would cancel when the mean is large.
        share = count.double() / (self.count + count).clamp(min=1)
        gap = mean - self.mean
        self._squares += (values - mean).square().nansum(0) + gap.square() * self.count * share
        self.mean += gap * share
        self.count += count
        self.low = self.low.minimum(values.nan_to_num(torch.inf).amin(0))
        self.high = self.high.maximum(values.nan_to_num(-torch.inf).amax(0))

    @property
    def deviation(self) -> torch.Tensor:
        """Exactly 0 for a constant or empty column."""
        variance = self._squares.clamp(min=0) / self.count.clamp(min=1)
        return variance.sqrt().where(self.high > self.low, 0)
