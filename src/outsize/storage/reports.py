"""What `outsize inspect` says of one folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from outsize.units import format_size


@dataclass(frozen=True)
class Report:
    folder: Path
    facts: list[tuple[str, str]]
    damage: list[str]

    @classmethod
    def verified(
        cls, folder: Path, facts: Iterable[tuple[str, str]], sizes: Sequence[int], damage: list[str]
    ) -> "Report":
        """Add the verdict on files of these sizes."""
        verdict = f"{len(sizes)} files, {format_size(sum(sizes))}"
        verdict = f"NO: {len(damage)} of {verdict}, failed" if damage else f"yes: {verdict}"
        return cls(folder, [*facts, ("verified", verdict)], damage)

    @classmethod
    def unreadable(cls, folder: Path, error: Exception) -> "Report":
        return cls(folder, [("verified", "NO: its manifest cannot be read")], [str(error)])

    def __str__(self) -> str:
        lines, previous = [str(self.folder)], ""
        for label, text in self.facts:
            lines.append(f"  {'' if label == previous else label:<12} {text}")
            previous = label
        return "\n".join(lines)
