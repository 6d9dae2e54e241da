"""All that Outsize takes from torch without a public name, so that a new torch breaks one file.

`tests/test_torch_private.py` tests each name, and finds private ones anywhere else in the source.
"""

import contextlib
import importlib
import operator
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.nn.modules import batchnorm
from torch.utils import _python_dispatch, _pytree

_Kind = TypeVar("_Kind", bound=Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C

pytree = _pytree
IMPORTED_ON_USE = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.export._trace",
    "torch.export.pt2_archive._package",
)
"""What torch takes seconds to import when the first optimizer is made, and at the first export."""

# Tensors

NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it sends every call straight to `__torch_dispatch__`."""
CAN_CLONE_LAZILY = hasattr(torch, "_lazy_clone") and hasattr(Tensor, "const_data_ptr")
shares_memory: Callable[[Tensor, Tensor], bool] = _C._is_alias_of


def without_values(
    kind: type[_Kind], shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> _Kind:
    """A tensor of a subclass that has `__torch_dispatch__`, with no memory behind it."""
    return kind._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # type: ignore[arg-type]


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares the memory until either is written to."""
    return torch._lazy_clone(tensor)


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place, but for tensors that were made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values as they are, without summing the duplicates."""
    return tensor._indices(), tensor._values()


def divide_each(tensors: list[Tensor], divisor: float) -> None:
    """In place, and in one launch on a GPU."""
    torch._foreach_div_(tensors, divisor)


# Operators and their dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
BAG_OPERATORS = tuple(
    getattr(torch.ops.aten, name)
    for name in ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
)
_TRACING_MODES = (_C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY)
_is_jit_tracing = getattr(_C, "_is_tracing", lambda: False)  # Torch is removing TorchScript.


def schema_of(operator: Any) -> Any:
    """The signature of one overload. None for any other function."""
    return getattr(operator, "_schema", None)


def onednn_transposed_convolution(*arguments: Any) -> Tensor:
    """Takes input, weight, bias, padding, output padding, stride, dilation and groups."""
    result: Tensor = torch.ops.mkldnn._convolution_transpose_pointwise(*arguments, "none", [], "")
    return result


def is_traced() -> bool:
    """Whether a tracer is recording the operators that run now."""
    return _is_jit_tracing() or any(map(_C._get_dispatch_mode, _TRACING_MODES))


def innermost_function_mode() -> Any:
    """The `TorchFunctionMode` that was entered last, if any."""
    return torch.overrides._get_current_function_mode()


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Operators such as `instance_norm` then reach `__torch_dispatch__` in one piece."""
    with _C.DisableTorchFunctionSubclass(), _C._AutoDispatchBelowADInplaceOrView():
        yield


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Compute on real tensors, even in the middle of a trace or a meta kernel."""
    usual = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
    with (
        _python_dispatch._disable_current_modes(),
        _C.DisableTorchFunction(),
        _C._ForceDispatchKeyGuard(usual, _C._dispatch_tls_local_exclude_set()),
    ):
        yield


# Autograd

backward_number: Callable[[], int] = _C._current_graph_task_id
"""Another for each `backward()`, and -1 outside one."""
running_node: Callable[[], Any] = _C._current_autograd_node
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running `backward()` ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_custom_function() -> bool:
    """Forward-mode gradients are off in an `autograd.Function`, and nowhere else in training."""
    return not _C._is_fwd_grad_enabled()


# Modules

BatchNorm = batchnorm._BatchNorm
RunningNorm = batchnorm._NormBase
"""Any norm that can keep running statistics."""
_MODULE_CALL = nn.Module._call_impl.__code__


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary, in which a value may be None. Empty before its `__init__`."""
    return vars(module).get("_parameters", {})  # type: ignore[no-any-return]


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary, in which a value may be None."""
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary. Unlike `named_children`, it has every name of a shared child."""
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether a `state_dict` holds this buffer."""
    return buffer not in module._non_persistent_buffers_set


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """What `.to()` and its relatives do, for a module that overrides their hook `_apply`."""
    nn.Module._apply(module, convert, recurse)


def called_module(frame: FrameType) -> nn.Module | None:
    """The module whose call this frame is."""
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else None


def check_dimensions(layer: BatchNorm, x: Tensor) -> None:
    """Raise what the layer's own `forward` would for an input with other axes."""
    layer._check_input_dim(x)


def state_metadata(state: Any) -> Any:
    """The modules' versions, which a `state_dict` carries beside its entries."""
    return getattr(state, "_metadata", {})


def set_state_metadata(state: Any, metadata: Any) -> None:
    state._metadata = metadata


def is_under_ddp() -> bool:
    """Whether this is within the `forward` of a `DistributedDataParallel`."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def default_store() -> Any:
    """Where the workers of the default process group met."""
    return torch.distributed.distributed_c10d._get_default_store()


# Hooks in torch's own functions, which last as long as the process


def before_clipping(check: Callable[[list[Tensor]], None]) -> None:
    """Show `check` the gradients of every `clip_grad_norm_`."""
    clipping: Any = nn.utils.clip_grad
    total_norm = clipping._get_total_norm

    def checked(gradients: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        check(gradients)
        return total_norm(gradients, *args, **kwargs)

    clipping._get_total_norm = checked


def after_unscaling(amend: Callable[[torch.optim.Optimizer, list[Tensor]], None]) -> None:
    """Let `amend` change the flags, one for each device, by which a `GradScaler` skips a step."""
    scaler: Any = torch.amp.GradScaler
    unscale = scaler._unscale_grads_

    def amended(self: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        flags = unscale(self, optimizer, *args, **kwargs)
        amend(optimizer, list(flags.values()))
        return flags

    scaler._unscale_grads_ = amended


def after_scale_is_sent(wait: Callable[[torch.device, torch.device], None]) -> None:
    """Call `wait(source, target)` when a `GradScaler` has begun to copy its scale to a device."""
    replicator: Any = torch.amp.grad_scaler._MultiDeviceReplicator
    start_copy = replicator.get

    def get(self: Any, device: torch.device) -> Any:
        is_new = device not in self._per_device_tensors
        copy = start_copy(self, device)
        if is_new:
            wait(self.master.device, copy.device)
        return copy

    replicator.get = get


# The compiler and exported graphs


def uncompiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, but it imports nothing until it is called."""
    return torch._compile._disable_dynamo(function)  # type: ignore[return-value]


def is_compiling() -> bool:
    """True within `torch.compile`, and false within any export.

    Under Dynamo, torch 2.11 answers `is_exporting()` with True whether it exports or compiles.
    """
    exporting = getattr(torch.compiler, "_is_exporting_flag", False)
    return torch.compiler.is_dynamo_compiling() and not exporting


def import_compiler() -> None:
    """Spend now the second that the first optimizer, meta tensor or graph would spend on it."""
    importlib.import_module("torch._dynamo")


def has_imported_compiler() -> bool:
    return "torch._dynamo" in sys.modules


def import_graph_loader() -> None:
    """All that `torch.export.load` and `ExportedProgram.module` would import."""
    import_compiler()
    for name in (
        *("torch.export._unlift", "torch.export.pt2_archive._package"),
        *("torch.export._trace", "torch._inductor.sizevars", "sympy.tensor.tensor"),  # free sizes
    ):
        importlib.import_module(name)


def assuming_no_sizes() -> AbstractContextManager[Any]:
    """Export without assuming that a free size is not 1, or that a crop is contiguous."""
    settings = importlib.import_module("torch.fx.experimental._config")
    return settings.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]


def guards_of(program: Any) -> list[str]:
    """What an `ExportedProgram` checks of its inputs, as Python expressions."""
    return list(getattr(program, "_guards_code", ()))


def set_guards(program: Any, guards: list[str]) -> None:
    program._guards_code = guards


def taken_apart(module: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """An `ExportedProgram.module()`'s `forward`, and by dotted name all that it asks of `self`."""
    nodes = (node for node in module.graph.nodes if node.op in ("get_attr", "call_module"))
    names = [*(node.target for node in nodes), "_in_spec", "_out_spec"]
    return type(module).forward, {name: operator.attrgetter(name)(module) for name in names}


def set_example(program: Any, example: Any) -> None:
    """Replace an `ExportedProgram`'s `example_inputs`."""
    program._example_inputs = example


@contextlib.contextmanager
def loading_graphs_onto(device: torch.device) -> Iterator[None]:
    """`torch.export.load` takes every saved device for this one, except the meta device."""
    names = "torch._export.serde.serialize", "torch.export.pt2_archive._package"
    readers: list[Any] = [importlib.import_module(name) for name in names]
    as_saved = readers[0].deserialize_device
    try:
        for reader in readers:
            reader.deserialize_device = lambda old: as_saved(old) if old.type == "meta" else device
        yield
    finally:
        for reader in readers:
            reader.deserialize_device = as_saved


@contextlib.contextmanager
def editing_saved_graphs(edit: Callable[[Any], bool]) -> Iterator[None]:
    """`torch.export.load` lets `edit` change a graph's JSON, and say if the example is read."""
    reader = importlib.import_module("torch._export.serde.serialize").ExportedProgramDeserializer
    as_saved = reader.deserialize

    def edited(self: Any, saved: Any, weights: Any, constants: Any, example: Any, **kw: Any) -> Any:
        return as_saved(self, saved, weights, constants, example if edit(saved) else None, **kw)

    reader.deserialize = edited
    try:
        yield
    finally:
        reader.deserialize = as_saved


def python_operator(name: str) -> tuple[Callable[..., Any], str] | None:
    """The function and the schema of an operator, if `torch.library.custom_op` defined it."""
    found = torch._library.custom_ops.OPDEFS.get(name)
    return (found._init_fn, found._schema) if found else None


def load_torchscript(path: Path, device: torch.device) -> tuple[Any, Any]:
    """As `torch.jit.load`, and the inlined graph, whose inputs have the types and sizes of a trace.

    Those are read on the host: they are saved as tensors without data, which no GPU can copy.
    """
    with zipfile.ZipFile(path) as archive:  # Torch would warn of their absence.
        is_traced = any(name.endswith("/traced_inputs.pkl") for name in archive.namelist())
    module = torch.jit.load(path, "cpu" if is_traced else device, _restore_shapes=is_traced)
    graph = module.inlined_graph if hasattr(module.forward, "schema") else None
    return torch.jit.load(path, device) if is_traced and device.type != "cpu" else module, graph


def load_compiled_package(path: Path, device: torch.device) -> Any:
    """An AOTInductor package, with `boxed_run`. Torch's public loader would run a C++ compiler."""
    number = -1 if device.index is None else device.index
    return _C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, number)
