"""Which kernels exist, and where their source is."""

from collections.abc import Iterable
from typing import NamedTuple

from outsize.errors import ArgumentError
from outsize.kernels import jobs

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
"""Of the dtypes in which a table can be trained."""
INT8 = "int8"
"""A bundle's rows of bytes, each followed by the float32 that they are multiplied by."""


class Operation(NamedTuple):
    module: str  # in `loops`; its function of the operation's name builds the kernel
    job: type
    dtypes: tuple[str, ...] = ()  # none if one kernel serves every dtype and width
    emitted: bool = False  # whether that one is written with `loops.emitter`, and not Numba
    tuned: bool = False  # whether that one is built by a function of the `Target`


_ALL, _PACKED = tuple(ITEM_BYTES), (INT8, "bfloat16")
OPERATIONS = {
    "resolve": Operation("ids", jobs.Resolve),
    "insert": Operation("ids", jobs.Insert),
    "admit": Operation("ids", jobs.Admit),
    "stamp": Operation("ids", jobs.Stamp),
    "move": Operation("ids", jobs.Move),
    "route": Operation("ids", jobs.Route),
    "order": Operation("orders", jobs.Order),
    "scatter": Operation("grouping", jobs.Scatter),
    "group": Operation("grouping", jobs.Group),
    "xxh64": Operation("hashing", jobs.Hash),
    "split": Operation("delimited", jobs.Split),
    "cell_keys": Operation("delimited", jobs.ReadCells),
    "cell_numbers": Operation("delimited", jobs.ReadCells),
    "cell_widths": Operation("delimited", jobs.ReadCells),
    "fingerprint": Operation("records", jobs.Fingerprint),
    "read_pieces": Operation("records", jobs.ReadPieces),
    "place": Operation("ids", jobs.Place),
    "erase": Operation("ids", jobs.Place),
    "fill": Operation("noise", jobs.Fill, _ALL),
    "pool": Operation("pooling", jobs.Pool, _ALL),
    "pool_max": Operation("pooling", jobs.Pool, _ALL),
    "pool_wide": Operation("pooling", jobs.Pool, (*_PACKED, "float16")),
    "pool_max_wide": Operation("pooling", jobs.Pool, _PACKED),
    "search": Operation("search", jobs.Search, (*_ALL, INT8)),
    "weight_gradient": Operation("pooling", jobs.Pool, _ALL),
    "coalesce": Operation("rules", jobs.Update, ("float32",)),
    "spread": Operation("orders", jobs.Spread, ("float32",)),
    "sgd": Operation("rules", jobs.Update, _ALL),
    "momentum": Operation("rules", jobs.Update, _ALL),
    "adagrad": Operation("rules", jobs.Update, _ALL),
    "rowwise_adagrad": Operation("rules", jobs.Update, _ALL),
    "adam": Operation("rules", jobs.Update, _ALL),
    "distinct": Operation("fields", jobs.Distinct),
    "fields": Operation("fields", jobs.Fields, ("float32",)),
    "fields_gradient": Operation("fields", jobs.Fields, ("float32",)),
    "pairs": Operation("fields", jobs.Pairs, ("float32",)),
    "pairs_gradient": Operation("fields", jobs.Pairs, ("float32",)),
    "curves": Operation("fields", jobs.Curves, tuned=True),
    "curves_gradient": Operation("fields", jobs.Curves, tuned=True),
    "tape_narrow": Operation("tape", jobs.Tape, tuned=True),
    "tape_wide": Operation("tape", jobs.Tape, tuned=True),
    "convolve": Operation("convolution", jobs.Convolve, emitted=True),
    "correlate": Operation("convolution", jobs.Correlate, emitted=True),
    "winograd": Operation("winograd", jobs.Winograd, emitted=True),
    "winograd_gradient": Operation("winograd", jobs.Winograd, emitted=True),
    "transfer": Operation("transfer", jobs.Transfer, emitted=True),
    "pack": Operation("convolution", jobs.Pack, emitted=True),
    "moments": Operation("norms", jobs.Moments, emitted=True),
    "deactivate": Operation("norms", jobs.Deactivate, emitted=True),
}


class Kernel(NamedTuple):
    """The unit of compiling and of caching."""

    operation: str
    dtype: str = ""
    width: int = 0

    @property
    def name(self) -> str:
        return f"{self.operation}-{self.dtype}-{self.width}" if self.dtype else self.operation


def kernels_for(widths: Iterable[int], dtypes: Iterable[str]) -> list[Kernel]:
    """List every kernel that volumes, and tables of these widths and dtypes, can need."""
    widths, dtypes = list(widths), list(dtypes)
    for dtype in dtypes:
        if dtype not in (known := (*_ALL, INT8)):
            raise ArgumentError(f'"{dtype}" is not a row dtype. Use {", ".join(known)}.')
    for width in widths:
        if width < 1:
            raise ArgumentError(f"a width must be at least 1, not {width}.")
    found = [Kernel(name) for name, operation in OPERATIONS.items() if not operation.dtypes]
    found += [
        Kernel(name, dtype if dtype in operation.dtypes else "float32", width)
        for dtype in dtypes
        for width in widths
        for name, operation in OPERATIONS.items()
        if dtype in operation.dtypes or (operation.dtypes == ("float32",) and dtype != INT8)
    ]
    return list(dict.fromkeys(found))
