"""Sparse tensors on the device: the CPU's code builds them, and computes on copies."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from simulated_gpu.copies import moved
from simulated_gpu.operators import library, overload

SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
STRUCTURE = (
    "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _indices _values "
    "indices values _nnz sparse_dim dense_dim is_coalesced _coalesced_ clone copy_ zero_ "
    "copy_sparse_to_sparse_ empty.memory_format empty_like resize_as_sparse_ sparse_resize_ "
    "sparse_resize_and_clear_"
)


def round_trip(op, *args, **kwargs):
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_sparse)
    hosted, named = tree_map_only(torch.Tensor, lambda each: moved(each, "cpu"), (args, kwargs))
    result = tree_map_only(torch.Tensor, lambda each: moved(each, device), op(*hosted, **named))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]).copy_(result)
    return result


def register():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU")
    for name in (name.removeprefix("aten::") for name in names if name.startswith("aten::")):
        op = overload(name)
        if name in STRUCTURE.split():
            library.impl(name, functools.partial(op.redispatch, SPARSE_CPU), "SparsePrivateUse1")
        else:
            library.impl(name, functools.partial(round_trip, op), "SparsePrivateUse1")
