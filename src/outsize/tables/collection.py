"""Many bag tables, looked up together."""

import os
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor, nn

from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError
from outsize.storage.memory import require
from outsize.suggestions import unknown
from outsize.tables.home import budget_of, device_of, divide, folder_of, own_placement
from outsize.tables.modules import EmbeddingBag
from outsize.tables.stores.disk import store as disk
from outsize.tables.table import Call, run
from outsize.torch_private import has_hooks, own_modules


class KeyedJagged(Protocol):
    """What a collection uses of TorchRec's `KeyedJaggedTensor`."""

    def to_dict(self) -> Mapping[str, Any]: ...


Inputs = Mapping[str, Tensor | tuple[Tensor, ...]] | KeyedJagged


class EmbeddingBagCollection(nn.Module):
    """Named `EmbeddingBag`s that run in one launch and form one autograd node.

    `tables` maps each name to `(num_embeddings, embedding_dim)`. The other arguments are
    `EmbeddingBag`'s, and apply to every table. A table's seed comes from `seed` and its name.
    With `path`, each table gets a folder in it, and they share the budget `memory`.
    `features` maps further names of inputs to the table that each shares.
    """

    _features: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        tables: Mapping[str, tuple[int | None, int]],
        mode: str = "mean",
        *,
        features: Mapping[str, str] | None = None,
        seed: int | None = None,
        path: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_sizes(tables)
        _check_features(features or {}, tables)
        self._features = dict(features or {})
        if path is None:
            _check_room(tables, options)
        budgets = {} if path is None else divide(budget_of(memory), tables)
        self.embedding_bags = nn.ModuleDict()  # as in TorchRec, so that state_dict keys match
        self._attributes: dict[str, str] = {}
        for name, size in tables.items():
            own_seed = None if seed is None else xxhash.xxh64_intdigest(name.encode(), seed % 2**64)
            # A column may be called "items" or "user.id", which torch refuses for a submodule.
            attribute = re.sub(r"\W", "_", name, flags=re.ASCII)
            while not attribute or hasattr(self.embedding_bags, attribute):
                attribute += "_"
            table = EmbeddingBag(
                *size,
                mode=mode,
                seed=own_seed,
                path=None if path is None else folder_of(path) / attribute,
                memory=budgets.get(name, memory),
                **options,
            )
            table.name = name
            self.embedding_bags[attribute] = table
            self._attributes[name] = attribute
        disk.unite(disk.disk_stores(self.parameters()))

    def __getitem__(self, name: str) -> EmbeddingBag:
        return self.embedding_bags[self._attributes[name]]  # type: ignore[return-value]

    def __iter__(self) -> Iterator[str]:
        return iter(self._attributes)

    def __len__(self) -> int:
        return len(self._attributes)

    def flush(self) -> None:
        """Save all the on-disk tables at one stroke."""
        disk.flush(dict.fromkeys(self[name]._flushable() for name in self))

    def close(self) -> None:
        disk.close(disk.disk_stores(self.parameters()))

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Look up the tables or features that `inputs` names.

        Each input is `ids`, `(ids, offsets)` or `(ids, offsets, per_sample_weights)`. Without
        offsets, 1-D ids are one per bag and 2-D ids are one row per bag. Of a `KeyedJaggedTensor`,
        keys that name nothing here are passed over.
        """
        calls = self._calls(inputs)
        # Pruning and weight norms compute a table's weight in a hook, which must not be skipped.
        results = {
            name: _call_alone(*call)
            for name, call in calls.items()
            if type(call[0]).forward is not EmbeddingBag.forward or has_hooks(call[0])
        }
        if not results:
            return dict(zip(calls, run(list(calls.values())), strict=True))
        joint = {name: call for name, call in calls.items() if name not in results}
        results.update(zip(joint, run(list(joint.values())), strict=True))
        return {name: results[name] for name in calls}

    def _calls(self, inputs: Inputs) -> dict[str, Call]:
        calls: dict[str, Any] = {}
        bags, attributes = own_modules(self.embedding_bags), self._attributes
        features = self._features
        for name, given in (
            inputs if isinstance(inputs, Mapping) else self._unpack(inputs)
        ).items():
            if (attribute := attributes.get(features.get(name, name))) is None:
                known = [*self, *features]
                raise ArgumentError(f"there is no table {name!r}. The tables are {known}.")
            if not isinstance(given, (tuple, list)):
                calls[name] = bags[attribute], given, None, None
            elif 1 <= len(given) <= 3:
                calls[name] = (bags[attribute], *given, None, None)[:4]
            else:
                raise ArgumentError(
                    f'table "{name}": expected ids, (ids, offsets) or (ids, offsets, '
                    f"per_sample_weights), but got a sequence of {len(given)}."
                )
        return calls

    def _unpack(self, keyed: KeyedJagged) -> dict[str, Any]:
        if not (hasattr(keyed, "to_dict") and hasattr(keyed, "lengths")):
            raise ArgumentError(f"inputs must map table names to ids, not be a {type(keyed)}.")
        inputs, every = {}, keyed.to_dict()
        for name, jagged in every.items():
            if (table := self._features.get(name, name)) in self._attributes:
                offsets = jagged.offsets()[: None if self[table].include_last_offset else -1]
                inputs[name] = jagged.values(), offsets, jagged.weights_or_none()
        if not inputs:
            raise ArgumentError(
                f"none of the keys {list(every)} names one of the tables {list(self)}. Say which "
                "table each reads, as in features={'history': 'item'}."
            )
        return inputs


def _call_alone(
    table: nn.Module, ids: Tensor, offsets: Tensor | None = None, scales: Tensor | None = None
) -> Any:
    if offsets is None and ids.dim() == 1:
        ids, scales = ids[:, None], None if scales is None else scales[:, None]
    return table(ids, offsets, scales)


def _check_sizes(tables: Mapping[str, tuple[int | None, int]]) -> None:
    for name, size in tables.items():
        if not isinstance(name, str) or not isinstance(size, tuple | list) or len(size) != 2:
            raise ArgumentError(
                "tables must map names to (num_embeddings, embedding_dim), "
                f"not {name!r} to {size!r}."
            )


def _check_features(features: Mapping[str, str], tables: Mapping[str, object]) -> None:
    for name, table in features.items():
        if table not in tables:
            raise ArgumentError(f'feature "{name}": {unknown("table", table, tables)}')
        if name in tables and name != table:
            raise ArgumentError(f'feature "{name}" has the name of another table than its own.')


def _check_room(tables: Mapping[str, tuple[int | None, int]], options: dict[str, Any]) -> None:
    """Refuse a collection that cannot fit before any of its tables is filled."""
    device = device_of(options.get("device"))
    if device.type == "cpu" or (is_gpu(device) and (options.get("host") or options.get("sharded"))):
        sizes = [size for size in tables.values() if all(isinstance(n, int) for n in size)]
        item = (options.get("dtype") or torch.get_default_dtype()).itemsize
        workers = own_placement().workers if options.get("sharded") else 1
        nbytes = sum((count or 0) * width for count, width in sizes) * item
        require(nbytes // workers, "the collection")
