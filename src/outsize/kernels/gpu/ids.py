from collections.abc import Sequence

from torch import Tensor

from outsize.kernels.gpu.operands import Ids


def resolve(lookups: Sequence[Ids]) -> Tensor:
    """Write the rows and bounds. Return each lookup's `BAD_ID | BAD_OFFSETS`, on the device.

    The other kernels stay within bounds whatever the flags say, so a caller can queue `pool` first
    and then wait once, for the flags of all its tables.
    """
    raise NotImplementedError
