"""Which parameters are tables, and which of them an optimizer of ours will step.

Neither fact is a subclass, so that a weight in RAM stays a plain `nn.Parameter`.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor

from outsize.tables.handle import Handle

_MARK = "_is_outsize_table"
_claims: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()


def mark_table(weight: Tensor) -> None:
    setattr(weight, _MARK, True)


def is_table(parameter: Tensor) -> bool:
    return hasattr(parameter, _MARK) or isinstance(parameter, Handle)


def claim(optimizer: object, parameters: Iterable[Tensor]) -> None:
    """Ask for compact gradients for as long as `optimizer`, which holds the parameters, lives."""
    _claims.setdefault(optimizer, set()).update(map(id, parameters))


def claimed() -> set[int]:
    """The `id` of every claimed parameter."""
    return set().union(*list(_claims.values()))
