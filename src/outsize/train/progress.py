"""How a run tells its caller what it is doing."""

from collections.abc import Mapping


class Progress:
    """Ignores everything. A subclass shows it."""

    def note(self, text: str) -> None:
        """Something that the user should know, such as a choice made from the data."""

    def advance(self, stage: str, fraction: float) -> None:
        """Called often, so it must be cheap."""

    def epoch_done(self, epoch: int, metrics: Mapping[str, float]) -> None:
        """`epoch` counts from 1. `metrics` is empty without validation rows."""
