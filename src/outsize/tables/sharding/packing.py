"""Join a message's small tensors, since each one that travels alone has a fixed cost."""

from collections.abc import Sequence

import torch
from torch import Tensor

_WORTH_ITS_OWN = 1 << 20  # bytes, from which a copy costs more than it saves


def pack(message: Sequence[Tensor]) -> list[Tensor]:
    """Return a list of contents, then one tensor for each dtype, device and shape of row."""
    groups: dict[object, tuple[int, list[Tensor]]] = {}
    contents: list[int] = []  # each tensor's group and length
    for place, tensor in enumerate(message):
        length, *row = tensor.shape
        kind = place if tensor.nbytes >= _WORTH_ITS_OWN else (tensor.dtype, tensor.device, *row)
        number, group = groups.setdefault(kind, (len(groups), []))
        group.append(tensor)
        contents += (number, length)
    joined = [group[0] if len(group) == 1 else torch.cat(group) for _, group in groups.values()]
    return [torch.tensor(contents, dtype=torch.int64, device="cpu"), *joined]


def unpack(packed: Sequence[Tensor]) -> list[Tensor]:
    """The message again, as views of what arrived."""
    contents, joined = packed[0].tolist(), packed[1:]
    numbers = contents[::2]
    lengths: list[list[int]] = [[] for _ in joined]
    for number, length in zip(numbers, contents[1::2], strict=True):
        lengths[number].append(length)
    parts = [iter(t.split_with_sizes(sizes)) for t, sizes in zip(joined, lengths, strict=True)]
    return [next(parts[number]) for number in numbers]
