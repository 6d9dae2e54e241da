"""Documents that earlier releases wrote, as today's format would put them.

Nothing else knows an old layout. A document is translated in memory each time that it is read, and
no file is touched: an on-disk table gets today's format with its next flush, which is atomic.
"""

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]
VERSION = 2
"""Of the formats that this release writes."""


def upgraded(document: Document) -> Document:
    """Raise `LookupError`, `TypeError` or `ValueError` if it does not follow its own version."""
    if document["format_version"] == 1 and (translate := _FROM_1.get(document["format"])):
        return translate(document)
    return document


def head_of(graph: Document) -> dict[str, float]:
    """A built-in model had its labels' scale only as constants of its graph's last operators."""
    numbers = [
        float(given["arg"]["as_float"])
        for node in graph["graph_module"]["graph"]["nodes"]
        if "outsize.train.models.scaling." in (stack := node["metadata"]["nn_module_stack"])
        if stack.endswith("Head")
        for given in node["inputs"]
        if "as_float" in given["arg"]
    ]
    names = ("offset",) if len(numbers) == 1 else ("deviation", "mean", "low", "high")
    return dict(zip(names, numbers, strict=True))


def _table(table: Document) -> Document:
    """A share did not describe its table, and counted steps for one kind of optimizer."""

    def share(old: Document) -> Document:
        kind = old["layout"][1][0] if old["layout"][1:] else ""
        steps = old.get("steps") or ({kind: old["step"]} if old["step"] else {})
        return old | {"length": length, "dtype": dtype, "on_disk": True, "steps": steps}

    length, _, dtype = table["shape"]
    return table | {"shares": list(map(share, table["shares"]))}


def _worker(worker: Document) -> Document:
    """Rows were always stored in their table's dtype."""
    tables = worker["tables"].items()
    return worker | {"tables": {name: old | {"dtype": old["layout"][0][1]} for name, old in tables}}


def _bundle(bundle: Document) -> Document:
    """A table in memory was an entry of `tensors`, and its index another, paired only by name."""
    filed = {old["names"][0]: old for old in bundle["tensors"] if old["file"].startswith("tables/")}
    tables, taken = [], set()
    for name, old in filed.items():
        if len(old["shape"]) != 2 or "float" not in old["dtype"]:
            continue
        indexes = (filed.get(each.removesuffix("weight") + "index") for each in old["names"])
        index = next((each for each in indexes if each and each["dtype"] == "int64"), None)
        count, width = old["shape"]
        matrices = [{"file": old["file"], "index": index and index["file"]}]
        if patch := old.get("patch"):
            matrices.append({"file": patch["rows"], "index": patch["index"]})
        rows = _rows(None if index else count, width, old["dtype"])
        # It did not count the keys that a patch adds.
        rows |= {"initial": None, "rows": count, "matrices": matrices}
        tables.append({"names": old["names"], "index": index["names"] if index else [], **rows})
        taken |= {name, index and index["names"][0]}
    for old in bundle["disk_tables"]:
        tables.append(old | _rows(*old["shape"]) | {"on_disk": True})
    tensors = [old for old in bundle["tensors"] if old["names"][0] not in taken]
    return bundle | {"tensors": tensors, "tables": tables}


def _rows(length: int | None, width: int, dtype: str) -> Document:
    layout = [["weight", dtype, [width], 0.0]]
    return {"length": length, "dtype": dtype, "placement": [0, 1], "layout": layout}


_FROM_1: dict[str, Callable[[Document], Document]] = {
    "outsize.table": _table,
    "outsize.snapshot.worker": _worker,
    "outsize.bundle": _bundle,
}
