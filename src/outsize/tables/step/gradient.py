"""The tensor in a table's `weight.grad`, which holds only what was looked up.

It lives in `.grad` so that whatever handles gradients finds it. What `zero_grad`, accumulation,
clipping and `GradScaler` do is carried out on the compact form. Any other operation sees the dense
gradient that it stands for, so it is right, at the cost that it has in torch.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from outsize.cluster.collectives import exchange
from outsize.cluster.membership import size
from outsize.devices.choice import HOST
from outsize.devices.state import make_scalers_wait
from outsize.errors import UnsupportedError
from outsize.storage.memory import require
from outsize.tables.parameter import Handle, is_paged, without_storage
from outsize.tables.step.update import Kept, Piece, coalesce
from outsize.tables.stores.base import Store
from outsize.torch_private import NO_TORCH_FUNCTION, pytree, schema_of, uncompiled

aten = torch.ops.aten
_DETACH = aten.detach.default
_ELEMENTWISE = {"abs", "clamp", "clamp_max", "clamp_min", "nan_to_num", "neg", "pow", "sign"}
_ONE_BY_ONE = {"norm", "zero_", "mul_", "div_", "clamp_max_", "clamp_min_"}
_MOST_PIECES = 64  # More are summed, so that accumulating for ever takes bounded memory.

make_scalers_wait()  # A table on the host may belong to a model on a GPU, with any optimizer.


class Pending:
    """A sum of pieces, or a dense tensor once something has needed one."""

    __slots__ = ("__weakref__", "_summed", "dense", "device", "dtype", "pieces", "shape", "store")

    def __init__(self, like: "Tensor | Pending", pieces: Iterable[Piece]) -> None:
        """`like` is the weight, or another of its gradients."""
        kind = type(like)
        self.shape: torch.Size = Tensor.size(like) if kind is Handle else like.shape  # type: ignore[arg-type]
        self.dtype: torch.dtype = like.dtype
        self.device: torch.device = like.device
        self.store: Store | None = like.store if kind is Handle or kind is Pending else None  # type: ignore[union-attr]
        self.assign(pieces)
        if self.store is not None:
            self.store.hold(self)

    def held_rows(self) -> list[Tensor]:
        return [piece.row_tensor() for piece in self.pieces if piece.orders is None]

    def assign(self, pieces: Iterable[Piece]) -> None:
        self.pieces = list(pieces)
        self.dense: Tensor | None = None
        self._summed = False
        if len(self.pieces) > _MOST_PIECES and not self._is_unsent():
            self.summed()

    @property
    def is_spread(self) -> bool:
        """Whether other workers hold the gradient of other rows."""
        return self.store is not None and self.store.is_spread

    def _is_unsent(self) -> bool:
        return self.is_spread and any(piece.orders is not None for piece in self.pieces)

    def check_sent(self) -> None:
        if self.store is not None and self.store.is_spread and self._is_unsent():
            raise UnsupportedError(
                "a sharded table's gradient has not reached the owners of its rows yet. That "
                "happens at the end of a backward() outside no_sync(): use the gradient after one."
            )

    def scaled(self, factor: float) -> list[Piece]:
        return [piece._replace(factor=piece.factor * factor) for piece in self.pieces]

    def summed(self) -> tuple[Tensor, Tensor]:
        """The distinct rows and their float32 gradients, which must not be modified."""
        if not self._summed:
            self.check_sent()
            limit = max((piece.limit for piece in self.pieces), default=0)
            self.pieces = [Piece.of_rows(*coalesce(self.pieces, self.shape[1], self.device), limit)]
            self._summed = True
        return self.pieces[0].memory, self.pieces[0].values.matrix

    def mapped(self, function: Callable[[Tensor], Tensor]) -> list[Piece]:
        """Apply an element-wise function that maps zero to zero."""
        values = function(self.summed()[1])
        return [self.pieces[0]._replace(values=Kept.of_private(values))]

    def to_dense(self, reason: object) -> Tensor:
        if self.dense is not None:
            return self.dense
        if self.store is not None:
            raise UnsupportedError(
                f"{reason} needs a dense gradient, which {self.store.kind} does not have. Its "
                "gradient supports norms, clipping, scaling, and the optimizers in outsize.optim."
            )
        if self.device == HOST:
            nbytes = self.shape.numel() * self.dtype.itemsize
            require(nbytes, f"a table's dense gradient, for {reason},")
        rows, values = self.summed()
        dense = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return dense.index_copy_(0, rows, values.to(self.dtype))

    def stay_dense(self, reason: object) -> Tensor:
        """Become dense, so that writes to the result count."""
        self.dense, self.pieces = self.to_dense(reason), []
        return self.dense

    def to_sparse(self) -> Tensor:
        rows, values = self.summed()
        return torch.sparse_coo_tensor(
            rows[None],
            values.to(self.dtype),
            self.shape,
            device=self.device,
            check_invariants=False,
        )


class RowGradient(Tensor):
    """A gradient with the shape of its table, whose value is `pending`."""

    pending: Pending  # shared with every detached alias
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, pending: Pending) -> "RowGradient":
        self = without_storage(cls, pending.shape, pending.dtype, pending.device)
        self.pending = pending
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _DETACH:
            return RowGradient(args[0].pending)
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return RowGradient(self.pending)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    def to_dense(self, *_: Any, **__: Any) -> Tensor:
        return self.pending.to_dense("to_dense()")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.pending.to_dense("pickling").__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        return self.pending.stay_dense("numpy()").numpy(force=force)

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        if self.pending.dense is not None:
            return repr(self.pending.dense)
        count = sum(piece.size for piece in self.pending.pieces)
        return f"<gradient of a table, from {count} ids, {self.dtype}>"


def is_compact(value: object) -> bool:
    """Whether it is a gradient that still holds only what was looked up."""
    return type(value) is RowGradient and value.pending.dense is None


# Unlike torch.compiler.disable, this imports nothing until it is called.
@uncompiled
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(func, *args)
    if name.removeprefix("_foreach_") in _ONE_BY_ONE and name.startswith("_foreach_"):
        return _one_by_one(name.removeprefix("_foreach_"), args, kwargs)
    if name == "add_" and is_compact(args[1]) and _is_dense_twin(args[0], args[1]):
        rows, values = args[1].pending.summed()
        return args[0].index_add_(0, rows, values.to(args[0].dtype), **kwargs)
    if is_compact(args[0]) and "out" not in kwargs:
        pending = args[0].pending
        if name in _TOTALS and (total := _TOTALS[name](pending, *args[1:], **kwargs)) is not None:
            return total.to(kwargs.get("dtype") or pending.dtype)
        if (
            pieces := _compact_result(name.removesuffix("_"), pending, args[1:], kwargs)
        ) is not None:
            if not name.endswith("_"):
                return RowGradient(Pending(pending, pieces))
            pending.assign(pieces)
            return args[0]
    return _run_dense(func, args, kwargs)


def _is_dense_twin(tensor: Tensor, gradient: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_plain and tensor.shape == gradient.shape and gradient.pending.store is None  # type: ignore[attr-defined]


def _compact_result(
    name: str, pending: Pending, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Piece] | None:
    """Compute an operation whose result is zero in every row that was not looked up."""
    other: Any = args[0] if args else None
    is_twin = is_compact(other) and (other.shape, other.device) == (pending.shape, pending.device)
    if name == "zero" or (name == "new_empty_strided" and tuple(args[0]) == pending.shape):
        return []
    if name == "clone":
        return pending.pieces
    if name == "copy" and is_twin:
        return list(args[0].pending.pieces)
    if name in ("add", "sub") and is_twin:
        sign = 1 if name == "add" else -1
        return [*pending.pieces, *args[0].pending.scaled(sign * kwargs.get("alpha", 1))]
    if name in ("mul", "div") and _is_scalar(other) and not kwargs.get("rounding_mode"):
        factor = torch.tensor(float(args[0]), dtype=torch.float64, device=HOST)  # 1 / 0 is inf.
        return pending.scaled(float(factor if name == "mul" else 1 / factor))
    if name in _ELEMENTWISE and all(value is None or _is_scalar(value) for value in args):
        function = getattr(torch, name)
        if function(torch.zeros((), device=pending.device), *args, **kwargs) == 0:
            return pending.mapped(lambda values: function(values, *args, **kwargs))
    return None


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.dim() == 0)


def _norm(
    pending: Pending, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Tensor | None:
    if dim is not None or keepdim or order < 0:
        return None
    values = pending.summed()[1]
    of_rows = torch.linalg.vector_norm(values if len(values) else values.new_zeros(1, 1), order, 1)
    if of_rows.is_cpu:  # A GPU's rows are in order already.
        of_rows.numpy().sort()  # So that the bits do not depend on where the rows are stored.
    norm: Tensor = torch.linalg.vector_norm(of_rows, order) if order else of_rows.sum()
    if not pending.is_spread:
        return norm
    norms = _from_every_worker(norm, "norm")
    return torch.linalg.vector_norm(norms, order) if order else norms.sum()


def _sum(pending: Pending, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor | None:
    if dim or keepdim:
        return None
    total = pending.summed()[1].sum()
    return _from_every_worker(total, "sum").sum() if pending.is_spread else total


def _from_every_worker(own: Tensor, name: str) -> Tensor:
    """A sharded gradient stands for the whole, so that clipping scales alike on every worker."""
    workers = range(size())
    what = f"the {name} of a sharded table's gradient"
    found = exchange({worker: [own] for worker in workers}, workers, what=what)
    return torch.stack([found[worker][0] for worker in workers])


_TOTALS: dict[str, Callable[..., Tensor | None]] = {"linalg_vector_norm": _norm, "sum": _sum}


def _one_by_one(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Split a `_foreach_` operation, so that each compact gradient stays compact."""
    function = aten.linalg_vector_norm if name == "norm" else getattr(aten, name)
    results = [
        function(*(value[i] if isinstance(value, list) else value for value in args), **kwargs)
        for i in range(len(args[0]))
    ]
    return None if name.endswith("_") else results


def _unscale(func: Any, gradients: list[Any], found_inf: Tensor, inverse: Tensor) -> None:
    def unscaled(values: Tensor) -> Tensor:
        func([values := values.clone()], found_inf, inverse)
        return values

    for gradient in gradients:
        if is_compact(gradient):
            gradient.pending.assign(gradient.pending.mapped(unscaled))
        else:
            dense = gradient.pending.dense if type(gradient) is RowGradient else gradient
            func([dense], found_inf, inverse)
    if any(type(gradient) is RowGradient and gradient.pending.is_spread for gradient in gradients):
        found_inf.copy_(_from_every_worker(found_inf, "finiteness").amax(0))


def _run_dense(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A gradient that the operation may write to, or give a view of, stays dense afterwards."""

    def dense(gradient: RowGradient) -> Tensor:
        return gradient.pending.to_dense(func)

    def dense_for_good(gradient: RowGradient) -> Tensor:
        return gradient.pending.stay_dense(func)

    def unwrap(value: Any, parameter: Any) -> Any:
        # Only ATen's schemas can be trusted: the collectives write without declaring it.
        may_write = parameter.alias_info or func.namespace != "aten"
        return pytree.tree_map_only(RowGradient, dense_for_good if may_write else dense, value)

    parameters = schema_of(func).arguments
    by_name = {parameter.name: parameter for parameter in parameters}
    return func(
        *map(unwrap, args, parameters),
        **{name: unwrap(value, by_name[name]) for name, value in kwargs.items()},
    )


def pieces_of(weight: Tensor, gradient: Any, maximize: bool) -> list[Piece]:
    """A table's gradient is compact, unless DDP reduced it or its weight was also used directly."""
    if type(gradient) is RowGradient:
        pending = gradient.pending
        if pending.dense is None:
            pending.check_sent()
            return pending.scaled(-1.0) if maximize else pending.pieces
        gradient = pending.dense
    if is_paged(weight):
        raise UnsupportedError("an on-disk table's gradient must come from its own lookups.")
    if gradient.is_sparse:
        gradient = gradient.coalesce()
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        rows, values = gradient.indices()[0], gradient.values()
    else:
        gradient = gradient.to_dense()
        rows = gradient.any(dim=1).nonzero()[:, 0]
        values = gradient[rows]
    limit = int(rows.max()) + 1 if len(rows) else 0
    piece = Piece.of_rows(rows.contiguous(), values.float().contiguous(), limit)
    return [piece._replace(factor=-1.0 if maximize else 1.0)]
