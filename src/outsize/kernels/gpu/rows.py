"""Read and write tiles of rows as float32, whatever their dtype.

bfloat16 is handled as its bits: Triton's interpreter would round it otherwise than a GPU does.
"""

import torch
import triton.language as tl

from outsize.kernels.gpu.launching import jit

STORED = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.uint16}


def tile_columns(width: int) -> int:
    """A tile's sides are powers of two. A wider row takes several tiles."""
    return min(1 << (width - 1).bit_length(), 128)


@jit
def load_rows(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    stored = tl.load(places, mask, other=0)
    if places.dtype.element_ty == tl.uint16:
        stored = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@jit
def store_rows(places: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Round to the nearest stored value, ties to even."""
    if places.dtype.element_ty == tl.uint16:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        value = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded)  # NaN stays NaN.
    tl.store(places, value.to(places.dtype.element_ty), mask)
