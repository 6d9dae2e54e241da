"""Count, join and cut the rows of inputs that are lists. No clock or process.

Offsets point into another input, so unless they are moved, they point at another caller's values.
"""

from collections.abc import Callable, Sequence

import numpy as np

from outsize.serve.servable import Array, Arrays, Lists, Rows

_SPELLED: dict[str, Callable[[Array], Array]] = {
    "starts": lambda bounds: bounds[:-1],
    "ends": lambda bounds: bounds[1:],
    "bounds": lambda bounds: bounds,
    "lengths": np.diff,
}


def count(ragged: Sequence[Lists], inputs: Arrays) -> int:
    """0 unless every divider shares out exactly its values, among the same number of rows."""
    counts = set()
    for each in ragged:
        divider = inputs[each.divider]
        if each.form not in _SPELLED or divider.ndim != 1 or divider.dtype.kind != "i":
            return 0
        if divider.itemsize < 4 and each.form != "lengths":  # A batch would overflow it.
            return 0
        bounds = _bounds(each, inputs)
        if len(bounds) < 2 or bounds[0] or (bounds[1:] < bounds[:-1]).any():
            return 0
        if any(len(inputs[name]) != bounds[-1] for name in each.values):
            return 0
        counts.add(len(bounds) - 1)
    return counts.pop() if len(counts) == 1 else 0


def others(ragged: Sequence[Lists], inputs: Arrays) -> Arrays:
    """The inputs that have one item for each row."""
    named = {name for each in ragged for name in (each.divider, *each.values)}
    return {name: array for name, array in inputs.items() if name not in named}


def joined_dividers(ragged: Sequence[Lists], requests: Sequence[Arrays]) -> dict[str, Array]:
    joined = {}
    for each in ragged:
        parts = [_bounds(each, request) for request in requests]
        shifts = np.cumsum([0, *(part[-1] for part in parts)])
        moved = np.concatenate([part[:-1] for part in parts])
        moved += shifts[:-1].repeat([len(part) - 1 for part in parts])
        joined[each.divider] = _spelled(each, np.append(moved, shifts[-1]), requests[0])
    return joined


def rows_of(ragged: Sequence[Lists], inputs: Arrays, span: slice) -> dict[str, Array]:
    part = {}
    for each in ragged:
        bounds = _bounds(each, inputs)[span.start : span.stop + 1]
        part[each.divider] = _spelled(each, bounds - bounds[0], inputs)
        part |= {name: inputs[name][bounds[0] : bounds[-1]] for name in each.values}
    return part


def short_row(ragged: Sequence[Lists], inputs: Arrays) -> Arrays:
    """A row to fill a batch with. Its lists are cut to one value, so that copies are small."""
    row = {name: array[:1] for name, array in inputs.items()}
    for each in ragged:
        row[each.divider] = _spelled(each, np.array([0, len(row[each.values[0]])]), inputs)
    return row


def are_copies(ragged: Sequence[Lists], inputs: Arrays) -> bool:
    """Whether all rows are the same."""
    if type(inputs) is Rows:
        return inputs.cells.count(inputs.cells[0]) == len(inputs.cells)
    by_row = list(others(ragged, inputs).values())
    for each in ragged:
        lengths = np.diff(_bounds(each, inputs))
        if (lengths != lengths[0]).any():
            return False
        by_row += [inputs[name].reshape(len(lengths), -1) for name in each.values if lengths[0]]
    return all((array == array[:1]).all() for array in by_row)


def as_cells(padded: Array) -> Array:
    """A column of lists from rows that are padded with empty strings. Any two can be joined."""
    if not padded.dtype.hasobject:  # NumPy's floats keep their width, which bounds an id.
        return np.fromiter(map(list, padded), object, len(padded))
    rows = ([value for value in row if value != b""] for row in padded.tolist())
    return np.fromiter(rows, object, len(padded))


def _bounds(lists: Lists, inputs: Arrays) -> Array:
    """Where each row starts, and where the last ends."""
    divider = inputs[lists.divider]
    if lists.form == "bounds":
        return divider.astype(np.int64)
    bounds = np.zeros(len(divider) + 1, np.int64)
    if lists.form == "starts":
        bounds[:-1], bounds[-1] = divider, len(inputs[lists.values[0]])
    else:
        bounds[1:] = divider if lists.form == "ends" else divider.cumsum()
    return bounds


def _spelled(lists: Lists, bounds: Array, like: Arrays) -> Array:
    return np.asarray(_SPELLED[lists.form](bounds), like[lists.divider].dtype)
