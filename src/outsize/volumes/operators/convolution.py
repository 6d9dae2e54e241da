"""Convolution and transposed convolution."""

from collections import Counter

from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError
from outsize.volumes.graph import Graph
from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.dense import Dense
from outsize.volumes.operators.linear import Convolution, Direct, direct_wins
from outsize.volumes.operators.local import Sum
from outsize.volumes.operators.windows import Window
from outsize.volumes.regions import whole


@rule("conv2d conv3d conv_transpose2d conv_transpose3d convolution _convolution")
def convolve(call: Call) -> Result:
    x, weight, groups = call.x, call["weight"], call["groups"]
    call.expect_layer(len(weight.shape) - 2)
    transposed = call.named.get("transposed", "transpose" in call.name)
    takes, gives = (weight.shape[1] * groups, weight.shape[0])[:: -1 if transposed else 1]
    if x.shape[1] != takes:
        raise ArgumentError(f"{call.name} got {x.shape[1]} channels, but takes {takes}.")
    if x.dtype != weight.dtype:
        raise ArgumentError(
            f"{call.name} got {x.dtype}, but has weights of {weight.dtype}. Convert the input "
            f"with .to({weight.dtype})."
        )
    kernel, stride, dilation = weight.spatial, call.per_axis("stride"), call.per_axis("dilation")
    if isinstance(call["padding"], str):
        same = call["padding"] == "same"
        padding = [(size - 1) * gap * same for size, gap in zip(kernel, dilation, strict=True)]
    else:
        padding = [2 * side for side in call.per_axis("padding")]
    windows = [*map(Window, kernel, stride, dilation, [both // 2 for both in padding])]
    after = [both - both // 2 for both in padding]
    op: Convolution
    on_gpu = is_gpu(call.graph.device)
    if not on_gpu and direct_wins(x, weight, windows, groups):
        op = Direct("direct_conv", windows, transposed, groups)
    else:
        op = Dense(windows, transposed, groups, x.dtype, on_gpu)
    if transposed:
        ends = zip(
            op.covered(whole(x.spatial)), after, call.per_axis("output_padding"), strict=True
        )
        spatial = [stop - cut + more for (_, stop), cut, more in ends]
    else:
        spatial = [*map(Window.count, windows, x.spatial, after)]
    value = call.graph.add(op, (x.shape[0], gives, *spatial), x.dtype, [x], call.values[1:])
    value.channels_last = gives > 1 and isinstance(op, Dense)
    op.estimate(x, weight, value)
    return value


def fuse_sums(graph: Graph) -> None:
    """Let a convolution whose result is only added to another volume do the adding."""
    live = graph.live()
    uses = Counter([*graph.outputs, *(source for value in live for source in value.inputs)])
    for value in live:
        for term, other in (value.inputs[::-1], value.inputs) if isinstance(value.op, Sum) else ():
            alone = uses[term] == len(term.inputs) == 1
            if (
                isinstance(term.op, Convolution)
                and alone
                and term.requires_grad == value.requires_grad
            ):
                value.op, value.inputs, value.wholes = term.op, (*term.inputs, other), term.wholes
                value.channels_last = term.channels_last
                break
