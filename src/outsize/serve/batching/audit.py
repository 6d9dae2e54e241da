"""Find out whether joining changes a signature's answers, from requests that also run alone.

A setting only says that it does not. No clock or process.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from outsize.serve.batching.lists import are_copies
from outsize.serve.servable import Array, Arrays, Lists

FIRST_BATCHES = 8
SAMPLE_EVERY = 100
# Another batch size may sum in another order. A float64 may have been computed as a float32.
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
_TOLERANCE = 1e-4

_Axis = tuple[str, int]


class Kind(Enum):
    """That one kind of batch has kept its answers says nothing of the others."""

    COPIES = "of one row, repeated"
    MIXED = "of rows that differ"
    PADDED = "of requests that differ in length"
    SPLIT = "of a part of one request"


@dataclass(eq=False)
class Check:
    """One batch, while its requests run again alone."""

    kind: Kind
    inputs: Arrays
    outputs: Arrays
    left: int
    """How many have yet to agree."""

    def __post_init__(self) -> None:
        self.scales = {name: _typical_size(array) for name, array in self.outputs.items()}


class Audit:
    def __init__(self, pads: bool, ragged: Sequence[Lists] = ()) -> None:
        self._ragged = ragged
        self.joins, self.pads = True, pads
        # By output, since a request may ask for only some.
        self._passed: Counter[tuple[Kind, str]] = Counter()
        self._trusted = 0
        # For each axis of an output, the inputs' axes whose length it has always had, and None
        # if padding has never changed it.
        self._follows: dict[_Axis, set[_Axis | None]] = {}

    def kind(self, joined: Arrays, outputs: Iterable[str], is_padded: bool) -> Kind:
        if is_padded:
            return Kind.PADDED
        if self._has_passed(Kind.MIXED, outputs):
            return Kind.MIXED
        return Kind.COPIES if are_copies(self._ragged, joined) else Kind.MIXED

    def due(self, kind: Kind, outputs: Iterable[str], requests: int) -> Sequence[int]:
        """Which of a batch's requests are to run alone: all at first, and later seldom one."""
        if not self._has_passed(kind, outputs):
            return range(requests)
        self._trusted += 1
        turn, rest = divmod(self._trusted, SAMPLE_EVERY)
        return () if rest else (turn % requests,)

    def trim(self, joined: Arrays, request: Arrays, answer: Arrays) -> Arrays | None:
        """`answer` without what padding has added. None if checks have yet to show what that is."""
        trimmed = {}
        for name, array in answer.items():
            spans = [slice(None)]
            for axis, size in enumerate(array.shape[1:], 1):
                sizes = set(self._lengths((name, axis), size, joined, request).values())
                if len(sizes) != 1:
                    return None
                spans.append(slice(sizes.pop()))
            trimmed[name] = array[tuple(spans)]
        return trimmed

    def compare(self, check: Check, request: Arrays, answer: Arrays, alone: Arrays) -> str | None:
        """The name of an output in which `answer`, untrimmed, is not what `request` got alone."""
        for name, array in answer.items():
            wanted = alone[name]
            if check.kind is Kind.PADDED and array.ndim == wanted.ndim:
                for axis, size in enumerate(array.shape[1:], 1):
                    lengths = self._lengths((name, axis), size, check.inputs, request)
                    fitting = {key for key, n in lengths.items() if n == wanted.shape[axis]}
                    if not fitting:
                        return name
                    self._follows[name, axis] = fitting
                array = array[(slice(None), *map(slice, wanted.shape[1:]))]
            if not _is_close(array, wanted, check.scales[name]):
                return name
        check.left -= 1
        if not check.left:
            self._passed.update((check.kind, name) for name in answer)
        return None

    def forbid(self, kind: Kind) -> bool:
        """Returns whether that is news."""
        before = self.joins, self.pads
        self.joins, self.pads = self.joins and kind is Kind.PADDED, False
        return before != (self.joins, self.pads)

    def _has_passed(self, kind: Kind, outputs: Iterable[str]) -> bool:
        return all(self._passed[kind, name] >= FIRST_BATCHES for name in outputs)

    def _lengths(
        self, axis: _Axis, size: int, joined: Arrays, request: Arrays
    ) -> dict[_Axis | None, int]:
        """How long an output's `axis` would be alone, by each explanation that still stands."""
        lengths: dict[_Axis | None, int] = {None: size}
        for name, array in joined.items():
            for index in range(1, array.ndim):
                if array.shape[index] == size:
                    lengths[name, index] = request[name].shape[index]
        return {key: n for key, n in lengths.items() if key in self._follows.get(axis, lengths)}


def _is_exact(array: Array) -> bool:
    return array.dtype.kind in "biuO"


def _typical_size(array: Array) -> float:
    """A value near 0 has the rounding errors of the larger ones that cancelled in it."""
    if _is_exact(array):
        return 0
    # Each size counts once, or a ReLU's zeros or a mask's constant would be the typical one.
    sizes = np.unique(np.abs(array[np.isfinite(array)]).astype(np.float64))
    return float(np.median(sizes)) if sizes.size else 0


def _is_close(found: Array, wanted: Array, scale: float) -> bool:
    if found.shape != wanted.shape or _is_exact(wanted):
        return np.array_equal(found, wanted)
    tolerance = _TOLERANCES.get(wanted.dtype.name, _TOLERANCE)
    if wanted.itemsize < 4:
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
    return np.allclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)
