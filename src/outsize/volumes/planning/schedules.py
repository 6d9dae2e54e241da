"""Choose which volumes to store, where, and the tiles of each pass.

A pass ends at each volume that is stored, summarised or returned, and computes again whatever lies
between that and the stored ones. Storing saves halos and repeats, but costs memory or disk.

With a GPU, tiles take its memory. Stored volumes take what they leave of it, and then the host's.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from outsize.volumes.graph import Graph, Operator, Reduction, Value
from outsize.volumes.planning.chains import Chain
from outsize.volumes.planning.costs import (
    CALL_LIMIT,
    GPU_THREADS,
    TIME_TO_CROSS,
    Choice,
    Costs,
    Order,
    order_of,
)
from outsize.volumes.regions import slabs

_TIME_TO_STORE, _TIME_TO_SPILL, _TIME_TO_FETCH = 0.15, 0.7, 0.4  # nanoseconds for a byte
_TILE_BYTES = 96 << 20  # for each thread; larger tiles gain nothing

Place = tuple[Literal["value", "gradient", "halo", "gradient halo"], int]
"""Something that takes room: a volume or its gradient, or the halos of the pass that ends there."""


class Limits(NamedTuple):
    room: int
    """Bytes of the host's, for tiles and stored volumes."""
    seams: tuple[int, ...]
    """Where the input's slabs start and end."""
    threads: int
    files: tuple[tuple[int, Order], ...]
    """The inputs and outputs that are files."""
    gpu_room: int | None = None


class Pass(NamedTuple):
    root: int
    backward: bool
    choice: Choice


@dataclass(frozen=True)
class Schedule:
    """Values go by index, so that a schedule serves every graph that was traced alike."""

    passes: tuple[Pass, ...]
    stored: frozenset[int]
    spilled: frozenset[Place]
    on_gpu: frozenset[Place]
    memory: int
    gpu_memory: int
    """Whichever of the two has the tiles is more than its room, if nothing fits."""
    disk: int


class _Item(NamedTuple):
    place: Place
    nbytes: int
    during: range
    reads: int
    suits_gpu: bool = False


class _Layout(NamedTuple):
    time: float
    passes: list[tuple[Chain, bool, Choice]]
    near: list[_Item]
    """In the memory that has the tiles."""
    far: list[_Item]
    """In the host's, while a GPU has the tiles."""
    spilled: list[_Item]


class _Planner:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.limits, self.live = limits, graph.live()
        self.on_gpu = limits.gpu_room is not None
        self.room = limits.room if limits.gpu_room is None else limits.gpu_room
        self.threads = GPU_THREADS if self.on_gpu else limits.threads
        self.files = {graph.values[index]: order for index, order in limits.files}
        self.reductions: dict[Value, list[Reduction]] = {}
        for value in self.live:
            if isinstance(value.op, Reduction):
                self.reductions.setdefault(value.inputs[0], []).append(value.op)
        self.ends = {*self.reductions} | {value for value in graph.outputs if value.volume}
        self.computed = [value for value in self.live if isinstance(value.op, Operator)]
        wrapped = {value.inputs[0] for value in self.computed if value.operator.wraps}
        compared = {
            value.inputs[0]
            for value in self.live
            if isinstance(value.op, Reduction) and value.op.needs_same_bits and value.requires_grad
        }
        self.forced = (wrapped | compared | _read_both_ways(self.computed)).intersection(
            self.computed
        )
        self.spread = {v for v in self.live if v.volume and (v.op or v not in self.files)}
        self.learns = any(value.requires_grad for value in graph.outputs)
        self._known: dict[Chain, tuple[Chain, dict[bool, Choice], int]] = {}

    def _costs(self, chain: Chain) -> Costs:
        reductions = self.reductions.get(chain.root, [])
        return Costs(chain, reductions, self.limits.seams, self.threads, self.on_gpu)

    def _assess(self, chain: Chain) -> tuple[Chain, dict[bool, Choice], int]:
        """Tiles that leave most room to stored volumes, and the bytes of a worker's halos."""
        if chain not in self._known:
            costs, room, choices = self._costs(chain), self.room, {}
            for backward in (False, True)[: 1 + (self.learns and chain.root.requires_grad)]:
                options = costs.options(backward, {})
                modest = options.best(min(room / 4, _TILE_BYTES * self.threads))
                large = options.best(room)
                choices[backward] = modest if modest.time < 1.5 * large.time else large
            halos: Counter[int] = Counter()
            for halo in chain.halos(self.limits.seams, self.spread):
                halos[halo.reader] += halo.nbytes
            self._known[chain] = chain, choices, max(halos.values(), default=0)
        return self._known[chain]

    def _slab_bytes(self, value: Value) -> int:
        size = value.spatial[0]
        return value.nbytes // size * max(b - a for a, b in slabs(self.limits.seams, size))

    def lay_out(self, stored: set[Value]) -> _Layout:
        roots = sorted(stored | self.ends, key=lambda value: value.index)
        assessed = [self._assess(Chain.ending_at(root, stored)) for root in roots]
        order = [(*one, False) for one in assessed] + [(*one, True) for one in assessed[::-1]]
        passes: list[tuple[Chain, bool, Choice]] = []
        items: list[_Item] = []
        uses: dict[tuple[Value, bool], list[int]] = defaultdict(list)
        for chain, choices, halo_bytes, backward in order:
            if backward not in choices:
                continue
            now = len(passes)
            passes.append((chain, backward, choices[backward]))
            for value in (chain.root, *chain.reads):
                uses[value, backward].append(now)
            if halo_bytes:
                place: Place = ("gradient halo" if backward else "halo", chain.root.index)
                items.append(_Item(place, halo_bytes * (1 + backward), range(now, now + 1), 3))
        for value in stored:
            forth, back, nbytes = uses[value, False], uses[value, True], self._slab_bytes(value)
            during = range(forth[0], len(passes) if back else forth[-1] + 1)
            small = nbytes // value.dtype.itemsize < CALL_LIMIT
            items.append(
                _Item(("value", value.index), nbytes, during, len(forth + back) - 1, small)
            )
            if back and value.requires_grad:
                during = range(back[0], back[-1] + 1)
                items.append(_Item(("gradient", value.index), nbytes, during, 3 * len(back), small))
        return self._place(passes, items)

    def _place(self, passes: list[tuple[Chain, bool, Choice]], items: Iterable[_Item]) -> _Layout:
        """Memory goes first to what is read most for the time that it takes up room."""
        free = [self.room - choice.memory for _, _, choice in passes]
        time = sum(choice.time for _, _, choice in passes) - 1e15 * sum(min(n, 0) for n in free)
        free_far = [self.limits.room] * len(passes)
        near, far, spilled = [], [], []
        for item in sorted(
            items, key=lambda item: (len(item.during) / (2 + item.reads), item.place)
        ):
            crossing = self.on_gpu * (1 + item.reads) * TIME_TO_CROSS
            if (item.suits_gpu or not self.on_gpu) and _claim(free, item):
                time += item.nbytes * _TIME_TO_STORE / (GPU_THREADS if self.on_gpu else 1)
                near.append(item)
            elif self.on_gpu and _claim(free_far, item):
                time += item.nbytes * (_TIME_TO_STORE + crossing)
                far.append(item)
            else:
                time += item.nbytes * (_TIME_TO_SPILL + item.reads * _TIME_TO_FETCH + crossing)
                spilled.append(item)
        return _Layout(time, passes, near, far, spilled)

    def search(self) -> set[Value]:
        """Start from storing what is dear to compute, and change one volume at a time."""
        uses = Counter(source for value in self.computed for source in value.inputs)
        dear = {v for v in uses if isinstance(v.op, Operator) and v.operator.time_per_voxel}
        shared = {v for v in self.computed if uses[v] + (v in self.ends) > 1}
        stored = dear | self.forced
        best = self.lay_out(stored).time
        for _ in range(4):
            before = best
            for value in sorted((dear | shared) - self.forced, key=lambda v: (-v.nbytes, v.index)):
                if (time := self.lay_out(stored ^ {value}).time) < best:
                    best, stored = time, stored ^ {value}
            if best > 0.99 * before:
                break
        return stored

    def settle(self, stored: set[Value]) -> Schedule:
        """Choose each pass's tiles again, now that it is known what it reads from files."""
        layout, passes = self.lay_out(stored), []
        spilled = frozenset(item.place for item in layout.spilled)
        on_disk = [value for value in stored if ("value", value.index) in spilled]
        files = {value: order_of(value.spill_order, value.axes) for value in on_disk} | self.files
        near, far, disk = (
            [
                sum(item.nbytes for item in items if now in item.during)
                for now in range(len(layout.passes))
            ]
            for items in (layout.near, layout.far, layout.spilled)
        )
        # A tile that reaches into another worker's slab, or wraps around, is a copy.
        is_alone = not self.on_gpu and len(self.limits.seams) <= 2
        at_hand = stored.difference(on_disk, self.forced) if is_alone else set()
        for (chain, backward, _), held in zip(layout.passes, near, strict=True):
            touched = {v: files[v] for v in (chain.root, *chain.reads) if v in files}
            choice = (
                self._costs(chain)
                .options(backward, touched, stored, at_hand)
                .best(self.room - held)
            )
            passes.append(Pass(chain.root.index, backward, choice))
        peak = max(one.choice.memory + held for one, held in zip(passes, near, strict=True))
        return Schedule(
            passes=tuple(passes),
            stored=frozenset(value.index for value in stored),
            spilled=spilled,
            on_gpu=frozenset(item.place for item in layout.near if self.on_gpu),
            memory=max(far) if self.on_gpu else peak,
            gpu_memory=peak if self.on_gpu else 0,
            disk=max(disk),
        )


def _read_both_ways(computed: list[Value]) -> set[Value]:
    """The inputs of permutations that something else bypasses, as in `x + x.transpose(2, 3)`.

    A pass holds one region of each volume, so it must not reach one by both ways.
    """
    found = set()
    for turn in computed:
        if any(turn.operator.input_axis(axis) != axis for axis in range(turn.axes)):
            before = {turn}
            for value in reversed(computed):
                before.update(value.inputs if value in before else ())
            sources = before - {turn}
            if any(not sources.isdisjoint(v.inputs) for v in computed if v not in before):
                found.add(turn.inputs[0])
    return found


def _claim(free: list[int], item: _Item) -> bool:
    """Take room for as long as the item lives, if there is any."""
    if any(free[now] < item.nbytes for now in item.during):
        return False
    for now in item.during:
        free[now] -= item.nbytes
    return True


def make_schedule(graph: Graph, limits: Limits) -> Schedule:
    planner = _Planner(graph, limits)
    if planner.room > 0:
        found = planner.settle(planner.search())
        if (found.gpu_memory if planner.on_gpu else found.memory) <= planner.room:
            return found
    # Passes of one operator have the narrowest halos.
    sources = {source for value in planner.computed for source in value.inputs}
    return planner.settle(planner.forced | sources.intersection(planner.computed))
