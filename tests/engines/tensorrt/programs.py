"""Programs that try the edges of the converters. Each is one engine with many named outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

EXACT, TF32 = 2e-5, 4e-3
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PROGRAMS = {}


@dataclass(frozen=True)
class Program:
    """`function(*inputs, *constants)` is a dict of results. `make(*sizes)` gives the inputs."""

    function: Callable
    make: Callable
    sizes: tuple
    """The first are traced. With more, the inputs are dynamic, and are tried at each."""
    constants: Callable
    tolerance: float
    dtype: torch.dtype


def program(make, *sizes, constants=tuple, tolerance=EXACT, dtypes=(torch.float32,), static=True):
    def register(function):
        for dtype in dtypes if static else ():
            name = f"{function.__name__}-{str(dtype).removeprefix('torch.')}"
            PROGRAMS[name] = Program(function, make, sizes[:1] or ((),), constants, tolerance, dtype)
        if len(sizes) > 1:
            dynamic = Program(function, make, sizes, constants, tolerance, dtypes[0])
            PROGRAMS[f"{function.__name__}-dynamic"] = dynamic
        return function

    return register


def one(*shape):
    return [torch.randn(shape)]


def weights(*shapes):
    return lambda: [torch.randn(shape) / 3 for shape in shapes]


@program(lambda: [torch.linspace(-12, 12, 96).reshape(4, 3, 8)], constants=weights(3), dtypes=FLOATS)
def activations(x, slope):
    plain = "relu relu6 hardswish hardsigmoid silu gelu mish selu logsigmoid hardshrink softshrink glu"
    return {name: getattr(F, name)(x) for name in plain.split()} | {
        "gelu tanh": F.gelu(x, approximate="tanh"),
        "softplus": F.softplus(x, beta=2, threshold=3),
        "softplus far": F.softplus(x * 7, threshold=1000),
        "leaky": F.leaky_relu(x, 0.2),
        "leaky steep": F.leaky_relu(x, -3.0),
        "elu": F.elu(x, 0.5),
        "celu": F.celu(x, 2.0),
        "prelu": F.prelu(x, slope),
        "rrelu": F.rrelu(x),
        "threshold": F.threshold(x, 0.5, 7.0),
        "hardtanh": F.hardtanh(x, -2, 3),
    }


@program(
    lambda: [torch.tensor([-30, -4.5, -2.5, -1, -0.5, -1e-6, 0, 1e-6, 0.3, 1, 1.5, 8, 1000])], dtypes=FLOATS
)
def unary_maths(x):
    names = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sinh cosh asin acos atan asinh acosh
        atanh erf erfc deg2rad abs neg floor ceil trunc frac round sign logit"""
    return {name: getattr(torch, name)(x) for name in names.split()} | {
        "relative log1p": (x * 1e-3).log1p() * 1e4,
        "whole log2": x.log2().floor(),
        "whole log10": x.log10().floor(),
        "nan_to_num": x.log().nan_to_num(3.0),
        "cube": (x / 64) ** 3,
        "negative base": x**-3,
        "tensor power": (x / 8) ** torch.floor(x.clamp(-2, 3)),
        "clamped nan": x.sqrt().clamp(0.5, 2),
        "maximum nan": torch.maximum(x.sqrt(), x),
        "fmax nan": torch.fmax(x.sqrt(), x),
    }


def _integers():
    values = torch.tensor([2**24 + 15, 2**31 - 1, -7, 7, 0, -(2**31) + 1])
    return [values.int(), values * 2**20 + 1, torch.tensor([3, -5, 2, -2, 9, 7])]


@program(_integers)
def integers(narrow, wide, divisor):
    results = {}
    for name, x in (("int32", narrow), ("int64", wide)):
        results |= {
            f"{name} %": x % 16,
            f"{name} //": x // 3,
            f"{name} // tensor": x // divisor,
            f"{name} % tensor": x % divisor,
            f"{name} fmod": x.fmod(divisor),
            f"{name} trunc": x.div(divisor, rounding_mode="trunc"),
            f"{name} abs": x.abs(),
            f"{name} relu": x.relu(),
            f"{name} clamp": x.clamp(-3, 2**24 + 1),
            f"{name} sign": x.sign(),
            f"{name} alpha": torch.sub(x, divisor, alpha=3),
            f"{name} true": x / divisor,
        }
    return results | {
        "power": (divisor * 1001) ** 4,
        "half": divisor * 0.5,
        "bool": (narrow > 0) + (wide > 9),
    }


@program(
    lambda: [
        torch.tensor([1, -1, 6, 0.3, 1e9, -7.5, 5, 0]),
        torch.tensor([0.1, 0.1, 3, -0.1, 7, 2, math.inf, 3]),
    ]
)
def float_division(x, y):
    return {
        "%": x % y,
        "fmod": x.fmod(y),
        "//": x // y,
        "trunc": x.div(y, rounding_mode="trunc"),
        "by zero": x // (y * 0),
        "atan2": torch.atan2(x, y - 3),
        "hypot": torch.hypot(x, y),
    }


@program(lambda: [torch.randn(5).half(), torch.tensor(3.0), torch.tensor(4), torch.arange(5).to(torch.uint8)])
def promotion(half, scalar, count, pixels):
    return {
        "0-d float": half / scalar,
        "0-d int": count * 0.5,
        "0-d unary": scalar.exp(),
        "0-d softmax": scalar.softmax(0),
        "large number": half * 1000 / 1e5,
        "small number": half * 1000 * 1e-8 * 1000,
        "uint8": pixels.float() / 255,
        "uint8 to int": pixels.long(),
        "to bool": half.relu().bool(),
        "to int": (half * 3).int(),
        "view of an input": half.view(5),
        "empty": half[:0],
        "with empty": torch.cat([half[:0], half, half]),
    }


@program(one, (3, 8, 6), (2, 12, 9), (5, 8, 5))
def shapes(x):
    batch, rows, columns = x.shape
    return {
        "reshape": x.reshape(batch, 2, -1, columns),
        "flatten": x.flatten(1),
        "unflatten": x.unflatten(1, (-1, 4)),
        "permute": x.permute(2, 0, 1),
        "squeeze": x.unsqueeze(1).unsqueeze(-1).squeeze(1),
        "expand": x[:, :1].expand(2, -1, rows, -1),
        "slice": x[1:, -5:-1, ::2],
        "slice by size": x[:, rows // 4 : rows - 1],
        "select": x[-1, :, 2],
        "chunk": x.chunk(2, -1)[1],
        "split": x.split([3, rows - 3], 1)[1],
        "tensor_split": x.tensor_split(3, -1)[1],
        "stack": torch.stack([x, x + 1], -2),
        "repeat": x.repeat(2, 1, 3, 2),
        "flip": x.flip(0, -1),
        "roll": x.roll((-3, 2), (1, 2)),
        "roll flat": x.roll(5),
        "bool": (x > 0).transpose(0, 1).flip(0)[:, :1].expand(-1, 4, -1),
        "int": (x * 9).long().repeat(1, 2, 1),
    }


@program(one, (2, 8, 4, 6), (3, 8, 6, 10))
def shuffles(x):
    return {
        "pixel_shuffle": F.pixel_shuffle(x, 2),
        "pixel_unshuffle": F.pixel_unshuffle(x, 2),
        "channel_shuffle": F.channel_shuffle(x, 2),
    }


@program(one, (37,), (100,), (30,), (200,), (300,), (10,), (90,), static=False)
def sizes(x):
    n = x.size(0)
    numbers = {
        "floor": math.floor(n * 0.29),
        "int": torch.sym_int(n * 0.7),
        "ceil": math.ceil(n * 0.07),
        "ceil of a quotient": math.ceil(n / 32),
        "negative": (7 - n) // 4 + (-n) % 8,
        "extremes": torch.sym_max(n, 50) - torch.sym_min(n, 40),
        "root": torch.sym_sqrt(n),
        "power": n**-0.5,
    }
    return {name: x[:2] * 0 + number for name, number in numbers.items()} | {
        "as a length": x[: math.floor(n * 0.29)],
        "half": x.half() / (n * 1000) * 1000,
    }


@program(
    lambda batch, n: [torch.randn(batch, n, 8), torch.randn(batch, 8, n)],
    (3, 5),
    (2, 9),
    constants=weights((6, 8), 6, 8),
    tolerance=TF32,
    dtypes=FLOATS,
)
def products(a, b, weight, bias, vector):
    return {
        "linear": F.linear(a, weight, bias),
        "linear of a vector": F.linear(a[0, 0], weight, bias),
        "matmul": a @ b,
        "matrix vector": a @ vector,
        "vector matrix": vector @ b,
        "dot": vector @ a[0, 0],
        "addmm": torch.addmm(bias, a[0], weight.T, beta=0.5, alpha=2),
        "baddbmm": torch.baddbmm((a @ b) * math.nan, a, b, beta=0),
        "einsum": torch.einsum("bik,bkj->jbi", a, b),
        "einsum ellipsis": torch.einsum("...k,ok", a, weight),
        "einsum three": torch.ops.aten.einsum("bik,ok,o->ib", [a, weight, bias], path=[1, 2, 0, 1]),
        "einsum diagonal": torch.einsum("bii->ib", a @ b),
        "einsum outer": torch.einsum("bik,o->bo", a, bias),
    }


def _attention_inputs(batch, queries, keys):
    mask = torch.rand(batch, 1, queries, keys) > 0.4
    mask[0, 0, 1] = False
    mask[1, 0, :, : keys - 3] = False
    return [torch.randn(batch, 4, queries, 16), *(torch.randn(batch, 4, keys, 16) for _ in "kv"), mask]


@program(_attention_inputs, (2, 8, 200), (3, 11, 7), tolerance=TF32, dtypes=FLOATS)
def attention(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    return {
        "plain": attend(q, k, v),
        "bool mask": attend(q, k, v, mask),
        "float mask": attend(q, k, v, mask.to(q.dtype).log()),
        "causal": attend(q, k, v, is_causal=True, scale=0.1),
        "grouped": attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        "three dimensions": attend(q[0], k[0], v[0]),
    }


@program(one, (3, 6, 5, 8), (2, 6, 9, 8), constants=weights(6, 6, 8, 8), dtypes=FLOATS)
def norms(x, scale, shift, weight, bias):
    return {
        "softmax": x.softmax(1),
        "log_softmax": (x * 50).log_softmax(-2),
        "cross entropy": (x.float().log_softmax(1) * x.float().abs()).sum(),
        "layer": F.layer_norm(x * 500, (8,), weight, bias),
        "layer over two": F.layer_norm(x, x.shape[2:]),
        "layer over three": F.layer_norm(x, x.shape[1:]),
        "rms": F.rms_norm(x * 500, (8,), weight),
        "rms of little": F.rms_norm(x / 100, (8,)),
        "group": F.group_norm(x * 500, 3, scale, shift),
        "group of vectors": F.group_norm(x[:, :, 0], 2),
        "one group": F.group_norm(x, 1, scale, shift),
        "instance": F.instance_norm(x * 500, weight=scale, bias=shift),
        "batch": F.batch_norm(x, shift, scale.abs(), scale, shift),
        "batch statistics": F.batch_norm(x, None, None, scale, training=True),
    }


@program(
    one,
    (2, 4, 9, 10),
    (3, 4, 12, 7),
    constants=weights((4, 4, 3, 2), (4, 2, 3, 3), 4),
    tolerance=TF32,
    dtypes=FLOATS,
)
def convolutions(x, full, grouped, bias):
    return {
        "same": F.conv2d(x, full, bias, padding="same", dilation=(2, 1)),
        "grouped": F.conv2d(x, grouped, bias, 2, (1, 2), groups=2),
        "unbatched": F.conv2d(x[0], full),
        "1-d": F.conv1d(x[:, :, 0], full[..., 0], bias, 2, 1),
        "3-d": F.conv3d(x.unsqueeze(2), full.unsqueeze(2), bias, padding=1),
        "computed weight": F.conv2d(x, full * x[0, 0, 0, 0], bias * x[0, 0, 0, 1]),
    }


@program(one, (2, 32, 10, 12), (1, 32, 7, 9), constants=weights((32, 1, 3, 3), 32), tolerance=TF32)
def padded_convolutions(x, depthwise, bias):
    return {
        "as in TensorFlow": F.conv2d(F.pad(x, [0, 1, 0, 1]), depthwise, bias, 2, groups=32),
        "twice": F.conv2d(F.pad(x, [2, 1]), depthwise, None, padding=(0, 1), groups=32),
        "not with zeros": F.conv2d(F.pad(x, [1, 0, 0, 2], value=3), depthwise, groups=32),
        "channels too": F.conv2d(F.pad(x[:, 2:], [1, 0, 0, 2, 1, 1]), depthwise, groups=32),
        "1-d": F.conv1d(F.pad(x[:, :, 0], [2, 0]), depthwise[..., 0], bias, groups=32),
    }


@program(
    one,
    (2, 8, 5, 6, 7),
    (3, 8, 8, 5, 6),
    constants=weights((8, 1, 3, 2, 3), 8),
    tolerance=TF32,
    dtypes=FLOATS[:2],
)
def depthwise_volumes(x, weight, bias):
    return {
        "padded": F.conv3d(x, weight, bias, padding=1, groups=8),
        "strided": F.conv3d(x, weight, None, (2, 1, 2), (1, 0, 2), groups=8),
        "dilated": F.conv3d(x, weight, bias, padding="same", dilation=(2, 1, 1), groups=8),
        "unbatched": F.conv3d(x[0], weight, bias, groups=8),
    }


@program(
    one,
    (2, 4, 5, 6),
    (3, 4, 7, 4),
    constants=weights((4, 4, 3, 2), (4, 2, 3, 3), (4, 2, 3), 4),
    tolerance=TF32,
)
def transposed_convolutions(x, full, grouped, line, bias):
    return {
        "output padding": F.conv_transpose2d(x, full, bias, 2, 1, 1),
        "beyond the padding": F.conv_transpose2d(x, full, bias, 3, (0, 1), 2),
        "grouped": F.conv_transpose2d(x, grouped, bias, 2, 1, groups=2),
        "dilated": F.conv_transpose2d(x, full, None, dilation=2),
        "strided and dilated": F.conv_transpose2d(x, full, bias, (3, 2), 1, (2, 3), dilation=(2, 4)),
        "computed weight": F.conv_transpose2d(x, full * x[0, 0, 0, 0], bias, 2, dilation=2),
        "1-d": F.conv_transpose1d(x[:, :, 0], line, None, 2, 1, 1),
    }


@program(one, (2, 3, 5, 10), (3, 3, 8, 7), (2, 3, 13, 9), dtypes=FLOATS)
def pooling(x):
    return {
        "max ceil": F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        "max ceil wide": F.max_pool2d(x, 3, 2, ceil_mode=True),
        "max dilated": F.max_pool2d(x, (2, 3), 2, 1, 2, ceil_mode=True),
        "max 1-d": F.max_pool1d(x[0].movedim(0, -1), 3, 2, 1),
        "max 3-d": F.max_pool3d(x, 2, 1, 1),
        "avg": F.avg_pool2d(x, 3, 2, 1),
        "avg ceil": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        "avg ceil unpadded": F.avg_pool2d(x, 3, 2, ceil_mode=True),
        "avg excluding": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "avg divisor": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=4),
        "avg 3-d": F.avg_pool3d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False),
        "global": F.adaptive_avg_pool2d(x * 1000, 1),
        "adaptive": F.adaptive_avg_pool2d(x, 4),
        "adaptive dividing": F.adaptive_avg_pool2d(x, (1, 5)),
        "adaptive growing": F.adaptive_avg_pool1d(x[0], 13),
        "adaptive max": F.adaptive_max_pool2d(x, (3, 4)),
    }


@program(lambda: [torch.randn(4, 3, 64) for _ in range(7)])
def first_elements_inside_reductions(a, b, c, d, e, f, g):
    """Each has an input of its own, so that each is fused into one kernel."""
    return {
        "slice, sum": (a * a[..., :1]).square().sum(2),
        "select, softmax": (b - b[0]).softmax(2),
        "slice, layer norm": F.layer_norm(c * c[:, :1], (64,)),
        "short mean, sum": (d - d.mean(1, keepdim=True)).exp().sum(),
        "short softmax, sum": e.softmax(1).exp().sum(2),
        "short log_softmax, sum": (f.log_softmax(1) * f.abs()).sum(),
        "short layer norm, sum": F.layer_norm(g.view(-1, 3), (3,)).exp().sum(),
    }


@program(lambda: [torch.rand(1, 1, 320, 640)])
def large_windows(x):
    return {"avg": F.avg_pool2d(x, 320), "max": F.max_pool2d(x, 320)}


@program(one, (2, 3, 5, 6), (3, 3, 7, 4))
def padding(x):
    results = {
        f"{mode} {widths}": F.pad(x, widths, mode)
        for mode in ("constant", "reflect", "replicate", "circular")
        for widths in ((1, 3, 2, 0), (2, -1, -1, 1), (1, 0, 0, 1, 2, 1))
    }
    return results | {
        "value": F.pad(x, (1, 1), value=-math.inf),
        "to a multiple": F.pad(x, (0, -x.size(-1) % 4)),
        "int": F.pad((x * 9).long(), (1, 2), value=2**40 + 1),
        "bool": F.pad(x > 0, (1, 2), value=True),
    }


@program(one, (2, 3, 10, 7), (1, 3, 5, 20), (2, 3, 13, 9), tolerance=5e-5, dtypes=FLOATS[:2])
def resizing(x):
    settings = {"x2": {"scale_factor": 2}, "x1.7": {"scale_factor": 1.7}, "to size": {"size": (4, 15)}}
    results = {
        f"{mode} {name}": F.interpolate(x, mode=mode, **setting)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for name, setting in settings.items()
    }
    return results | {
        "aligned": F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
        "aligned to a pixel": F.interpolate(x, (1, 3), mode="bicubic", align_corners=True),
        "to a pixel": F.interpolate(x, (1, 3), mode="bilinear"),
        "to twice its size": F.interpolate(x, (x.size(2) * 2, x.size(3) * 3)),
        "linear": F.interpolate(x[0], scale_factor=3, mode="linear"),
        "trilinear": F.interpolate(x[None], (4, 6, 9), mode="trilinear"),
        "antialiased": F.interpolate(x.float(), (3, 8), mode="bilinear", antialias=True),
        "antialiased cubic": F.interpolate(x.float(), scale_factor=0.45, mode="bicubic", antialias=True),
    }


SAMPLINGS = [("bilinear", "zeros", False), ("bilinear", "reflection", True), ("nearest", "border", False)]


@program(lambda n, h: [torch.randn(n, 3, h, 6), torch.randn(n, 4, h, 2)], (2, 5), (3, 7), tolerance=1e-4)
def image_sampling(x, grid):
    return {str(how): F.grid_sample(x, grid, *how) for how in SAMPLINGS}


@program(
    lambda n, h: [torch.randn(n, 3, 4, h, 6), torch.randn(n, 2, 4, h, 3)], (2, 5), (3, 7), tolerance=1e-4
)
def volume_sampling(x, grid):
    return {str(how): F.grid_sample(x, grid, *how) for how in SAMPLINGS}


@program(one, (3, 4), constants=weights((16, 4), (16, 4), 16), tolerance=TF32)
def cells(x, first, second, bias):
    hidden, cell = torch.lstm_cell(x, (x, -x), first, second, bias, bias)
    return {
        "lstm hidden": hidden,
        "lstm cell": cell,
        "gru": torch.gru_cell(x, -x, first[:12], second[:12], bias[:12], bias[4:]),
        "rnn": torch.rnn_relu_cell(x, -x, first[:4], second[:4]),
    }
