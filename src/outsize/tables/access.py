"""Read and write rows directly, outside autograd."""

import torch
from torch import Tensor

from outsize.kernels.jobs import ABSENT
from outsize.tables.handle import Handle, draw_seed
from outsize.tables.pooling import pool
from outsize.tables.request import Request
from outsize.tables.resolving import resolve
from outsize.tables.rows import Rows
from outsize.tables.snapshot import private_floats
from outsize.tables.updating import Change, Numbers, Piece, update


def take(request: Request) -> Tensor:
    [result] = pool([request], resolve([request]))
    if isinstance(request.weight, Handle):
        absent = (request.row_tensor() == ABSENT).view(request.shape)
        keys = request.ids[absent].long()
        fresh = result.new_empty(len(keys), result.shape[-1])
        request.weight.store.initial.fill(Rows(fresh, None, keys))
        result[absent] = fresh
    return result


def put(request: Request, values: Tensor) -> None:
    values = one_per_id(request, values).to(request.weight.dtype)
    [rows] = resolve([request])
    distinct, places = request.row_tensor().unique(return_inverse=True)
    rows.matrix.data[distinct] = values[last_positions(places, len(distinct))]
    torch.autograd.graph.increment_version(request.weight)


def last_positions(places: Tensor, count: int) -> Tensor:
    """Where each of the numbers below `count` last appears in `places`."""
    positions = torch.arange(len(places), device=places.device)
    return places.new_zeros(count).scatter_reduce_(0, places, positions, "amax")


def rounding_seed(weight: Tensor) -> int:
    return 0 if weight.dtype == torch.float32 else draw_seed()


def add(request: Request, values: Tensor, seed: int | None = None) -> None:
    # A copy, because the values may be rows of this very table.
    values = private_floats(one_per_id(request, values))
    [rows] = resolve([request])
    piece = Piece.of_rows(request.row_tensor(), values, rows.count)
    seed = rounding_seed(request.weight) if seed is None else seed
    update([Change("sgd", rows, [piece], seed, (), Numbers(rate=-1.0))])
    torch.autograd.graph.increment_version(request.weight)


def one_per_id(request: Request, values: Tensor) -> Tensor:
    shape = (*request.shape, request.weight.shape[1])
    if not isinstance(values, Tensor) or values.shape != shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise request.error(f"rows must be a tensor of shape {shape}, one row per id, not {found}.")
    return values.detach().to(request.weight.device).reshape(-1, shape[-1])
