"""The `.weight` of a table whose rows are not one fixed tensor."""

from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from outsize.devices.choice import HOST
from outsize.errors import UnsupportedError
from outsize.tables.rows import Initial, Rows, checked_rows
from outsize.tables.stores import Store

aten = torch.ops.aten
_Kind = TypeVar("_Kind", bound=Tensor)


def without_storage(
    kind: type[_Kind], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = HOST
) -> _Kind:
    if torch.is_inference_mode_enabled():  # It may become the alias of an ordinary tensor.
        with torch.inference_mode(False):
            return without_storage(kind, shape, dtype, device)
    return kind._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


class Handle(Tensor):
    """A parameter with no storage that leads optimizers to its store.

    It has the whole table's shape, or no rows if that is keyed. It takes part in autograd and
    accepts initialisers. Anything else is refused: an operation that succeeded on no elements would
    leave the table silently untouched.
    """

    store: Store
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, store: Store) -> "Handle":
        matrix = store.rows().matrix
        handle = without_storage(cls, (store.length or 0, matrix.shape[1]), matrix.dtype)
        handle.store = store
        return handle

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return Handle(args[0].store)
        if isinstance(args[0], Handle) and (drawn := _distribution(func, *args[1:])):
            args[0].store.restart(Initial(args[0].store.initial.seed, *drawn))
            return args[0]
        [handle, *_] = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Handle))
        raise handle._refusal(func)

    def _refusal(self, operation: object) -> UnsupportedError:
        return UnsupportedError(
            f"the weight of {self.store.kind} holds no values, so {operation} cannot run on it. "
            "Train it with an optimizer from outsize.optim, and with outsize.train.parallel in "
            "place of DistributedDataParallel; reach its rows with take, put and add; export it "
            "with outsize.bundles.save."
        )

    # Torch would answer these itself, with an error about an empty tensor or about subclasses.
    def __getitem__(self, index: Any) -> NoReturn:
        raise self._refusal("indexing")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise self._refusal("indexing")

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise self._refusal("numpy()")

    def tolist(self) -> NoReturn:
        raise self._refusal("tolist()")

    @property
    def data(self) -> Tensor:
        return Handle(self.store)

    @data.setter
    def data(self, value: Tensor) -> None:
        raise UnsupportedError(
            f"{self.store.kind}'s weight cannot be assigned. Use load_state_dict or put."
        )

    def convert(self, dtype: torch.dtype) -> None:
        """Change the dtype of this very object, which an optimizer or a tied table may hold."""
        self.store, self.grad = self.store.copy(dtype), None
        Tensor.data.__set__(self, Handle(self.store))  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return parameter(self.store.copy(self.dtype), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        entries = "" if self.store.is_paged else ", model.state_dict()"
        raise UnsupportedError(
            f"{self.store.kind} cannot be pickled. Use outsize.train.save{entries} or "
            "outsize.bundles.save, and build it in the worker that uses it."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        count, width = self.store.rows().matrix.shape
        if self.store.is_paged:
            return f"<weight of {self.store.kind}: rows of {width}, {self.dtype}>"
        here = " on this worker" if self.store.is_spread else ""
        return f"<weight of {self.store.kind}: {count} rows of {width}{here}, {self.dtype}>"


def _distribution(func: Any, *given: float) -> tuple[bool, float, float] | None:
    """Translate an initialiser into `Initial`'s (normal, shift, scale)."""
    if func in (aten.zero_.default, aten.fill_.Scalar, aten.uniform_.default, aten.normal_.default):
        first, second = (*given, *(0.0, 1.0)[len(given) :])
        if func is aten.normal_.default:
            return True, first, second
        return False, first, second - first if func is aten.uniform_.default else 0.0
    return None


def parameter(store: Store, requires_grad: bool = True) -> torch.nn.Parameter:
    return torch.nn.Parameter(Handle(store), requires_grad)


def rows_of(weight: Tensor) -> Rows:
    """The rows behind any table's weight."""
    if type(weight) is Handle:
        return weight.store.rows()
    return checked_rows(weight)


def store_of(weight: Tensor) -> Store:
    assert isinstance(weight, Handle)
    return weight.store


def is_keyed(weight: Tensor) -> bool:
    return type(weight) is Handle and weight.store.length is None


def is_paged(weight: Tensor) -> bool:
    return type(weight) is Handle and weight.store.is_paged


def is_spread(weight: Tensor) -> bool:
    """Whether other workers hold some of the rows."""
    return type(weight) is Handle and weight.store.is_spread
