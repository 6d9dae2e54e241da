"""The blocks of sums that convolutions keep in registers, and what a step of each costs.

One kernel holds the code of every block that fits the processor. A job picks one by its number.
"""

from typing import NamedTuple

from outsize.kernels.target import Target

_LATENCY = 4  # cycles from one multiply-add to the next on the same sum


class Block(NamedTuple):
    """`channels` × `vectors` of results.

    With a `reach` of 1 the vectors follow each other in memory. Otherwise they lie below each
    other, and each vector that is loaded serves `reach` rows of the filter.
    """

    channels: int
    vectors: int
    reach: int = 1

    def cycles(self, target: Target) -> float:
        loads = _load_slots(target) * (self.vectors + self.reach - 1) + self.channels * self.reach
        return _cycles(self.channels * self.vectors * self.reach, loads)


class Grid(NamedTuple):
    """The dot products of each of `lefts` arrays with each of `rights` others."""

    lefts: int
    rights: int

    def cycles(self, target: Target) -> float:
        return _cycles(self.lefts * self.rights, _load_slots(target) * (self.lefts + self.rights))


class Form(NamedTuple):
    """Winograd's algorithm along one axis: `results` of a filter of `taps`, in `points` products.

    The polynomials are evaluated at 0, at plus and minus each of `roots`, and at infinity.
    """

    results: int
    taps: int
    roots: tuple[float, ...] = ()

    @property
    def points(self) -> int:
        return self.results + self.taps - 1


# These roots are exact in binary, and round far less than the customary 1 and 2.
FORMS = (Form(4, 3, (0.625, 1.5)), Form(2, 3, (1.0,)), Form(1, 1))
"""Along the planes. The first is also that of the rows."""


GRADIENT_STRIP = 64
"""The columns in a strip of a weight gradient. As a constant, it takes no registers."""


def winograd_block(target: Target) -> Block:
    return Block(8 if target.registers == 32 else 4, 3)


def blocks_for(target: Target) -> tuple[Block, ...]:
    if target.registers == 32:
        flat = [(1, 12), (2, 12), (3, 8), (4, 6), (8, 3)]
        tall = [(1, 16, 2), (1, 16, 3), (1, 16, 5), (1, 16, 7), (2, 12, 3), (1, 10, 3), (1, 10, 5)]
    else:
        flat = [(1, 12), (2, 6), (3, 4), (4, 3)]
        tall = [(1, 12, 2), (1, 12, 3), (1, 10, 5), (1, 8, 7)]
    return tuple(Block(*shape) for shape in (*flat, *tall))


def grids_for(target: Target) -> tuple[Grid, ...]:
    if target.registers == 32:
        return tuple(map(Grid._make, [(1, 4), (1, 9), (2, 9), (3, 3), (3, 9), (4, 6), (5, 5)]))
    return tuple(map(Grid._make, [(1, 4), (1, 9), (2, 6), (3, 3), (3, 4), (4, 3), (5, 2)]))


def _load_slots(target: Target) -> float:
    """A vector at any address crosses a cache line this often, and then takes two slots."""
    return 1 + target.lanes / 16


def _cycles(products: int, loads: float) -> float:
    """Two multiply-adds and two loads go in a cycle, and they overlap nearly in full."""
    return max(products / 2, loads / 2, _LATENCY) + loads / 8
