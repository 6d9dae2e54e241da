"""Try a function on tensors without data, to learn its result's shape and the memory it takes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from outsize.torch_private import TorchDispatchMode, has_imported_compiler, pytree


def loading_bytes() -> int:
    """What torch will import for the next trial."""
    return 0 if has_imported_compiler() else 128 << 20


class _Meter(TorchDispatchMode):
    """Adds up every tensor that is made, inside composite operators too."""

    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            result = func.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = func(*args, **kwargs or {})
            self.nbytes += 0 if func.is_view else _size(result)
            if func.overloadpacket.__name__ == "convolution":  # It may unfold into a matrix.
                self.nbytes += args[1].shape[2:].numel() * _size(result if args[6] else args[0])
        return result


def _size(tensors: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(tensors) if isinstance(leaf, Tensor))


def measure(function: Callable[..., Any], operands: Sequence[Tensor]) -> tuple[Any, int]:
    """Try `function` on meta tensors. Return its result, and the bytes that it may need beside.

    Those allow for one more copy of each operand and each result, in another layout.
    """
    with _Meter() as meter:  # type: ignore[no-untyped-call]
        result = function(*operands)
    return result, meter.nbytes + _size(operands)
