"""What crosses a child's channel: a length, then a pickle. Both ends are ours."""

import pickle
import struct

LENGTH = struct.Struct("<Q")


def frame(value: object) -> tuple[bytes, bytes]:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)), data
