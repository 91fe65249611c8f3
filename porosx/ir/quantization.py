"""The three ops that stand for quantised arithmetic in a graph, whatever the engine.

Each takes and returns floats, and holds all that it needs, so a segment may end between any two. The
functions here define them. They are TorchScript too, so a saved file needs no operator but PyTorch's.

`format` is `int8` or `fp8`. A layer's weight is of that type, with a scale for each output channel, shaped
to broadcast. `scaling` says how its input is rounded:

    "none"    it is not
    "static"  to `scale * (q - zero_point)`, for q in 0..top; in fp8, to `scale * q`
    "token"   symmetrically, with a scale for each row; or for each `group` channels of a row, if that is set
    "tensor"  to q in 0..top, with a scale and zero point for the whole tensor, from its range in this call
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx


class Rounding(NamedTuple):
    """How an activation is rounded: the arguments that the ops share."""

    format: str = "int8"
    scaling: str = "none"
    scale: float = 1.0
    zero_point: int = 0
    top: int = 255
    group: int = 0


class Kernels(NamedTuple):
    """What an engine's kernels for one value of `PorosOptions.quantize` need."""

    convolutions: bool = True
    """Whether convolutions gain too, besides linear layers."""
    chained: bool = False
    """Whether a convolution must round its result too, which then stays in 8 bits up to the next."""
    weight_top: int = 127
    """The largest integer weight with which sums stay exact."""
    group: int = 0
    """If set, a kernel for weights alone rounds its input as it runs, in groups of so many channels."""
    signed: bool = False
    """Whether what a padded convolution reads must fit int8 with no zero point, as padding is read as 0."""
    fused: bool = False
    """Whether kernels take on their neighbours at no cost: a layer's rounding, or the sum after one."""
    paired: bool = False
    """Whether the fast kernel is exact only while `pair_sums` of the weights stay within `PAIR_TOP`."""
    channels: int = 1
    """The fast kernel for overlapping windows takes only a multiple of so many input channels."""
    memory_bound: bool = False
    """Whether a layer gains by reading fewer bytes, which one that is timed alone finds in the cache."""


PAIR_TOP = 128
"""Times 255, it still fits 16 bits."""


def pair_sums(weight: Tensor) -> Tensor:
    """Of each two neighbours among an output channel's weights, with the input channels last."""
    rows = weight.movedim(1, -1).flatten(1)
    return torch.constant_pad_nd(rows, [0, rows.shape[1] % 2]).unflatten(1, [-1, 2]).sum(2)


def fake_quantize(
    input: Tensor, format: str, scaling: str, scale: float, zero_point: int, top: int, group: int
) -> Tensor:
    if scaling == "none" or input.numel() == 0:
        return input.clone()
    x = input.float()
    width, largest = x.size(-1), 448.0 if format == "fp8" else 127.0
    low, high = (-largest, largest)
    if group > 0:
        x = torch.constant_pad_nd(x, [0, -width % group]).unflatten(-1, [-1, group])
    if scaling == "token":
        step = x.abs().amax([-1], True).clamp(min=1e-30) / largest
    else:
        step = x.new_full([1], scale)
        if format != "fp8":
            low, high = float(-zero_point), float(top - zero_point)
    if scaling == "tensor":
        least = x.min().clamp(max=0.0)
        step = (x.max().clamp(min=0.0) - least).clamp(min=1e-30) / top
        zero = (-least / step).round()
        steps = torch.minimum(torch.maximum((x / step).round(), -zero), top - zero)
    elif format == "fp8":  # e4m3, which TorchScript cannot name: three bits after the first, down to 2**-9.
        steps = (x / step).clamp(low, high)
        unit = torch.exp2(steps.abs().log2().floor().clamp(min=-6.0) - 3)
        steps = (steps / unit).round() * unit
    else:
        steps = (x / step).round().clamp(low, high)
    x = steps * step
    return (x.flatten(-2).narrow(-1, 0, width).contiguous() if group > 0 else x).type_as(input)


def quantized_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    format: str,
    scaling: str,
    scale: float,
    zero_point: int,
    top: int,
    group: int,
) -> Tensor:
    x = fake_quantize(input.float(), format, scaling, scale, zero_point, top, group)
    return torch.nn.functional.linear(x, weight.float() * weight_scale, bias).type_as(input)


def quantized_conv(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    format: str,
    scaling: str,
    scale: float,
    zero_point: int,
    top: int,
    group: int,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    x = fake_quantize(input.float(), format, scaling, scale, zero_point, top, group)
    wide, extra = weight.float() * weight_scale, [0] * len(stride)
    return torch.convolution(x, wide, bias, stride, padding, dilation, False, extra, groups).type_as(input)


_ROUNDING = "str format, str scaling, float scale, int zero_point, int top, int group"
_LAYER = f"Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, {_ROUNDING}"
_library = torch.library.Library("porosx", "FRAGMENT")
REFERENCES: dict[Any, Any] = {}
"""The function that defines each op."""


def _define(function: Any, parameters: str) -> Any:
    name = function.__name__
    _library.define(f"{name}({parameters}) -> Tensor")
    _library.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.porosx, name).default
    REFERENCES[op] = function
    return op


FAKE_QUANTIZE = _define(fake_quantize, f"Tensor input, {_ROUNDING}")
LINEAR = _define(quantized_linear, _LAYER)
CONV = _define(quantized_conv, f"{_LAYER}, int[] stride, int[] padding, int[] dilation, int groups")
ATEN_FAKE_QUANTIZE = (
    torch.ops.aten.fake_quantize_per_tensor_affine.default,
    torch.ops.aten.fake_quantize_per_tensor_affine.tensor_qparams,
)


@torch.library.register_fake(FAKE_QUANTIZE, lib=_library)
def _(input: Tensor, *rounding: Any) -> Tensor:
    return torch.empty_like(input)


@torch.library.register_fake(LINEAR, lib=_library)
def _(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return input.new_empty([*input.shape[:-1], weight.shape[0]])


@torch.library.register_fake(CONV, lib=_library)
def _(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *_, stride, padding, dilation, _ = rest
    axes = zip(input.shape[-len(stride) :], weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in axes]
    return input.new_empty([input.shape[0], weight.shape[0], *sizes])


def rounding_of(node: fx.Node) -> Rounding:
    """The rounding that one of the ops applies to its input."""
    first = 1 if node.target is FAKE_QUANTIZE else 4
    return Rounding(*node.args[first : first + len(Rounding._fields)])  # type: ignore[arg-type]


def rounds_activations(graph: fx.GraphModule) -> bool:
    """If so, the least difference before a quantiser can move a value by a whole step."""
    return any(
        node.args[0].op != "get_attr"
        if node.target in ATEN_FAKE_QUANTIZE
        else node.target in REFERENCES and rounding_of(node).scaling != "none"
        for node in graph.graph.nodes
    )
