"""How a run tells its caller what it is doing."""

from collections.abc import Mapping
from typing import Any


class Progress:
    """Ignores everything. A subclass shows it."""

    def note(self, text: str) -> None:
        """Something that the user should know, such as a choice made from the data."""

    def advance(self, stage: str, fraction: float) -> None:
        """Called often, so it must be cheap."""

    def measured(self, record: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl` that is worth showing."""
