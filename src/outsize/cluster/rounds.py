"""One round of messages from every worker to every worker."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from outsize.cluster.collectives import exchange
from outsize.cluster.membership import rank, size
from outsize.errors import ArgumentError, IdError

# One thing to say, with a tensor for each worker: the ids of one table, say.
Column = Sequence[Tensor]
_FAULTS = (ArgumentError, IdError)
_WORTH_ITS_OWN = 1 << 20  # bytes, from which a copy costs more than it saves


def all_to_all(columns: Sequence[Column], what: str) -> list[Column]:
    """Send entry `w` of each column to worker `w`. Entry `w` of each result is from worker `w`."""
    return list(zip(*send_messages(by_worker(columns), what), strict=True))


def to_all(tensor: Tensor) -> Column:
    """A column that gives every worker the same tensor."""
    return [tensor] * size()


def by_worker(columns: Sequence[Column]) -> list[list[Tensor]]:
    """Each worker's message: its entry of every column."""
    return [[column[worker] for column in columns] for worker in range(size())]


def send_messages(messages: Sequence[Sequence[Tensor]], what: str) -> list[list[Tensor]]:
    """As `all_to_all`, for when workers have different numbers of things to say."""
    incoming = _swap(messages, what)
    for worker, message in enumerate(incoming):
        if message and message[0].dtype == torch.uint8:
            kind, *text = message[0].tolist()
            raise _FAULTS[kind](f"on worker {worker}, {bytes(text).decode()}")
    return incoming


def _swap(messages: Sequence[Sequence[Tensor]], what: str) -> list[list[Tensor]]:
    me, outgoing = rank(), {}
    packed: dict[tuple[int, ...], list[Tensor]] = {}  # What goes to all is copied only once.
    for worker, message in enumerate(messages):
        if worker != me:
            if (same := tuple(map(id, message))) not in packed:
                packed[same] = pack(message)
            outgoing[worker] = packed[same]
    incoming = exchange(outgoing, outgoing, what=what)
    return [list(messages[me]) if w == me else unpack(incoming[w]) for w in range(size())]


@contextlib.contextmanager
def sharing_faults(what: str) -> Iterator[None]:
    """Send a fault in this worker's input in place of round `what`, which must come next.

    Every worker then raises it, and they remain in step, so a program may catch it and go on.
    """
    try:
        yield
    except _FAULTS as error:
        notice = [isinstance(error, IdError), *str(error).encode()]
        message = [torch.tensor(notice, dtype=torch.uint8, device="cpu")]
        _swap([message] * size(), what)
        raise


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
