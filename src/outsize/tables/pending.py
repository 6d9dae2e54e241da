"""The value of a table's gradient, between `backward()` and `step()`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.errors import UnsupportedError
from outsize.storage.memory import require
from outsize.tables.handle import Handle
from outsize.tables.snapshot import Snapshot
from outsize.tables.stores import Store
from outsize.tables.updating import Piece, coalesce

_MOST_PIECES = 64  # More are summed, so that accumulating for ever takes bounded memory.


class Pending:
    """A sum of pieces, or a dense tensor once something has needed one."""

    __slots__ = ("__weakref__", "_summed", "dense", "device", "dtype", "pieces", "shape", "store")

    def __init__(self, like: "Tensor | Pending", pieces: Iterable[Piece]) -> None:
        """`like` is the weight, or another of its gradients."""
        self.shape: torch.Size = like.size() if type(like) is Handle else like.shape
        self.dtype: torch.dtype = like.dtype
        self.device: torch.device = like.device
        self.store: Store | None = like.store if type(like) in (Handle, Pending) else None  # type: ignore[union-attr]
        self.assign(pieces)
        if self.store is not None:
            self.store.hold(self)

    def held_rows(self) -> list[Tensor]:
        return [piece.row_tensor() for piece in self.pieces if piece.deal is None]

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
        return self.is_spread and any(piece.deal is not None for piece in self.pieces)

    def check_sent(self) -> None:
        if self._is_unsent():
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
        return [self.pieces[0]._replace(values=Snapshot.of_private(values))]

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
