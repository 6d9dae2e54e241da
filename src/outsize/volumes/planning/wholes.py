"""How long the values that come from gathered volumes are kept, and the memory that they take."""

from outsize.volumes.graph import Function, Gathering, Graph, Value


def _learns(graph: Graph) -> bool:
    return any(value.requires_grad for value in graph.outputs)


def last_uses(graph: Graph) -> dict[Value, Value]:
    """The values that can be dropped early, each with the function that is the last to read it.

    Any pass may compute an operator again, so what operators read stays until the end.
    """
    if _learns(graph):
        return {}
    live = graph.live()
    ends = {source: value for value in live for source in value.wholes if source.origin}
    kept = {*graph.outputs, *(value for value, _ in graph.updates)}
    kept.update(source for v in live if v.volume for source in (*v.inputs, *v.wholes))
    return {value: end for value, end in ends.items() if value not in kept}


def gathered_bytes(graph: Graph) -> int:
    """The most that they take at any time. Tiles are planned as if that were all the time."""
    values = [value for value in graph.live() if value.origin]
    work = {v: v.op.workspace if isinstance(v.op, Function) else 0 for v in values}
    if _learns(graph):  # All are kept. A gradient arrives in float64, and is added to another.
        kept = sum(value.nbytes * (1 + value.requires_grad) for value in values)
        return kept + max((2 * work[value] + 6 * value.nbytes for value in values), default=0)
    last = last_uses(graph)
    ends = {value: last[value].index if value in last else len(graph.values) for value in values}
    for value in reversed(values):
        if isinstance(value.op, Function) and value.op.views and value.wholes[0] in ends:
            ends[value.wholes[0]] = max(ends[value.wholes[0]], ends[value])
    starts = {v: (v.inputs[0] if isinstance(v.op, Gathering) else v).index for v in values}
    changes = [(starts[v], 0, v.nbytes + work[v]) for v in values]
    changes += [(starts[v], 1, -work[v]) for v in values] + [
        (ends[v], 1, -v.nbytes) for v in values
    ]
    held = peak = 0
    for *_, nbytes in sorted(changes):
        held += nbytes
        peak = max(peak, held)
    return peak
