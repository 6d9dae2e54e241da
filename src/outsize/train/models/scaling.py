"""Bring numeric inputs and labels to a common scale, so that one set of defaults suits any file."""

import math
from collections.abc import Mapping

import torch
from torch import nn

_OUTLIER = 6.0  # standard deviations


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


def compress(numeric: torch.Tensor) -> torch.Tensor:
    """Counts and prices have long tails. This is nearly linear below 1 and logarithmic above."""
    return numeric.sign() * numeric.abs().log1p()


class NumericScaling(nn.Module):
    """Each column becomes its standard score, 0 if missing, and a flag for being missing."""

    mean: torch.Tensor
    scale: torch.Tensor
    flag: torch.Tensor

    def __init__(self, compressed: Moments) -> None:
        super().__init__()
        deviation = compressed.deviation
        self.width = 2 * len(deviation)
        self.register_buffer("mean", compressed.mean.float())
        # What never varied in training meets untrained weights, so it is held at 0.
        self.register_buffer("scale", (1 / deviation).where(deviation > 1e-30, 0).float())
        varies = (compressed.count > 0) & (compressed.count < compressed.rows)
        self.register_buffer("flag", varies.float())

    def forward(self, numeric: torch.Tensor) -> torch.Tensor:
        scores = ((compress(numeric) - self.mean) * self.scale).clamp(-_OUTLIER, _OUTLIER)
        return torch.cat([scores.nan_to_num(), numeric.isnan() * self.flag], dim=1)

    def open(self, compressed: Moments) -> torch.Tensor:
        """Start to use the features that were held at 0 and vary in these rows. Return which."""
        today = NumericScaling(compressed).to(self.mean.device)
        scaled, flagged = (self.scale == 0) & (today.scale > 0), self.flag < today.flag
        self.mean[scaled], self.scale[scaled] = today.mean[scaled], today.scale[scaled]
        self.flag[flagged] = 1
        return torch.cat([scaled, flagged])


class RegressionHead(nn.Module):
    """Scores are standardised labels. Predictions stay within the range of the training labels."""

    def __init__(self, labels: Moments, earlier: Mapping[str, float]) -> None:
        """A model that trains on keeps its `earlier` constants, but for a range that may widen."""
        super().__init__()
        self.mean = earlier.get("mean", float(labels.mean))
        self.deviation = earlier.get("deviation", float(labels.deviation) or 1.0)
        self.low = min(earlier.get("low", math.inf), float(labels.low))
        self.high = max(earlier.get("high", -math.inf), float(labels.high))

    def constants(self) -> dict[str, float]:
        return {"mean": self.mean, "deviation": self.deviation, "low": self.low, "high": self.high}

    def curvature(self, scores: torch.Tensor) -> torch.Tensor:
        """The second derivative of each row's loss."""
        return torch.ones_like(scores)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores * self.deviation + self.mean).clamp(self.low, self.high)

    def losses(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return (scores - (labels - self.mean) / self.deviation).square() / 2


class BinaryHead(nn.Module):
    """Scores are log odds relative to the training rows' own."""

    def __init__(self, positive: Moments, earlier: Mapping[str, float]) -> None:
        super().__init__()
        least = 0.5 / positive.rows
        rate = min(max(float(positive.mean), least), 1 - least)
        self.offset = earlier.get("offset", math.log(rate / (1 - rate)))

    def constants(self) -> dict[str, float]:
        return {"offset": self.offset}

    def curvature(self, scores: torch.Tensor) -> torch.Tensor:
        chances = self.forward(scores)
        return chances * (1 - chances)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores + self.offset).sigmoid()

    def losses(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.binary_cross_entropy_with_logits(
            scores + self.offset, (labels > 0).float().expand_as(scores), reduction="none"
        )


class ClassHead(nn.Module):
    """Scores, with the classes along the last axis, are relative to the log of their shares."""

    offsets: torch.Tensor

    def __init__(self, shares: Moments, earlier: Mapping[str, float]) -> None:
        """The earlier offsets come with the weights."""
        super().__init__()
        self.register_buffer("offsets", shares.mean.clamp(min=0.5 / shares.rows).log().float())

    def constants(self) -> dict[str, float]:
        return {}

    def curvature(self, scores: torch.Tensor) -> torch.Tensor:
        chances = self.forward(scores)
        return chances * (1 - chances)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores + self.offsets).softmax(-1)

    def losses(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logs = (scores + self.offsets).log_softmax(-1)
        return -logs.gather(-1, labels.expand(scores.shape[:-1])[..., None])[..., 0]


Head = RegressionHead | BinaryHead | ClassHead
