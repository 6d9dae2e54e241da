"""`Embedding` and `EmbeddingBag`, with the arguments, defaults and results of torch's.

They derive from torch's classes, so code that finds embeddings with `isinstance` finds these.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn

from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables.home import Home
from outsize.tables.table import Table, run
from outsize.tables.usage import Limits


class Embedding(Table, nn.Embedding):
    """One row for each id.

    With `num_embeddings=None` the table is keyed: any int64 is an id, and its row appears when a
    lookup in training mode first meets it. `seed` fixes the initial values; without one, a seed is
    drawn from torch's generator. `sharded=True` spreads the rows over the workers, all of which
    then create the table, and call it and its methods, together. With `path` the rows live in that
    folder, and at most `memory` (1 GiB by default) of them in memory; a folder that holds a table
    already is continued, and with `resume=True` even by another model. With `host=True`,
    `.to("cuda")` and `device="cuda"` leave the rows on the host and send only the results to the
    GPU, as they do for keyed, sharded and on-disk tables.

    A keyed table gives a key a row only once it has been looked up `min_count` times. After each
    step, it evicts the rows that were used longest ago until at most `max_rows` remain, and those
    that have not been used for `max_age` steps.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        seed: int | None = None,
        host: bool = False,
        sharded: bool = False,
        path: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        resume: bool = False,
        min_count: int = 1,
        max_rows: int | None = None,
        max_age: int | None = None,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            weight=_weight,
            device=device,
            dtype=dtype,
            seed=seed,
            home=Home(host, sharded, path, memory, resume, Limits(min_count, max_rows, max_age)),
        )
        self.weight.requires_grad_(not _freeze)

    def forward(self, input: Tensor) -> Tensor:
        return run([(self, input, None, None)])[0]


class EmbeddingBag(Table, nn.EmbeddingBag):
    """The sum, mean or maximum of each bag's rows. See `Embedding` for the other arguments."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        seed: int | None = None,
        host: bool = False,
        sharded: bool = False,
        path: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        resume: bool = False,
        min_count: int = 1,
        max_rows: int | None = None,
        max_age: int | None = None,
    ) -> None:
        self.mode, self.include_last_offset = mode, include_last_offset
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            weight=_weight,
            device=device,
            dtype=dtype,
            seed=seed,
            home=Home(host, sharded, path, memory, resume, Limits(min_count, max_rows, max_age)),
        )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if offsets is None and isinstance(input, Tensor):
            if input.is_nested:
                raise UnsupportedError(
                    f"{self._label()}: nested input is not supported. Pass its values and offsets."
                )
            if input.dim() == 1:
                raise ArgumentError(
                    f"{self._label()}: 1-D ids need offsets, where each bag starts."
                )
        return run([(self, input, offsets, per_sample_weights)])[0]
