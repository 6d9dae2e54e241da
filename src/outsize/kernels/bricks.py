"""Cut a convolution into bricks whose staged planes stay in the second-level cache."""

from outsize.kernels.jobs import Bricks, Window
from outsize.kernels.stencils import Stencil

LINE_BYTES = 64
_CACHE_BYTES = 448 << 10
_LAYER_FLOATS = 12 << 10
_LONGEST_ROW = 512


def cut(
    stencil: Stencil, *, sheets: int, wanted: int, rows: int, units: tuple[int, int] = (1, 1)
) -> Bricks:
    """Leave room for `sheets` planes of results, and make `wanted` bricks if that costs little.

    A brick has at least about `rows` rows, and multiples of `units` rows and columns.
    """
    z, y, x = stencil.z, stencil.y, stencil.x
    area = min(_CACHE_BYTES // (4 * (z.span * stencil.layers + sheets)), _LAYER_FLOATS)
    rows = min(y.positions, max(rows, 8, units[0]))
    longest = min(max(area // (rows + y.halo) - x.halo, 32, 2 * x.halo), _LONGEST_ROW)
    columns = _even_share(x.positions, longest, units[1])
    rows = _even_share(y.positions, max(area // (columns + x.halo) - y.halo, rows), units[0])
    down, across = -(-y.positions // rows), -(-x.positions // columns)
    piles = stencil.samples * stencil.groups * down * across
    planes = _even_share(z.positions, max(-(-z.positions * piles // wanted), 4 * z.halo), 1)
    deep = -(-z.positions // planes)
    whole = z.positions, y.positions, x.positions
    return Bricks(piles * deep, stencil.groups, *whole, planes, rows, columns, deep, down, across)


def window_of(stencil: Stencil, bricks: Bricks, *, aligned: bool, slack: int) -> Window:
    """`slack` floats after a layer's rows may be read, for results that are thrown away."""
    z, y, x = stencil.z, stencil.y, stencil.x
    columns = bricks.columns + x.halo
    pitch = odd_lines(4 * columns) // 4 if aligned else columns
    layer_bytes = odd_lines(4 * ((bricks.rows + y.halo) * pitch + slack))
    return Window(
        stencil.inputs,
        *(z.start, y.start, x.start),
        *(z.step, y.step, x.step),
        *(z.span, y.layers, x.layers),
        *(y.halo, columns, pitch, layer_bytes, stencil.layers * layer_bytes),
    )


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def odd_lines(size: int) -> int:
    """Round bytes up to an odd number of cache lines: such strides spread over the whole cache."""
    return (-(-size // LINE_BYTES) | 1) * LINE_BYTES


def _even_share(size: int, most: int, unit: int) -> int:
    """Return the multiple of `unit` that cuts `size` most evenly into pieces of about `most`."""
    pieces = -(-size // max(most - most % unit, unit))
    return round_up(-(-size // pieces), unit)
