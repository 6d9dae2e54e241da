"""A line of the table of results."""

from typing import NamedTuple

HEADER = "| Case | Outsize | Peer | Ratio | Target |\n|---|---|---|---|---|"


class Row(NamedTuple):
    case: str
    ours: str
    peer: str
    ratio: float
    least: float | None = None
    most: float | None = None

    def __str__(self) -> str:
        target = ""
        if self.least is not None:
            target = f"at least {self.least:g}" + " (missed)" * (self.ratio < self.least)
        if self.most is not None:
            target = f"at most {self.most:g}" + " (missed)" * (self.ratio > self.most)
        return f"| {self.case} | {self.ours} | {self.peer} | {self.ratio:.2f} | {target} |"
