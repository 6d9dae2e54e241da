"""A table's `.weight`, and the way from it to the rows.

A weight whose rows are one fixed tensor is a plain `nn.Parameter`, which is only marked as a
table's. Any other is a `Handle`.
"""

import functools
import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from outsize.cluster.collectives import gather_objects
from outsize.devices.choice import HOST
from outsize.errors import UnsupportedError
from outsize.tables.rows import Initial, Rows, checked_rows
from outsize.tables.stores.base import Store
from outsize.tables.stores.memory import PlainStore
from outsize.tables.stores.read_only import SOURCE
from outsize.torch_private import NO_TORCH_FUNCTION, pytree, without_values

aten = torch.ops.aten
_Kind = TypeVar("_Kind", bound=Tensor)
_MARK = "_is_outsize_table"


class Claimant(Protocol):
    """One of our optimizers."""

    def _settle(self) -> object:
        """Show each table's store the state that is kept for its rows."""


_claims: weakref.WeakKeyDictionary[Claimant, set[int]] = weakref.WeakKeyDictionary()


def without_storage(
    kind: type[_Kind], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = HOST
) -> _Kind:
    """A tensor of this subclass that has a shape but no values."""
    if torch.is_inference_mode_enabled():  # It may become the alias of an ordinary tensor.
        with torch.inference_mode(False):
            return without_storage(kind, shape, dtype, device)
    return without_values(kind, shape, dtype, device)


class _Unbounded(tuple[int, ...]):
    """A keyed table's shape. Its 0 is no reason for an initialiser to skip the table."""

    def __contains__(self, size: object) -> bool:
        return size in self[1:]

    def numel(self) -> int:
        return math.prod(self)


class Handle(Tensor):
    """A parameter with no storage that leads optimizers to its store.

    It has the whole table's shape, or no rows if that is keyed. It takes part in autograd and
    accepts initialisers. Anything else is refused: an operation that succeeded on no elements would
    leave the table silently untouched.
    """

    store: Store
    taken_at: object = None
    """For an entry of a `state_dict`: the table's `edition` then."""
    __torch_function__ = NO_TORCH_FUNCTION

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
            store, generator = args[0].store, (kwargs or {}).get("generator")
            seed = _next_seed(store, generator) if drawn[2] else store.initial.seed
            store.restarts += 1
            store.restart(Initial(seed, *drawn))
            return args[0]
        [handle, *_] = (
            leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Handle)
        )
        raise handle._refusal(func)

    def _refusal(self, operation: object) -> UnsupportedError:
        return UnsupportedError(
            f"the weight of {self.store.kind} holds no values, so {operation} cannot run on it. "
            "Train it with an optimizer from outsize.optim, and with outsize.train.parallel in "
            "place of DistributedDataParallel; reach its rows with take, put and add; export it "
            "with outsize.bundles.save."
        )

    @functools.cached_property
    def shape(self) -> Any:  # type: ignore[override]
        size = super().size()
        return _Unbounded(size) if self.store.length is None else size

    # Initialisers that cannot work ask for these first, and would then skip the table or spoil it.
    def size(self, dim: int | None = None) -> Any:
        if self.store.length is None and dim in (0, -2):
            raise UnsupportedError(
                "a keyed table has no fixed number of rows, which xavier_* and kaiming_* ask for. "
                "Give normal_ or uniform_ the spread that you want. row_count counts its keys."
            )
        return super().size() if dim is None else super().size(dim)

    def ndimension(self) -> NoReturn:
        raise self._no_initialiser("orthogonal_, sparse_ and eye_")

    def new_tensor(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._no_initialiser("trunc_normal_")

    def uniform_(self, *args: Any, **kwargs: Any) -> Tensor:
        # In torch 2.11, trunc_normal_ begins with this, and nothing earlier tells it apart.
        if sys._getframe(1).f_code.co_name == "_no_grad_trunc_normal_":
            raise self._no_initialiser("trunc_normal_")
        return super().uniform_(*args, **kwargs)

    def _no_initialiser(self, names: str) -> UnsupportedError:
        return UnsupportedError(
            f"the weight of {self.store.kind} holds no values, so {names} cannot run on it. Use "
            "normal_, uniform_ or constant_, or put the rows."
        )

    # Torch would answer these itself, with an error about an empty tensor or about subclasses.
    def __getitem__(self, index: Any) -> Tensor:
        if type(index) is not int or index != self.store.padding_idx:
            raise self._refusal("indexing")
        row = without_storage(_PaddingRow, tuple(self.shape[1:]), self.dtype)
        row.handle = self
        return row

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].fill_(value)

    @property
    def edition(self) -> object:
        """Changes with the rows. An initialiser that goes through `.data` leaves the version."""
        return self._version, self.store.initial

    def clear_padding(self) -> None:
        """A keyed table has no such row, and one that continues keeps its own."""
        from outsize.tables.access import load_rows  # which builds on handles

        store = self.store
        if store.padding_idx is not None and store.length is not None and not store.continues:
            zero = torch.zeros(1, self.shape[1], device=HOST)
            load_rows(self, torch.tensor([store.padding_idx], device=HOST), zero)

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
        old, self.store, self.grad = self.store, self._copy(dtype), None
        self.store.has_spare_seed, self.store.states = old.has_spare_seed, old.states
        Tensor.data.__set__(self, Handle(self.store))  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return parameter(self._copy(self.dtype), self.requires_grad)

    def _copy(self, dtype: torch.dtype) -> Store:
        twin = self.store.copy(dtype)
        twin.padding_idx = self.store.padding_idx
        return twin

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


class _PaddingRow(Tensor):
    """`weight[padding_idx]`, which many models' initialisers set to zero."""

    handle: Handle
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        [row, *_] = (leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if func in (aten.detach.default, aten.alias.default):
            return row.handle[row.handle.store.padding_idx]
        if _distribution(func, *args[1:]) != (False, 0, 0):
            raise row.handle._refusal(func)
        row.handle.clear_padding()
        return row


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A non-negative int64 from `generator`, or else from torch's on the host."""
    device = HOST if generator is None else generator.device
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


def _next_seed(store: Store, generator: torch.Generator | None) -> int:
    """As in torch, each initialiser gives new rows. Only the first may use a table's `seed=`."""
    is_spare, store.has_spare_seed = store.has_spare_seed, False
    if is_spare and generator is None:
        return store.initial.seed
    seed = draw_seed(generator)
    return gather_objects(seed, what="initialising a sharded table")[0] if store.is_spread else seed


def _distribution(func: Any, *given: float) -> tuple[bool, float, float] | None:
    """Translate an initialiser into `Initial`'s (normal, shift, scale)."""
    if func in (aten.zero_.default, aten.fill_.Scalar, aten.uniform_.default, aten.normal_.default):
        first, second = (*given, *(0.0, 1.0)[len(given) :])
        if func is aten.normal_.default:
            return True, first, second
        return False, first, second - first if func is aten.uniform_.default else 0.0
    return None


def parameter(store: Store, requires_grad: bool = True) -> torch.nn.Parameter:
    """A weight over `store`, which any table of its shape may be assigned."""
    return torch.nn.Parameter(Handle(store), requires_grad)


def rows_of(weight: Tensor) -> Rows:
    """The rows behind any table's weight."""
    if type(weight) is Handle:
        return weight.store.rows()
    return source.rows() if (source := getattr(weight, SOURCE, None)) else checked_rows(weight)


def store_of(weight: Tensor) -> Store:
    """The store of any table's weight. That of an ordinary tensor is a view, made for the call."""
    if type(weight) is Handle:
        return weight.store
    return getattr(weight, SOURCE, None) or PlainStore(weight)


def is_handle(value: object) -> bool:
    """Whether it is a weight without values of its own, which torch can neither read nor copy."""
    return type(value) is Handle


def is_keyed(weight: Tensor) -> bool:
    """Whether any int64 is an id. Unlike `store_of`, this makes no view."""
    return type(weight) is Handle and weight.store.is_keyed


def is_paged(weight: Tensor) -> bool:
    """Whether only some of this worker's rows are in memory."""
    return type(weight) is Handle and weight.store.is_paged


def is_spread(weight: Tensor) -> bool:
    """Whether other workers hold some of the rows."""
    return type(weight) is Handle and weight.store.is_spread


def mark_table(weight: Tensor) -> None:
    """Make `is_table` true of it."""
    setattr(weight, _MARK, True)


def is_table(parameter: Tensor) -> bool:
    """Whether it is the weight of one of our tables."""
    return hasattr(parameter, _MARK) or isinstance(parameter, Handle)


def is_saved_by_rows(owner: torch.nn.Module, parameter: Tensor) -> bool:
    """Torch's own embeddings are too, so that their snapshots are incremental."""
    is_embedding = isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag)
    return is_handle(parameter) or (
        ((is_embedding and parameter.dim() == 2) or is_table(parameter))
        and type(parameter) is torch.nn.Parameter
        and parameter.is_contiguous()
        and not parameter.is_meta
        and parameter.shape[1] > 0
    )


def misfit(value: object, saved: Sequence[int | None] | None, *, by_rows: bool) -> str | None:
    """Why a model's value cannot be loaded from what was saved, as the end of a sentence.

    `saved` is a shape, whose rows are None for a keyed table. It is None if there was no tensor.
    """
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value) or saved is None:
        return "was saved as another kind of value" if by_rows or is_handle(value) else None
    shape = (store_of(value).length, value.shape[1]) if is_handle(value) else tuple(value.shape)
    if shape != tuple(saved):
        return f"is {_spell(shape)}, but {_spell(saved)} was saved"
    return "was not saved as a table" if is_handle(value) and not by_rows else None


def _spell(shape: Sequence[int | None]) -> str:
    return " × ".join("keyed" if size is None else str(size) for size in shape) or "a scalar"


def claim(optimizer: Claimant, parameters: Iterable[Tensor]) -> None:
    """Ask for compact gradients for as long as `optimizer`, which holds the parameters, lives."""
    _claims.setdefault(optimizer, set()).update(map(id, parameters))


def settle_state(weight: Tensor) -> None:
    """Before rows move: state that was just loaded or copied is not yet known to their store."""
    for optimizer, held in list(_claims.items()):
        if id(weight) in held:
            optimizer._settle()


def claimed() -> set[int]:
    """The `id` of every claimed parameter."""
    return set().union(*list(_claims.values()))
