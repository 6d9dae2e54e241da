"""A model as a list of steps on single numbers, which one kernel runs for many rows at once.

While a tape is built, a tensor is stood for by one of the same shape whose elements are codes: the
slot of that number, and which of three sample rows it belongs to. Torch's own operators then
rearrange the codes, at no cost to the tape, and an operator that mixes rows is found out.
"""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import STEP_WORDS, Step
from outsize.kernels.jobs import Tape as Job
from outsize.kernels.launch import launch, load
from outsize.kernels.target import host

ROWS = 3
_ANY_ROW, _CODES_PER_SLOT = ROWS, ROWS + 1
_MOST_TERMS = 1 << 20
LARGE_LAYER = 1 << 16  # weights
MOST_MULTIPLICATIONS = 1 << 22  # for each row
_MOST_STEPS = 4096
_WORTH_THREADS = 1 << 23  # multiplications
_NARROW, _WIDE = Kernel("tape_narrow"), Kernel("tape_wide")

Slots = NDArray[np.int64]
Values = Mapping[object, Any]
"""The constants of one version of the model, by the keys that the builder was given."""


class Unsuitable(Exception):
    """The model is better left to torch."""


@dataclass
class _Step:
    kind: Step
    into: Slots
    terms: Slots  # a row for each of `into`, or one for all
    words: Callable[[Values], Sequence[int]]
    reads_slots: bool = True


class Builder:
    def __init__(self) -> None:
        self.multiplications = self.calls = 0
        self._steps: list[_Step] = []
        self._slots = self._spare = self._terms = self._constant_count = 0
        self._constants: dict[object, tuple[int, Tensor | None]] = {}  # with the first's place
        self._made: dict[object, Slots] = {}

    def constant(self, value: Tensor | float, key: object = None) -> Tensor:
        """With a `key`, another version may have other values there."""
        tensor = torch.as_tensor(value, dtype=torch.float32)
        own = repr(value) if key is None else key
        if own not in self._constants:
            self._constants[own] = self._constant_count, tensor if key is None else None
            self._constant_count += tensor.numel()
            self._spend(tensor.numel())
        places = self._constants[own][0] + torch.arange(tensor.numel()).view(tensor.shape)
        return (-1 - places) * _CODES_PER_SLOT + _ANY_ROW

    def load(self, array: int, shape: Sequence[int]) -> Tensor:
        """The float32 input with this number, whose rows have this shape."""
        columns = np.arange(size := int(np.prod(shape)))[:, None]
        slots = self._add(Step.LOAD, size, columns, lambda _: (array, size), reads_slots=False)
        return codes_of(slots).view(ROWS, *shape)

    def pool(self, width: int, columns: Slots, words: Callable[[Values], Sequence[int]]) -> Tensor:
        """[rows, width], from these columns of an input of ids."""
        return codes_of(self._add(Step.POOL, width, columns[None], words, reads_slots=False))

    def save(self, array: int, codes: Tensor) -> None:
        slots = slots_by_row(self.in_slots(codes))
        self._steps.append(_Step(Step.SAVE, slots[:0], slots[:, None], lambda _: (array,)))

    def in_slots(self, codes: Tensor) -> Tensor:
        """The same values, none of which is a constant."""
        return self.each(Step.MUL, codes, self.constant(1)) if (codes < 0).any() else codes

    def each(self, kind: Step, *operands: Tensor) -> Tensor:
        """Element by element."""
        return self.reduce(kind, torch.stack(torch.broadcast_tensors(*operands), -1))

    def call(self, name: str, codes: Tensor) -> Tensor:
        """A function of the C library, such as `expf`."""
        address = ctypes.cast(getattr(ctypes.CDLL("libm.so.6"), name), ctypes.c_void_p).value or 0
        self.calls += codes.numel() // ROWS
        return self.reduce(Step.CALL, self.in_slots(codes)[..., None], (address,))

    def reduce(self, kind: Step, terms: Tensor, words: Sequence[int] = ()) -> Tensor:
        """One result from each row of `terms`, along its last axis."""
        self._spend(terms.numel() // ROWS)
        slots, rows = _apart(terms.reshape(-1, terms.shape[-1]))
        distinct, places = _distinct(slots)
        made = self._add(kind, len(distinct), distinct, lambda _: words)
        return torch.from_numpy(made[places] * _CODES_PER_SLOT + rows).view(terms.shape[:-1])

    def dense(self, inputs: Tensor, key: object, weights: Tensor) -> Tensor:
        """`inputs` [count, K] by a view [K, N] of the constant under `key`, read in place."""
        slots, rows = _apart(self.in_slots(inputs))
        distinct, places = _distinct(slots)
        offset, (along, across) = 4 * int(weights.storage_offset()), weights.stride()
        is_large = along == 1 and weights.numel() >= LARGE_LAYER and not len(weights) % host().lanes
        self._spare = max(self._spare, len(weights) * is_large)

        def words(values: Values) -> Sequence[int]:
            return values[key].untyped_storage().data_ptr() + offset, across, along, is_large

        made = []
        for terms in distinct:
            if (
                same := (key, offset, along, across, weights.shape, terms.tobytes())
            ) not in self._made:
                self._made[same] = self._add(Step.DENSE, weights.shape[1], terms[None], words)
                self.multiplications += weights.numel()
            made.append(self._made[same])
        return torch.from_numpy(np.stack(made)[places] * _CODES_PER_SLOT + rows[:, None])

    def _add(
        self,
        kind: Step,
        count: int,
        terms: Slots,
        words: Callable[[Values], Sequence[int]],
        *,
        reads_slots: bool = True,
    ) -> Slots:
        if len(self._steps) >= _MOST_STEPS or not count or not terms.size:
            raise Unsuitable("it has too many steps, or an empty one")
        self._spend(count)
        into, self._slots = self._slots + np.arange(count), self._slots + count
        self._steps.append(_Step(kind, into, terms, words, reads_slots))
        return into

    def _spend(self, terms: int) -> None:
        self._terms += terms
        check_size(self._terms)

    def finish(self) -> "Tape":
        """Leave out what no output needs, and let a slot serve again after its last use."""
        last, steps = np.full(self._slots, -1), []
        for number, step in reversed(list(enumerate(self._steps))):
            is_needed = last[step.into] >= 0
            if step.kind not in (Step.SAVE, Step.POOL) and not is_needed.any():
                continue
            if step.kind not in (Step.SAVE, Step.POOL, Step.DENSE):
                step.into, step.terms = step.into[is_needed], step.terms[is_needed]
            read = step.terms[step.terms >= 0] if step.reads_slots else step.into[:0]
            for slots in (read, step.into):
                last[slots] = np.maximum(last[slots], number)
            steps.append((number, step, np.union1d(read, step.into)))
        places, free, top = np.zeros(self._slots, np.int64), np.empty(0, np.int64), 0
        for number, step, touched in reversed(steps):
            if (spent := _overwritten(step, last, number)) is not None:
                places[step.into], touched = places[spent], np.setdiff1d(touched, spent)
            else:
                lacking = max(len(step.into) - len(free), 0)
                free, top = np.append(free, top + np.arange(lacking)), top + lacking
                places[step.into], free = free[: len(step.into)], free[len(step.into) :]
            free = np.sort(np.append(free, places[touched[last[touched] == number]]))
            step.into = places[step.into]
            if step.reads_slots:
                step.terms = np.where(step.terms < 0, step.terms, places[step.terms.clip(0)])
        constants = [(key, own) for key, (_, own) in self._constants.items()]
        kept = [step for _, step, _ in reversed(steps)]
        return Tape(kept, top + self._spare, constants, self.multiplications)


def _overwritten(step: _Step, last: Slots, number: int) -> Slots | None:
    """A term of each result that nothing else needs. Its slot is still in the cache."""
    if step.kind not in (Step.ADD, Step.CHOOSE):
        return None
    own, others = step.terms[:, 0], step.terms[:, 1:]
    is_spent = (own >= 0).all() and (last[own] == number).all() and len(np.unique(own)) == len(own)
    return own if is_spent and ((others < 0) | (others == own[:, None])).all() else None


def check_size(numbers: int) -> None:
    """Call it before making codes, which take six times the memory of one row's numbers."""
    if numbers > _MOST_TERMS:
        raise Unsuitable("it computes too many numbers for each row")


def codes_of(slots: Slots) -> Tensor:
    """[rows, slots]"""
    return torch.from_numpy(slots * _CODES_PER_SLOT + np.arange(ROWS)[:, None])


def slots_by_row(codes: Tensor) -> Slots:
    """Those that every row has, if row `r` of `codes` belongs to sample row `r`."""
    if not codes.dim() or len(codes) != ROWS or not codes.numel():
        raise Unsuitable("a result does not have one row for each row of the inputs")
    slots, rows = _apart(codes.reshape(ROWS, -1))
    if (slots != slots[0]).any() or ((rows != np.arange(ROWS)) & (rows != _ANY_ROW)).any():
        raise Unsuitable("its rows are not independent")
    return slots[0]  # type: ignore[no-any-return]


def _apart(codes: Tensor) -> tuple[Slots, Slots]:
    """The slots of a matrix, and the one sample row to which each of its rows belongs."""
    slots, rows = np.divmod(codes.numpy(), _CODES_PER_SLOT)
    own = rows.min(axis=1, initial=_ANY_ROW)
    if ((rows != own[:, None]) & (rows != _ANY_ROW)).any():
        raise Unsuitable("its rows are not independent")
    return slots, own


def _distinct(slots: Slots) -> tuple[Slots, Slots]:
    whole = np.ascontiguousarray(slots).view(f"V{8 * slots.shape[1]}").ravel()
    _, firsts, places = np.unique(whole, return_index=True, return_inverse=True)
    return slots[firsts], places


def _zeros(*sizes: int) -> Tensor:
    """As the kernel reads them, whatever torch's defaults are."""
    return torch.zeros(sizes, dtype=torch.float32, device="cpu")


class Tape:
    def __init__(
        self,
        steps: Sequence[_Step],
        slots: int,
        constants: Sequence[tuple[object, Tensor | None]],
        multiplications: int,
    ) -> None:
        self.slots, self.multiplications, self.lanes = slots, multiplications, host().lanes
        self._constants, self._words = constants, [step.words for step in steps]
        self._arrays = [
            [np.ascontiguousarray(part, np.int32) for part in (s.into, s.terms)] for s in steps
        ]
        self._heads = [
            (s.kind, len(into) or len(terms), into.ctypes.data, terms.ctypes.data, terms.shape[1])
            for s, (into, terms) in zip(steps, self._arrays, strict=True)
        ]
        self.spaces = threading.local()
        for kernel in (_NARROW, _WIDE):
            load(kernel, apart=True)  # The compiler would stay in a served model's memory.

    def bind(self, values: Values) -> "Bound":
        steps = np.zeros((len(self._heads), STEP_WORDS), np.int64)
        for step, head, words in zip(steps, self._heads, self._words, strict=True):
            every = (*head, *words(values))
            step[: len(every)] = every
        parts = [values[key] if own is None else own for key, own in self._constants]
        constants = torch.cat([_zeros(0), *(part.detach().float().flatten() for part in parts)])
        job = steps.ctypes.data, len(steps), constants.data_ptr(), self.slots
        return Bound(self, job, (values, steps, constants))


class Bound(NamedTuple):
    """A tape with the constants of one version."""

    tape: Tape
    job: tuple[int, int, int, int]
    alive: object

    def run(self, arrays: Sequence[int], rows: int) -> bool:
        """`arrays` has the address and the last size of each input, and then of each output.

        False if an id or an offset is bad, or a row has yet to be verified.
        """
        tape, lanes = self.tape, self.tape.lanes
        parts = torch.get_num_threads() if rows * tape.multiplications > _WORTH_THREADS else 1
        if getattr(spaces := tape.spaces, "parts", 0) < parts:
            spaces.memory, spaces.parts = _zeros(parts, tape.slots, 2 * lanes), parts
            spaces.address = spaces.memory.data_ptr()
        words = (ctypes.c_int64 * len(arrays))(*arrays)
        job = Job(*self.job, spaces.address, ctypes.addressof(words), rows)
        return not launch(_WIDE if rows > lanes * parts else _NARROW, [(job, parts)])[0]
