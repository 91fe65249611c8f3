"""Ops, and the values that examples never hold. The ops of a group take the same inputs."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import special

INF, NAN = math.inf, math.nan


@dataclass
class Group:
    ops: dict
    inputs: list
    """The hard ones. Their last axis, or else their first, lists the cases."""


def named(names, *spaces):
    return {name: next(getattr(s, name) for s in spaces if hasattr(s, name)) for name in names.split()}


def signed(*sizes):
    return [sign * size for size in sizes for sign in (1, -1)]


def pairs(values, dtype):
    values = torch.tensor(values, dtype=dtype)
    return [part.flatten() for part in torch.meshgrid(values, values, indexing="ij")]


UNARY = named(
    """abs acos acosh asin asinh atan atanh ceil celu cos cosh elu erf erfc exp exp2 expm1 floor frac gelu
    hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan isneginf leaky_relu log log10 log1p log2
    logical_not logit logsigmoid mish nan_to_num ndtr neg reciprocal relu relu6 round rsqrt selu sigmoid sign
    silu sin sinh softplus softshrink softsign sqrt square tan tanh tanhshrink trunc""",
    torch,
    F,
    special,
) | {
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-2, 50),
    "clamp_min": lambda x: x.clamp_min(1),
    "threshold": lambda x: F.threshold(x, 1, 5),
    "cube": lambda x: x**3,
    "root": lambda x: x**0.5,
    "bool": lambda x: x.bool(),
    "times 0": lambda x: x * 0,
    "log of sigmoid": lambda x: x.float().clamp(-80, 80).sigmoid().log(),
    "log of softplus": lambda x: F.softplus(x.float().clamp(-80, 80)).log(),
    "bce with logits": lambda x: F.binary_cross_entropy_with_logits(
        x, torch.full_like(x, 0.25), reduction="none"
    ),
}

BINARY = named(
    """add atan2 div eq floor_divide fmax fmin fmod ge gt heaviside hypot isclose le logaddexp logical_and lt
    maximum minimum mul ne pow remainder sub xlogy""",
    torch,
) | {
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "clamp by tensor": lambda x, y: x.clamp(min=y),
    "where": lambda x, y: torch.where(x > 1, x, y),
    "scatter amax": lambda x, y: x.scatter_reduce(0, torch.arange(len(x), device=x.device), y, "amax"),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -INF),
    "huber_loss": lambda x, y: F.huber_loss(x, y, reduction="none"),
    "mse_loss": lambda x, y: F.mse_loss(x, y, reduction="none"),
}


def along(names):
    return {name: lambda x, op=op: op(x, 1) for name, op in named(names, torch).items()}


def images(x):
    return x.reshape(-1, 1, 4, 4)


ROWS = along(
    "all amax amin any argmax argmin cumsum log_softmax logsumexp max mean min nansum softmax std sum var"
) | {
    "max of all": lambda x: torch.stack([x.max(), x[:3].max(), x.min(), x[:3].min()]),
    "max is NaN": lambda x: x.max().isnan(),
    "argmax of all": lambda x: x.argmax(),
    "prod": lambda x: x[:, 4:7].float().prod(1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "max norm": lambda x: torch.linalg.vector_norm(x, INF, dim=1),
    "count norm": lambda x: torch.linalg.vector_norm(x, 0, dim=1),
    "normalize": lambda x: F.normalize(x.float()),
    "sort": lambda x: x.sort(1).values,
    "topk": lambda x: x.topk(3).values,
    "least k": lambda x: x.topk(3, largest=False).values,
    "cummax": lambda x: x.cummax(1).values,
    "median": lambda x: x.median(1).values,
    "layer_norm": lambda x: F.layer_norm(x, (16,)),
    "rms_norm": lambda x: F.rms_norm(x, (16,), eps=1e-6),
    "group_norm": lambda x: F.group_norm(images(x), 1),
    "cross_entropy": lambda x: F.cross_entropy(x, x.new_ones(len(x), dtype=torch.long), reduction="none"),
    "max_pool1d": lambda x: F.max_pool1d(x[:, None], 2),
    "max_pool2d": lambda x: F.max_pool2d(images(x), 3, 2, 1),
    "max_pool indices": lambda x: F.max_pool2d(images(x), 2, return_indices=True)[0],
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(images(x), 1),
    "avg_pool2d": lambda x: F.avg_pool2d(images(x), 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(images(x), 3),
    "nearest": lambda x: F.interpolate(images(x), scale_factor=2),
    "pad": lambda x: F.pad(x, (1, 2), value=-INF),
    "tril": lambda x: x.tril(4),
}


def rows():
    """Whole multiples of a power of two, so that sums do not depend on their order."""
    tame = torch.tensor([3, -7, 1, 5, -2, 8, -4, 6, 0, -1, 7, -6, 2, -5, 4, -3]) / 8

    def holding(**values):
        row = tame.clone()
        for place, value in values.items():
            row[int(place[2:])] = value
        return row

    flat = [torch.full((16,), value) for value in (0.0, -INF, INF, NAN)]
    special = [holding(at0=NAN), holding(at5=NAN), holding(at15=NAN), holding(at2=INF, at6=NAN, at9=NAN)]
    infinite = [holding(at5=INF), holding(at4=-INF), holding(at4=INF, at11=-INF)]
    return torch.stack([tame * 128, tame * 8192, tame - 100, *flat, *special, *infinite])


def divisor(y):
    """Neither 0, which raises, nor -1, which overflows."""
    return torch.where((y == 0) | (y + 1 == 0), 7, y)


def grid(x):
    return x.reshape(-1, 4)


INTEGERS = named("add bitwise_and bitwise_xor eq ge isclose lt maximum minimum mul sub", torch) | {
    "abs": lambda x, y: x.abs(),
    "neg": lambda x, y: -x,
    "sign": lambda x, y: x.sign(),
    "square": lambda x, y: x**2,
    "times 3": lambda x, y: x * 3,
    "times 3, compared": lambda x, y: x * 3 > 50,
    "times 3, as float": lambda x, y: (x * 3).float(),
    "clamp": lambda x, y: x.clamp(min=3),
    "relu": lambda x, y: x.relu(),
    "floor_divide": lambda x, y: x // divisor(y),
    "remainder": lambda x, y: x % divisor(y),
    "fmod": lambda x, y: x.fmod(divisor(y)),
    "true divide": lambda x, y: x / divisor(y),
    "shift left": lambda x, y: x << 3,
    "shift right": lambda x, y: x >> 3,
    "where": lambda x, y: torch.where(y > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1),
    "flip": lambda x, y: torch.cat([x, y]).flip(0),
    "pad": lambda x, y: F.pad(x, (1, 1)),
    "tril": lambda x, y: grid(y).tril(),
    "bool": lambda x, y: x.bool(),
    "int32": lambda x, y: x.int(),
    "uint8": lambda x, y: x.to(torch.uint8),
    "int8": lambda x, y: x.to(torch.int8),
    "sum of all": lambda x, y: y.sum(),
    "sort": lambda x, y: grid(y).sort(1).values,
    **{
        name: lambda x, y, op=op: op(grid(y))
        for name, op in along("all amax amin any argmax argmin cumsum max prod sum").items()
    },
}
WHOLE = {
    torch.int64: [2**53 + 1, 2**53, 10**9 + 7, 10**9 + 9, -(2**53) - 1, 2**63 - 1, 2**32, 2**31, 0, -3, 1, 5],
    torch.int32: [2**24 + 1, 2**24, 10**9 + 7, 10**9 + 9, -(2**24) - 1, 2**31 - 1, 46341, 256, 0, -3, 1, 5],
    torch.uint8: [100, 3, 255, 254, 128, 0, 1, 16],
}

CASTS = {
    "long": lambda x: x.long(),
    "long, and back": lambda x: x.long().float(),
    "int": lambda x: x.clamp(-2e9, 2e9).int(),
    "int, and back": lambda x: x.clamp(-2e9, 2e9).int().float(),
    "uint8": lambda x: x.clamp(0, 255).to(torch.uint8),
    "half": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
}

VIEWS = {
    "pointwise": lambda x, w: x[..., 1:18].tanh() * x[..., 3:20],
    "strided": lambda x, w: x[:, 1::2, 1::3] + 1,
    "linear": lambda x, w: F.linear(x[..., 3:35], w[:16, 1:33]),
    "norm": lambda x, w: F.layer_norm(x.flatten()[1:65], (64,)),
    "softmax": lambda x, w: x[..., 5:38].softmax(-1),
    "attention": lambda x, w: F.scaled_dot_product_attention(
        *(x[None, ..., start : start + 16] for start in (1, 3, 5))
    ),
    "convolution": lambda x, w: F.conv2d(
        x.reshape(2, 24, 5, 8)[:, 3:19], w.flatten()[1:257].view(16, 16, 1, 1)
    ),
}


def groups():
    sizes = (0.0, 1e-10, 1e-4, 0.5, 1, 2.5, 6, 10, 18, 30, 60, 88, 100, 1e4, INF)
    floats = {
        "unary": Group(UNARY, [torch.tensor([*signed(*sizes), NAN])]),
        "binary": Group(BINARY, pairs([0, *signed(0.5, 1, 3, 100, 1e4, INF), NAN], torch.float32)),
        "rows": Group(ROWS, [rows()]),
    }
    halves = {f"{name}-float16": Group(g.ops, [x.half() for x in g.inputs]) for name, g in floats.items()}
    whole = {str(dtype)[6:]: Group(INTEGERS, pairs(values, dtype)) for dtype, values in WHOLE.items()}
    seeded = torch.Generator().manual_seed(0)
    views = [torch.randn(shape, generator=seeded).half() for shape in ((2, 24, 40), (16, 40))]
    return {
        **floats,
        **halves,
        **whole,
        "casts": Group(
            CASTS, [torch.tensor(signed(0.5, 2.7, 200.9, 65520, 2.0**24 + 2, 2.0**31, 1e10, 1e18))]
        ),
        "views-float16": Group(VIEWS, views),
    }


GROUPS = groups()
