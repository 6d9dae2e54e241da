"""A model as a list of values, each made by one operator from earlier ones.

A *volume* is too big to hold, and is computed by region. Every other value is *whole*: a weight,
a statistic of a volume, a volume that was *gathered* for an operator that cannot be tiled, or
something computed from those alone. Whole values are computed on the host, whichever device has
the tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.torch_private import version_of
from outsize.volumes.buffers import Buffers
from outsize.volumes.grids import Link, Ruler, stretch
from outsize.volumes.precision import Precision
from outsize.volumes.regions import Region, lengths
from outsize.volumes.trials import loading_bytes, measure

Indices = npt.NDArray[np.int64]
Gradients = list[Tensor | None]


@dataclass(eq=False)
class Value:
    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: int
    volume: bool
    requires_grad: bool
    channels_last: bool = False
    op: Operator | Reduction | Function | View | None = None
    """None for the model's inputs and weights."""
    inputs: tuple[Value, ...] = ()
    """What `op` reads by region."""
    wholes: tuple[Value, ...] = ()
    origin: Value | None = None
    """For a whole value that may be large, the volume that was gathered to make it."""

    @property
    def leading(self) -> tuple[int, ...]:
        return self.shape[: -self.axes]

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.shape[-self.axes :]

    @property
    def voxel_bytes(self) -> int:
        return math.prod(self.leading) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def operator(self) -> Operator:
        assert isinstance(self.op, Operator)
        return self.op

    @property
    def spill_order(self) -> tuple[int, ...]:
        """The axes in a scratch file, slowest first. All channels of a row lie together."""
        *leading, last = range(len(self.shape))
        if len(self.leading) != 2:
            return (*leading, last)
        return (0, *leading[2:], *((last, 1) if self.channels_last else (1, last)))

    def shape_of(self, region: Region) -> tuple[int, ...]:
        return (*self.leading, *lengths(region))


@dataclass
class Tile:
    """One operator's task: compute `region` of `value`."""

    value: Value
    region: Region
    inputs: list[Tensor]
    regions: list[Region]
    """What each of `inputs` holds: the operator's footprint, less what lies outside the volume."""
    wholes: list[Tensor]
    buffers: Buffers
    target: Tensor | None = None
    """Where the result is going, in case the operator can put it there itself."""
    spare: bool = False
    """Whether the first input may be overwritten."""

    def empty(self) -> Tensor:
        if self.target is not None:
            return self.target
        value = self.value
        return self.buffers.take(value.shape_of(self.region), value.dtype, value.channels_last)

    def near(self, table: Tensor) -> Tensor:
        """An operator's own table from the host, on the tile's device. The host does not wait."""
        return table.to(self.buffers.device, non_blocking=True)


class Operator:
    """Computes any region of a volume from regions of others. By default, from the same region."""

    name: str
    views = False
    """Whether the result may share memory with an input."""
    fills_target = False
    """Whether it writes straight to a tile's `target`."""
    wraps = False
    """Whether a footprint past one end of an axis means the voxels at the other end."""
    is_global = False
    """Whether its windows are a share of the volume, and so grow with it."""
    covers: Value | None = None
    """A volume that lies where the result does, if the inputs cannot tell."""
    # Estimates for the planner: nanoseconds of one core, and bytes.
    time_per_voxel = 0.0
    time_per_call = 40_000.0
    workspace = (0, 0)
    """Per voxel of the first input, and per voxel of the result."""

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        """For spans of the result along one axis, the spans of input `at` that they depend on."""
        return start, stop

    def input_axis(self, axis: int) -> int:
        """The spatial axis of the inputs that becomes `axis` of the result."""
        return axis

    def link(self, at: int, axis: int) -> Link:
        """Where the result's voxels lie in input `at`, along one axis of the result."""
        return Link()

    def padded(self, x: list[Indices], result: list[Indices]) -> tuple[list[Indices], ...]:
        """The lengths that `workspace` is for, given those of the first input and the result."""
        return x, result

    def run(self, tile: Tile) -> Tensor:
        raise NotImplementedError

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        """The gradients of the inputs, then of the wholes. By default, autograd's of `run`."""
        count = len(tile.inputs)

        def run(*tensors: Tensor) -> Tensor:
            return self.run(replace(tile, inputs=[*tensors[:count]], wholes=[*tensors[count:]]))

        return pull_through(run, [*tile.inputs, *tile.wholes], grad, wanted)


class Reduction:
    """Summarises a volume in a whole value, from tiles in any number and of any shape."""

    name: str
    is_lean = False
    """Whether `partial` takes no memory for dense rows of float32 on the host."""
    needs_same_bits = False
    """Whether `pull` must see the very tiles that `partial` saw, and not ones computed again."""

    def partial(self, x: Tensor, region: Region, buffers: Buffers) -> Tensor:
        raise NotImplementedError

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError

    def pull(
        self, x: Tensor, region: Region, result: Tensor, grad: Tensor, buffers: Buffers
    ) -> Tensor:
        """The gradient of the tile `x`, given the merged result and its gradient."""
        raise NotImplementedError


@dataclass
class Gathering(Reduction):
    """Puts all tiles together. The passes do so themselves, with no `partial` or `pull`."""

    cause: str
    name = "whole"


@dataclass
class View:
    """Its input with axes moved or merged. It is never computed: see `operators.layouts`."""

    dims: Sequence[Sequence[int]]


@dataclass
class Function:
    """Computes a whole value from whole values."""

    name: str
    run: Callable[..., Tensor]
    workspace: int = 0
    """Bytes beside its operands and its result."""
    views: bool = False
    """Whether the result may keep its first operand's memory in use."""
    is_free: bool = False
    """Whether it surely takes no memory of its own."""


def pull_through(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    leaves = [t.detach().requires_grad_(want) for t, want in zip(tensors, wanted, strict=True)]
    with torch.enable_grad():
        result = function(*leaves)
    if not result.requires_grad:
        return [None] * len(leaves)
    asked = [leaf for leaf in leaves if leaf.requires_grad]
    grads = iter(torch.autograd.grad(result, asked, grad, allow_unused=True))
    return [next(grads) if want else None for want in wanted]


@dataclass
class Graph:
    axes: int
    draw_seed: Callable[[], int]
    home: torch.device
    """Where the model lies, and so where traced tensors say that they do."""
    device: torch.device
    """Where tiles are computed."""
    threads: int = field(default_factory=torch.get_num_threads)
    learns: bool = field(default_factory=torch.is_grad_enabled)
    values: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    constants: dict[Value, Tensor] = field(default_factory=dict)
    versions: dict[Value, int] = field(default_factory=dict)
    """Of each constant, when it was first used."""
    updates: list[tuple[Value, Callable[[Tensor], None]]] = field(default_factory=list)
    """Changes to the model's buffers, each made from a value once the run is over."""
    calls: list[str] = field(default_factory=list)
    """What was traced. Graphs with equal calls can share a plan."""
    layers: dict[int, str] = field(default_factory=dict)
    """The name of each of the model's modules, by its id."""
    may_gather: bool = True
    """Whether an operator that cannot be tiled runs on whole tensors, or is refused."""
    precision: Precision = "float32"
    crosses_batch: bool = False
    """Whether a call may have moved values from one sample to another."""
    loaded: int = 0
    """Bytes of code that tracing had to import."""

    def add(
        self,
        op: Operator | Reduction | Function | View | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        inputs: Sequence[Value] = (),
        wholes: Sequence[Value] = (),
    ) -> Value:
        reads = (*inputs, *wholes)
        learns = torch.is_grad_enabled() and any(value.requires_grad for value in reads)
        value = Value(
            index=len(self.values),
            shape=tuple(shape),
            dtype=dtype,
            axes=self.axes,
            volume=isinstance(op, Operator),
            requires_grad=learns and (dtype.is_floating_point or dtype.is_complex),
            op=op,
            inputs=tuple(inputs),
            wholes=tuple(wholes),
        )
        if value.volume and len(shape) == self.axes + 2 and shape[1] > 1:
            value.channels_last = any(source.channels_last for source in inputs)
        if isinstance(op, Function):
            value.origin = next((source.origin for source in wholes if source.origin), None)
        self.values.append(value)
        return value

    def constant(self, tensor: Tensor) -> Value:
        for value, known in self.constants.items():
            if known is tensor:
                return value
        value = self.add(None, tensor.shape, tensor.dtype)
        value.requires_grad = self.learns and tensor.requires_grad
        self.constants[value], self.versions[value] = tensor, version_of(tensor)
        return value

    def detach_from(self, tensors: Sequence[Tensor]) -> None:
        """Copy the constants that share memory with `tensors`, which are about to change."""
        memory = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        for value, tensor in self.constants.items() if memory else ():
            if tensor.untyped_storage().data_ptr() in memory:
                self.constants[value] = tensor.clone()

    def compute(self, name: str, function: Callable[..., Tensor], *wholes: Value) -> Value:
        """Add a function of whole values, whose shape is found by trying it."""
        trial, workspace = self.attempt(function, wholes)
        op = Function(name, function, workspace)
        return self.add(op, trial.shape, trial.dtype, wholes=wholes)

    def attempt(self, function: Callable[..., Any], wholes: Sequence[Value]) -> tuple[Any, int]:
        """What a function of whole values returns for stand-ins, and its workspace."""
        if not any(value.origin for value in wholes):
            return function(*map(self.stand_in, wholes)), 0
        self.loaded += loading_bytes()
        blanks = [torch.empty(value.shape, dtype=value.dtype, device="meta") for value in wholes]
        return measure(function, blanks)

    def locate(self, frames: Iterable[FrameType]) -> str:
        """The first layer that is running in `frames`, as the start of a message."""
        for layer in (frame.f_locals.get("self") for frame in frames):
            if name := self.layers.get(id(layer)):
                return f'layer "{name}" ({type(layer).__name__}): '
        return ""

    def stand_in(self, value: Value, by_region: bool = False) -> Tensor:
        """Something to try an operator on: one voxel of a volume, or all of a whole value."""
        if by_region:
            return torch.ones(*value.leading, *[1] * self.axes, dtype=value.dtype, device=HOST)
        if value in self.constants:
            return self.constants[value].detach().to(HOST)
        return torch.ones(value.shape, dtype=value.dtype, device=HOST)

    def live(self) -> list[Value]:
        """The values that the outputs depend on, in the order of their making."""
        needed = {*self.outputs, *(value for value, _ in self.updates)}
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.inputs, value.wholes)
        return [value for value in self.values if value in needed]

    @property
    def is_global(self) -> bool:
        """Whether the model takes statistics over its whole input, so that patches would differ."""
        return any(
            isinstance(value.op, Reduction)
            or (isinstance(value.op, Operator) and value.op.is_global)
            for value in self.live()
        )

    def voxel_map(self, value: Value) -> npt.NDArray[np.float64]:
        """The affine matrix from the voxel indices of a volume to those of the first input.

        Another input, or a volume made from statistics alone, is taken to cover the first input.
        """
        known: dict[Value, list[Ruler | None]] = {}
        for one in self.values[: value.index + 1]:
            if one.volume:
                known[one] = [self._ruler(one, axis, known) for axis in range(self.axes)]
        matrix = np.zeros((self.axes + 1, self.axes + 1))
        matrix[-1, -1] = 1
        free = [axis for axis in range(self.axes) if all(r.axis != axis for r in known[value] if r)]
        for axis, found in enumerate(known[value]):
            ruler = found or self._covering(free.pop(0), value.spatial[axis])
            matrix[ruler.axis, [axis, -1]] = ruler.scale, ruler.shift
        if np.linalg.matrix_rank(matrix) <= self.axes:  # It joins inputs that were turned apart.
            return np.eye(self.axes + 1)
        return matrix

    def _covering(self, axis: int, size: int) -> Ruler:
        first = self.values[0].spatial[axis]
        return Ruler(axis, first).follow(stretch(first / size), size)

    def _ruler(
        self, value: Value, axis: int, known: dict[Value, list[Ruler | None]]
    ) -> Ruler | None:
        """From the input that is surest of its place, as a U-Net's skip connection is."""
        size, op = value.spatial[axis], value.op
        if not isinstance(op, Operator):
            return self._covering(axis, size)
        if op.covers and (covered := known[op.covers][axis]):
            return covered.follow(stretch(covered.size / size), size)
        found = []
        for at, source in enumerate(value.inputs):
            ruler, link = source.volume and known[source][op.input_axis(axis)], op.link(at, axis)
            if ruler and (ruler.size > 1 or size == 1 or link != Link()):  # Or it is broadcast.
                found.append(ruler.follow(link, size))
        return min(found, key=lambda ruler: ruler.coarsest, default=None)
