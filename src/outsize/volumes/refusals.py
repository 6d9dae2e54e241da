"""What a model may do in torch, but a graph of its calls would silently get wrong."""

from typing import Any

import torch
from torch import Tensor, nn

from outsize.errors import UnsupportedError
from outsize.volumes.graph import Graph, version_of
from outsize.volumes.operators.calls import READS_VALUES, Call

CUSTOM_BACKWARD = "is inside an autograd.Function, whose own backward would be left out"
PATCHES = "Any network runs on patches, with patch= in apply or --patch."
_READING = {"item", "is_nonzero", "nonzero_numpy", "tolist", "numpy", "__array__"}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def check_method(func: Any) -> None:
    """Some methods of a tensor never become operators."""
    name = getattr(func, "__name__", "")
    if name in _READING:
        raise UnsupportedError(f"{name} cannot be tiled exactly: it {READS_VALUES}.")
    if name in ("register_hook", "retain_grad"):
        raise UnsupportedError(f"{name} cannot be tiled exactly: it needs a whole gradient.")
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        raise UnsupportedError(
            "assigning to .data cannot be tiled exactly. Write y + (new - y).detach() instead."
        )


def check_call(call: Call, func: Any, in_place: bool) -> None:
    # Forward-mode gradients are off inside an autograd.Function, and nowhere else in training.
    learns = any(value.requires_grad for value in call.values)
    if learns and not torch._C._is_fwd_grad_enabled():
        call.refuse(CUSTOM_BACKWARD)
    if _reads_values(call, func):
        call.refuse(READS_VALUES)
    if func.namespace != "aten" or (call.schema.is_mutable and not in_place):
        call.refuse("has no rule")
    if (device := call.named.get("device")) and device.type != call.graph.home.type:
        call.refuse(f"moves a tensor to {device}; choose where tiles run with device= or --gpu")
    if in_place and call.x.requires_grad and not torch.is_grad_enabled():
        call.refuse("changes a tensor behind autograd's back; write y + (new - y).detach()")


def _reads_values(call: Call, func: Any) -> bool:
    """Whether values become a Python object, or decide a shape."""
    computed = [value for value in call.values if value not in call.graph.constants]
    if call.name == "index":
        return any(v is not call.x and v.dtype in (torch.bool, torch.uint8) for v in computed)
    if call.name == "one_hot":
        return bool(call["num_classes"] < 0)
    if call.name == "repeat_interleave":
        return call["repeats"] in computed
    if call.name == "where":
        return len(call.args) == 1
    return call.name in _READING or not _READING_TAGS.isdisjoint(func.tags)


def check_layers(graph: Graph, model: nn.Module) -> None:
    for name, layer in model.named_modules():
        where = f'layer "{name}"' if name else "the model"
        if isinstance(layer, getattr(torch.jit, "ScriptModule", ())):  # Torch is removing it.
            raise UnsupportedError(
                f"{where} is TorchScript, which cannot be tiled. Load its state_dict into the "
                f"module that it was made from. {PATCHES}"
            )
        if graph.learns and (layer._backward_hooks or layer._backward_pre_hooks):
            raise UnsupportedError(
                f"{where} has a backward hook, which cannot be tiled exactly: it needs a whole "
                "gradient. Hooks on parameters, and on Tiled itself, work."
            )


def check_constants(graph: Graph) -> None:
    """Tiles run after the trace, and would see what a tensor was changed to meanwhile."""
    for value in graph.live():
        if value in graph.constants and version_of(graph.constants[value]) != graph.versions[value]:
            raise UnsupportedError(
                f"the model changes a tensor of shape {list(value.shape)} in place after using it "
                "on the volume, which cannot be tiled exactly. Use a clone of it."
            )
