"""Samples for ops that have no OpInfo, and for forms and values that PyTorch's samples leave out."""

import functools
import math
import operator

import torch
from torch.nn import functional

from tests.operators.cases import Call

aten = torch.ops.aten


def scalar_operands(make):
    x = make(3, 4)
    for function in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge):
        yield Call(function, x, 2)
        yield Call(function, x, -0.5)
    mask = make(3, 1, dtype=torch.bool)
    yield Call(torch.where, mask, x, 0.5)
    yield Call(torch.where, mask, 1, x)
    yield Call(torch.where, mask, 1.0, 0)
    yield Call(torch.masked_fill, x, mask, -math.inf)
    shifts = () if x.dtype == torch.bool else (operator.lshift, operator.rshift)
    for function in (operator.and_, operator.or_, operator.xor, *shifts):
        yield Call(function, x, 3)
        yield Call(function, x, 5)


def large_integers(make):
    x = make(6)
    if x.dtype not in (torch.int32, torch.int64):
        return
    info = torch.iinfo(x.dtype)
    x = x.new_tensor([2**24 + 15, info.max, -7, info.min + 1, info.max - 1, 2**24 + 16])
    for function in (
        torch.bitwise_and,
        torch.bitwise_or,
        torch.bitwise_xor,
        torch.eq,
        torch.lt,
        torch.maximum,
    ):
        yield Call(function, x, x.roll(3))
    for function in (torch.amax, torch.amin, torch.argmax, torch.msort):
        yield Call(function, x)
    yield Call(torch.sort, x, stable=True)
    yield Call(torch.sum, x // 8)
    yield Call(torch.cumsum, x // 8, 0)
    yield Call(torch.remainder, x, 16)
    yield Call(torch.floor_divide, x, 3)
    yield Call(torch.bitwise_right_shift, x, x.new_tensor([0, 1, 2, 30, info.bits - 1, 70]))
    yield Call(torch.index_select, x, 0, make(4, low=0, high=6))


def special_values(make):
    x = make(4, 5)
    if not x.is_floating_point():
        return
    x[0, 2], x[1, 1], x[1, 3], x[2], x[3, 0] = math.nan, math.inf, -math.inf, -math.inf, -0.0
    tests = (torch.isnan, torch.isinf, torch.isfinite, torch.signbit, torch.logical_not, torch.nan_to_num)
    for function in (*tests, torch.max, torch.min, torch.argmax, torch.tril, torch.nansum, torch.Tensor.bool):
        yield Call(function, x)
    extremes = (torch.amax, torch.amin, torch.max, torch.min, torch.argmin, torch.cummax)
    for function in (*extremes, torch.logsumexp, torch.sum, torch.cumsum, torch.any, torch.logcumsumexp):
        yield Call(function, x, 1)
    for function in (torch.eq, torch.ne, torch.le, torch.ge, torch.maximum, torch.fmin, torch.isclose):
        yield Call(function, x, x.roll(1, 0))
    yield Call(torch.sort, x, stable=True)
    yield Call(torch.sort, x, stable=True, descending=True)
    yield Call(lambda x: x.topk(3).values, x)
    yield Call(lambda x: x.median(1).values, x)
    yield Call(lambda x: x.nanmedian(1).values, x)
    yield Call(torch.linalg.vector_norm, x, math.inf, 1)


def ties(make):
    for length in (7, 300, 3000):
        x = make(2, length, low=0, high=3, dtype=torch.int64).to(make().dtype)
        yield Call(torch.sort, x, stable=True)
        yield Call(torch.sort, x, stable=True, descending=True)
        yield Call(torch.max, x, 1)
        yield Call(torch.argmin, x, 1)


def long_sums(make):
    """A float16 accumulator would stall or overflow on these."""
    if make().is_floating_point():
        x = make(2, 5000, low=20, high=60)
        for function in (torch.mean, torch.var, torch.std, torch.logsumexp):
            yield Call(function, x, 1)
        yield Call(torch.linalg.vector_norm, x, dim=1)
        yield Call(torch.sum, x / 100, 1)
        yield Call(torch.cumsum, x / 100, 1)


def chained_reductions(make):
    """TensorRT fuses these into one kernel."""
    if make().is_floating_point():
        x, weights = make(6, 3), make(6, 3, low=0, high=1)
        yield Call(lambda x: x.logsumexp(1).sum(), x)
        yield Call(lambda x: (x - x.logsumexp(1, True)).mean(), x)
        yield Call(lambda x, weights: (x.softmax(1) * weights).sum(), x, weights)
        yield Call(lambda x, weights: ((x - x.amax(1, True)) * weights).sum((0, 1)), x, weights)
        yield Call(lambda x: functional.normalize(x).var(), x)
        yield Call(lambda x: (x - x.mean(0)).amax(), x)
        yield Call(lambda x, weights: ((x - x.mean(1, True)) * weights).sum(), x, weights)
        yield Call(lambda x, weights: (x * weights).sum(1).div(weights.sum(1)).argmax(), x, weights)


def model_sizes(make):
    """Long axes take other kernels than the short ones of PyTorch's samples."""
    x = make(2, 30000)
    yield Call(torch.argmax, x, -1)
    yield Call(lambda x: x.topk(100).values, x)
    yield Call(lambda x: x.topk(x.shape[0] + 1, largest=False).values, x)
    yield Call(torch.cumsum, x > 0, 1)
    yield Call(torch.gather, x, 1, make(2, 500, low=0, high=30000, dtype=torch.int64))
    yield Call(functional.embedding, make(3, 40, low=0, high=500, dtype=torch.int64), make(500, 64))


def bfloat16_values(make):
    x, index = make(4, 70, dtype=torch.bfloat16), make(4, 1, low=0, high=70, dtype=torch.int64)
    for function in (torch.sum, torch.std, torch.max, torch.cumsum, torch.logsumexp, torch.gt):
        yield Call(function, x, 1)
    yield Call(torch.sort, x, stable=True)
    yield Call(torch.scatter, x, 1, index, 2)
    yield Call(torch.triu, x)


def casts(make):
    x = make(3, 4)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool):
        yield Call(torch.Tensor.to, x, dtype)
        yield Call(torch.Tensor.type_as, x, make(2, dtype=dtype))
    yield Call(aten._to_copy, x, dtype=torch.float32)
    yield Call(lambda x: x.T.contiguous(), x)
    yield Call(aten.copy, x, make(4, dtype=torch.int32))


def repeats(make):
    yield Call(torch.repeat_interleave, make(2, 3), 2)
    yield Call(torch.repeat_interleave, make(2, 3, 4), 3, dim=1)
    yield Call(torch.repeat_interleave, make(2, 3), 2, dim=-1)


def tensor_splits(make):
    yield Call(torch.tensor_split, make(7, 3), 3)
    yield Call(torch.tensor_split, make(3, 7), [1, 5], dim=1)
    yield Call(torch.tensor_split, make(3, 7), [-2], dim=-1)


def folds(make):
    yield Call(functional.fold, make(2, 12, 12), (4, 5), 2)
    yield Call(functional.fold, make(12, 9), (5, 6), (3, 2), (1, 2), 1, 2)


def advanced_indexing(make):
    x = make(4, 5, 6, 3)

    def at(*shape, dtype=torch.int64):
        return make(*shape, low=-3, high=3, dtype=dtype)

    for indices in (
        [at(7)],
        [None, at(2, 2, dtype=torch.int32)],
        [None, at(2, 1), at(7)],
        [at(2), None, at(2)],
        [None, at(2), None, at(7, 1)],
        [at(2), at(2), at(2), at(2)],
        [None, None, None, at()],
        [at(0)],
    ):
        yield Call(aten.index, x, indices)


def assignments(make):
    """Writes, which reach the engine as scatters."""

    def assign(x, where, value):
        y = x.clone()
        y[where] = value
        return y

    def update(x, other):
        y = x.clone()
        y[1:].mul_(other)
        y[:, 0].zero_()
        y.diagonal().fill_(1)
        return y

    def from_empty(x):
        y, z = x.new_empty(x.shape), torch.empty_like(x)
        return y.copy_(x), z.fill_(1), torch.empty(x.shape, device=x.device).fill_(2)

    x, distinct = make(4, 5, 6), make(3, dtype=torch.int64).new_tensor([2, -1, 0])
    yield Call(assign, x, (..., slice(1, 3)), 0)
    yield Call(assign, x, slice(-2, None), make(5, 6))
    yield Call(assign, x, (slice(None), slice(None, None, 2)), make(3, 1))
    yield Call(assign, x, (-1, 2), make(6))
    yield Call(assign, x, (slice(None), distinct), make(4, 3, 6))
    yield Call(assign, x, (distinct, slice(None), distinct), make(3, 5))
    yield Call(assign, x, (slice(None), distinct[:, None], distinct), make())
    yield Call(assign, x, make(4, 5, 6, dtype=torch.bool), make())
    yield Call(assign, x, make(4, 5, dtype=torch.bool), make(6))
    yield Call(assign, x, make(4, 5, dtype=torch.bool), 1)
    yield Call(assign, x, (slice(None), distinct), 1)
    yield Call(assign, x, (..., x.new_ones(6, dtype=torch.bool).cumsum(0) % 2 == 0), make(5, 3))
    yield Call(assign, x, (slice(None), make(5, dtype=torch.bool)), make(4, 1, 6))
    yield Call(torch.index_put, x, [distinct.repeat(2)], make(6, 5, 6), accumulate=True)
    yield Call(update, make(4, 5), make(5))
    yield Call(from_empty, x)
    yield Call(aten.zero, x)


def one_hots(make):
    yield Call(functional.one_hot, make(3, 2, low=0, high=2), 4)
    yield Call(functional.one_hot, make(low=0, high=2), 2)


def sized_factories(make):
    """Sizes come from an input, so they are dynamic where it is."""
    x = make(5, 3)
    options = {"dtype": x.dtype, "device": x.device}
    yield Call(lambda x: torch.arange(x.shape[0], **options), x)
    yield Call(lambda x: torch.arange(x.shape[0], -2, -2, **options), x)
    yield Call(lambda x: torch.arange(1, x.shape[0], **options), x)
    yield Call(lambda x: torch.full((x.shape[0], 2), 1, **options), x)
    yield Call(lambda x: torch.zeros(x.shape, **options), x)
    yield Call(lambda x: torch.ones(x.shape, **options), x)
    yield Call(lambda x: torch.eye(x.shape[0], 4, **options), x)
    yield Call(lambda x: torch.linspace(-1, 1, x.shape[0], device=x.device), x)
    yield Call(lambda x: x.new_full((2, x.shape[0]), 1), x)
    yield Call(lambda x: x.new_zeros(x.shape[0]), x)
    yield Call(lambda x: x.new_ones(x.shape[0]), x)


def _recurrent(make, op, gates, states):
    for layers, bias, both, batch_first in (
        (1, True, False, False),
        (2, True, True, True),
        (1, False, True, False),
    ):
        directions, weights = 1 + both, []
        for layer in range(layers):
            for _ in range(directions):
                shapes = [(gates * 4, 4 * directions if layer else 3), (gates * 4, 4)] + [
                    (gates * 4,)
                ] * 2 * bias
                weights += [make(*shape, low=-0.5, high=0.5) for shape in shapes]

        def run(x, weights, layers=layers, bias=bias, both=both, batch_first=batch_first):
            start = x.select(int(batch_first), 0)[:, :1].expand(layers * (1 + both), -1, 4).contiguous()
            state = [start, start * 0.5] if states == 2 else start
            return op(x, state, weights, bias, layers, 0.0, False, both, batch_first)

        yield Call(run, make(5, 2, 3, low=-1, high=1), weights)


def lstms(make):
    return _recurrent(make, torch.lstm, 4, 2)


def grus(make):
    return _recurrent(make, torch.gru, 3, 1)


def rnns(make):
    yield from _recurrent(make, torch.rnn_tanh, 1, 1)
    yield from _recurrent(make, torch.rnn_relu, 1, 1)


def cells(make):
    for op, gates in (
        (torch.lstm_cell, 4),
        (torch.gru_cell, 3),
        (torch.rnn_tanh_cell, 1),
        (torch.rnn_relu_cell, 1),
    ):
        x, *state = (make(2, size, low=-1, high=1) for size in (3, 4, 4))
        shapes = [(gates * 4, 3), (gates * 4, 4), (gates * 4,), (gates * 4,)]
        weights = [make(*shape, low=-0.5, high=0.5) for shape in shapes]
        yield Call(op, x, state if gates == 4 else state[0], *weights)
        if gates != 4:  # On a GPU, torch cannot trace an LSTM cell that has no bias.
            yield Call(op, x, state[0], *weights[:2])


def norms_in_eval_mode(make):
    """Most of PyTorch's samples update running statistics."""
    for shape in ((2, 3, 7), (2, 3, 4, 5), (2, 3, 4, 2, 3)):
        x, mean, variance, weight, bias = make(*shape), make(3), make(3, low=0.5), make(3), make(3)
        yield Call(functional.instance_norm, x)
        yield Call(functional.instance_norm, x, weight=weight, bias=bias, eps=0.5)
        yield Call(functional.instance_norm, x, mean, variance, weight, bias, use_input_stats=False)
        yield Call(functional.batch_norm, x, mean, variance, weight, bias)


def affine_grids(make):
    yield Call(functional.affine_grid, make(2, 2, 3), (2, 1, 4, 5), align_corners=False)
    yield Call(functional.affine_grid, make(2, 2, 3), (2, 1, 4, 5), align_corners=True)
    yield Call(functional.affine_grid, make(2, 3, 4), (2, 1, 3, 4, 5), align_corners=False)


def volume_deconvolutions(make):
    """TensorRT-RTX 1.4 gets a kernel of 2 with a stride of 2 wrong, but for small volumes."""
    for shape in ((1, 8, 4, 4, 4), (2, 8, 8, 16, 16), (1, 8, 16, 32, 32)):
        for bias in (None, make(8)):
            yield Call(functional.conv_transpose3d, make(*shape), make(8, 8, 2, 2, 2), bias, stride=2)


def antialiased_resizes(make):
    for mode in ("bilinear", "bicubic"):
        for size in ((3, 4), (9, 5)):
            yield Call(functional.interpolate, make(2, 3, 7, 10), size, mode=mode, antialias=True)


def inner_spellings(make):
    """What the usual ops become in a program that was traced or exported after decomposition."""

    def first(op):
        return functools.wraps(op, ["__name__"], [])(lambda *args: op(*args)[0])

    x, channel, variance = make(2, 4, 5, 6), make(4), make(4, low=0.5)
    yield Call(torch.positive, x)
    yield Call(aten.dropout, x, 0.5, False)
    yield Call(aten.norm.ScalarOpt_dim, x, 3, [1])
    yield Call(aten._prelu_kernel, x, make(4, 1, 1))
    yield Call(first(aten.log_sigmoid_forward), x)
    yield Call(aten._safe_softmax, x, -1)
    yield Call(aten.convolution, x, make(3, 4, 2, 2), make(3), [1, 2], [1, 0], [1, 1], False, [0, 0], 1)
    yield Call(aten.convolution, x, make(4, 3, 2, 2), None, [2, 2], [0, 0], [1, 1], True, [1, 0], 1)
    yield Call(first(aten._fused_rms_norm), x, [6], make(6), 1e-5)
    yield Call(first(aten.native_group_norm), x, channel, channel, 2, 4, 30, 2, 1e-5)
    yield Call(first(aten.native_batch_norm), x, channel, channel, channel, variance, False, 0.1, 1e-5)
    yield Call(
        first(aten._native_batch_norm_legit_no_training), x, channel, channel, channel, variance, 0.1, 1e-5
    )
    yield Call(first(aten.native_layer_norm), x, [6], make(6), make(6), 1e-5)
    yield Call(first(aten.max_pool1d_with_indices), make(2, 3, 8), [2])
    yield Call(first(aten.max_pool2d_with_indices), x, [2, 2])
    yield Call(first(aten.max_pool3d_with_indices), x, [2, 2, 2])
    for op in (aten.reflection_pad2d, aten.replication_pad2d, aten._pad_circular):
        yield Call(op, x, [1, 2, 0, 3])
    heads = [make(2, 3, 5, 8, low=-1, high=1) for _ in range(3)]
    if x.is_cuda:
        yield Call(first(aten._scaled_dot_product_efficient_attention), *heads, None, False)
    else:
        yield Call(first(aten._scaled_dot_product_flash_attention_for_cpu), *heads)
