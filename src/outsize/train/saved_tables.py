"""Read the tables of a saved built-in model where they lie: vectors, and what it never saw."""

import json
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from outsize.bundles import Bundle
from outsize.feed.encoding import list_arguments
from outsize.tables.interface import look_up


class SavedFactors:
    """The factors of each column. There are none if the model is not a built-in one."""

    def __init__(self, bundle: Bundle) -> None:
        self._shared = bundle.encoding.shared if bundle.encoding else {}
        self._tables: dict[str, dict[str, Tensor]] = {}  # by label: the weight and any index
        if "dim" not in bundle.metadata or not bundle.encoding:
            return
        exported = bundle.program.exported
        signature, held = exported.graph_signature, {**exported.state_dict, **exported.constants}
        names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        # Biases come first, so the last lookup under each label is that of the factors.
        for node in exported.graph.find_nodes(
            op="call_function", target=torch.ops.outsize.lookup.default
        ):
            arguments = iter(node.args[0])
            for table in json.loads(node.args[1]):
                given = dict(zip(table["tensors"], arguments, strict=False))
                self._tables[table["settings"]["label"]] = {
                    role: held[names[given[role].name]]
                    for role in ("weight", "pairs")
                    if role in given
                }

    def __contains__(self, column: str) -> bool:
        return self._label(column) in self._tables

    def _label(self, column: str) -> str:
        return f'table "{self._shared.get(column, column)}"'

    def vectors(self, column: str, keys: Tensor) -> Tensor:
        """[keys, dim], all zero for a key that training never saw."""
        tensors = self._tables[label := self._label(column)]
        layout = json.dumps([{"settings": {"label": label}, "tensors": [*tensors, "ids"]}])
        with torch.no_grad():
            return look_up([*tensors.values(), keys.contiguous()], layout, None)[0]


class Unseen:
    """Counts, for each column of categories or lists, the values that the model never saw."""

    def __init__(self, bundle: Bundle) -> None:
        assert bundle.encoding
        self._encoding, self._factors = bundle.encoding, SavedFactors(bundle)
        self._unseen, self._all = Counter[str](), Counter[str]()

    def add(self, batch: Mapping[str, Tensor]) -> None:
        encoding = self._encoding
        columns = {n: batch["categorical"][:, at] for at, n in enumerate(encoding.categorical)}
        columns |= {n: batch[list_arguments(at)[0]] for at, n in enumerate(encoding.lists)}
        for name, keys in columns.items():
            if name in self._factors and len(keys):
                seen = self._factors.vectors(name, keys).count_nonzero(1).count_nonzero()
                self._unseen[name] += len(keys) - int(seen)
                self._all[name] += len(keys)

    @property
    def shares(self) -> dict[str, float]:
        """Each value counts as often as it occurs."""
        return {name: self._unseen[name] / count for name, count in self._all.items()}


def describe_unseen(shares: Mapping[str, float]) -> str:
    some = [
        f"{name} {f'{share:.1%}' if share >= 0.001 else 'under 0.1%'}"
        for name, share in sorted(shares.items(), key=lambda each: -each[1])
        if share
    ]
    if not some:
        return "Values that the model never saw: 0% in every column."
    rest = ", and 0% in the other columns" if len(some) < len(shares) else ""
    return f"Values that the model never saw: {', '.join(some)}{rest}."
