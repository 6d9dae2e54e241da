"""What a run would do, for people to read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outsize.units import format_size
from outsize.volumes.graph import Gathering, Graph, Reduction
from outsize.volumes.planning.chains import Chain
from outsize.volumes.planning.schedules import Schedule


@dataclass(frozen=True)
class Plan:
    """Print it for a table of the passes. Memory and disk are for each worker, in bytes."""

    passes: int
    tiles: int
    memory: int
    """The most that the run adds to the resident size, apart from results in memory."""
    device_memory: int
    """The most that it allocates on a GPU, likewise. Zero on the CPU."""
    disk: int
    """The most that it holds in the scratch folder."""
    scratch: Path
    is_global: bool
    """Whether the model takes statistics over its whole input, so that patches would differ."""
    _rows: Sequence[Sequence[str]] = field(repr=False)
    _slices: int = field(default=0, repr=False)

    def __str__(self) -> str:
        rows = [("Pass", "Volume", "Tile", "Tiles", "Result", "Operators"), *self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        disk = f"{format_size(self.disk)} of disk in {self.scratch}" if self.disk else "no disk"
        counts = f"{_counted(self.passes, 'pass', 'es')}, {_counted(self.tiles, 'tile', 's')}"
        counts += f" in {_counted(self._slices, 'slice', 's')}" * (self._slices > 0)
        memory = f"{format_size(self.memory)} of memory"
        memory += f", {format_size(self.device_memory)} on the GPU" * (self.device_memory > 0)
        return "\n".join([*lines, f"{counts}, {memory}, {disk}."])


def _counted(count: int, noun: str, plural: str) -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"


def describe(
    graph: Graph, schedule: Schedule, memory: int, device_memory: int, disk: int, scratch: Path
) -> Plan:
    stored = {graph.values[index] for index in schedule.stored}
    found = [value for value in graph.live() if isinstance(value.op, Reduction)]
    reduced = {value.inputs[0] for value in found if not isinstance(value.op, Gathering)}
    gathered = {value.inputs[0] for value in found if isinstance(value.op, Gathering)}
    rows = []
    for number, (index, backward, choice) in enumerate(schedule.passes, 1):
        root = graph.values[index]
        place = "disk" if ("value", index) in schedule.spilled else "memory"
        place = "GPU" if ("value", index) in schedule.on_gpu else place
        ends = {"statistics": reduced, "whole": gathered, place: stored, "output": graph.outputs}
        result = ", ".join(name for name, values in ends.items() if root in values)
        names = [step.operator.name for step in Chain.ending_at(root, stored).steps]
        runs = [(name, len([*group])) for name, group in itertools.groupby(names)]
        operators = ", ".join(name if count == 1 else f"{count} {name}" for name, count in runs)
        sizes = ("×".join(map(str, shape)) for shape in (root.shape, choice.tile))
        rows.append(
            (str(number), *sizes, str(choice.tiles), "gradients" if backward else result, operators)
        )
    tiles = sum(one.choice.tiles for one in schedule.passes)
    return Plan(len(rows), tiles, memory, device_memory, disk, scratch, graph.is_global, rows)
