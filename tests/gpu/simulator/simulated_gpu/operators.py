"""Every operator on the device is the CPU's, on the same memory."""

import contextlib
import functools
import re

import torch
from torch.utils._pytree import tree_map_only

from simulated_gpu import copies, memory, runtime, streams

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
everywhere = torch.library.Library("_", "IMPL")
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

TAKE_HOST_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
WAIT_FOR_THE_DEVICE = ("aten::_local_scalar_dense", "aten::equal")
BAD_INDEX = re.compile(
    r"index out of range|(index|Target) -?\d+ is out of bounds|Index \d+ of input"
)
# A part of CUDA's lists for autocast.
LOW_PRECISION = "linear mm matmul bmm addmm baddbmm einsum conv1d conv2d conv3d convolution"
FULL_PRECISION = (
    "mse_loss l1_loss huber_loss smooth_l1_loss binary_cross_entropy_with_logits nll_loss "
    "softmax.int log_softmax.int sum sum.dim_IntList layer_norm group_norm exp log"
)


def overload(name):
    base, _, variant = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, base), variant or "default")


def tensors_in(value):
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


@contextlib.contextmanager
def drawing_from(generator):
    before = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def device_of(op, given):
    """The one device of a call. As on CUDA, only scalars and indices may come from the host."""
    devices = {
        tensor.device
        for formal, value in given
        for tensor in tensors_in(value)
        if not (tensor.is_cpu and tensor.dim() == 0 and formal.alias_info is None)
        and not (
            tensor.is_cpu and formal.name == "indices" and op._schema.name in TAKE_HOST_INDICES
        )
    }
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}")
    asked = [value for _, value in given if isinstance(value, torch.device)]
    return streams.number_of((asked or [*devices])[0])


def run(op, *args, **kwargs):
    memory.start()
    if op is aten.native_batch_norm_backward.default and args[2] is None and any(args[-1][1:]):
        raise RuntimeError("On CUDA, the gradients of a weight and a bias need a weight.")
    formals = op._schema.arguments
    given = [*zip(formals, args, strict=False)]
    given += [(formal, kwargs[formal.name]) for formal in formals if formal.name in kwargs]
    number = device_of(op, given)
    stream = streams.current_stream(number)
    stream.tick()
    written = []  # (the tensor on the device, what the CPU's operator gets for it)

    def to_host(formal, value):
        if isinstance(value, list | tuple):
            return [to_host(formal, item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, int) and formal.type.kind() == "TensorType" and "bitwise" in str(op):
            return torch.tensor(value)  # torch unwrapped it, and these take no number back.
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        writes = formal.alias_info is not None and formal.alias_info.is_write
        memory.use(value, stream, writes, op)
        view = (
            memory.host_view(value) if value.numel() else value.new_empty(value.shape, device="cpu")
        )
        if writes:
            written.append((value, view))
        return view

    def to_device(result):
        if isinstance(result, list | tuple):
            return type(result)(map(to_device, result))
        if not isinstance(result, torch.Tensor):
            return result
        for tensor, view in written:
            if result is view:
                return tensor
        if result.is_sparse:
            return copies.moved(result, torch.device("sim", number))
        adopted = memory.adopt(result, number)
        if not op._schema.name.startswith("aten::empty"):
            memory.use(adopted, stream, True, op)
        return adopted

    values = [to_host(formal, value) for formal, value in given]
    named = {
        formal.name: value for (formal, _), value in [*zip(given, values, strict=True)][len(args) :]
    }
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    with drawing_from(runtime.generators[number]) if seeded else contextlib.nullcontext():
        try:
            results = op(*values[: len(args)], **named)
        except (IndexError, RuntimeError) as error:
            # As on CUDA, a bad index ends the device's use in this process.
            memory.broken |= bool(BAD_INDEX.search(str(error)))
            memory.start()
            raise
    for tensor, view in written:
        if tensor.shape != view.shape:
            tensor.set_(memory.adopt(view, number))
    if op._schema.name in WAIT_FOR_THE_DEVICE or torch.Tag.dynamic_output_shape in op.tags:
        stream.synchronize()
    try:
        return to_device(results)
    finally:
        written.clear()  # The functions above are in cycles, which would keep the tensors.


def describe_only(op, *args, **kwargs):
    """A view changes no memory, so the CPU's code can make it on any device."""
    return op.redispatch(CPU, *args, **kwargs)


def resize_(tensor, size, *, memory_format=None):
    form = memory_format or torch.contiguous_format
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    fresh = torch.empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=form)
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    if fresh.numel() <= room:
        return tensor.as_strided_(size, fresh.stride())
    fresh.as_strided((room,), (1,)).copy_(tensor.as_strided((room,), (1,)))
    return tensor.set_(fresh)


def autocast(op, dtype, *args, **kwargs):
    def cast(tensor):
        eligible = tensor.device.type == "sim" and tensor.is_floating_point()
        if not eligible or tensor.dtype == torch.float64:
            return tensor
        return tensor.to(dtype or torch.get_autocast_dtype("sim"))

    with torch.autocast("sim", enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def register():
    kernels = {"copy_": copies.copy_, "_to_copy": copies.to_copy, "resize_": resize_}
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in [*names, "aten::convolution", "aten::convolution_backward"]:
        short = name.removeprefix("aten::")
        if name.startswith("aten::") and short not in kernels:
            views = short.split(".")[0] in ("set_", "is_set_to") or overload(name).is_view
            kernels[short] = functools.partial(describe_only if views else run, overload(name))
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So that `.data = ` crosses devices.
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    everywhere.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((LOW_PRECISION, None), (FULL_PRECISION, torch.float32)):
        for name in names.split():
            kernel = functools.partial(autocast, overload(name), dtype)
            library.impl(name, kernel, "AutocastPrivateUse1")
