"""The table kernels in Triton: tensors in, results written in place.

Work is queued on the device's current stream, and only `coalesce` waits for it. Each function
serves all the tables that it is given in one launch for each dtype and width.

A loop gets the same addresses from torch's allocator again and again. So `resolve`, `pool` and
`update` return a function that queues the same work on the same stream once more, for whatever then
lies at those addresses. It holds none of their tensors.
"""

import importlib.util

from outsize.errors import UnsupportedError

if importlib.util.find_spec("triton") is None:
    raise UnsupportedError(
        "a table on a GPU needs Triton. Run `pip install triton`, or keep the table on the host."
    )

from outsize.kernels.gpu.ids import resolve
from outsize.kernels.gpu.launching import current_stream
from outsize.kernels.gpu.noise import fill
from outsize.kernels.gpu.operands import Bags, Gradient, Ids, Lookup, Step
from outsize.kernels.gpu.pooling import pool, weight_gradient
from outsize.kernels.gpu.rules import coalesce, update

__all__ = [
    "Bags",
    "Gradient",
    "Ids",
    "Lookup",
    "Step",
    "coalesce",
    "current_stream",
    "fill",
    "pool",
    "resolve",
    "update",
    "weight_gradient",
]
