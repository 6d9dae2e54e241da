"""Between the bytes of each protocol and arrays.

These are pure functions of picklable values, so the same one runs on the event loop for a small
request and in a child process for a large one. Bad bytes raise `ServingError` and nothing else.
"""

from operator import attrgetter
from typing import cast

from outsize.serve.servable import Arrays

__all__: list[str] = []

# Up to these sizes a codec takes about a millisecond, and runs on the event loop.
LIGHT_JSON_BYTES = 32 << 10
LIGHT_BINARY_BYTES = 256 << 10
LIGHT_JSON_VALUES = 1024
LIGHT_BINARY_VALUES = 16384
_SIZE = attrgetter("size")


def as_body(received: bytearray) -> bytes:
    """A large one is not copied, which would stall the loop. It becomes `bytes` in a child."""
    return cast(bytes, received) if len(received) > LIGHT_BINARY_BYTES else bytes(received)


def count_values(arrays: Arrays) -> int:
    return sum(map(_SIZE, arrays.values()))
