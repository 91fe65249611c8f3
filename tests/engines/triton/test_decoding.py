"""A step of decoding runs in a few kernels, and updates its cache where that lies."""

import functools

import pytest
import torch
import torch.nn.functional as F

from porosx.ir.quantization import LINEAR, Rounding
from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")

from porosx.engines.triton.kernels import decode_attention
from tests.engines.triton.harness import HOPPER, planned

pytestmark = pytest.mark.usefixtures("runnable")
WIDTH, HEADS, KV_HEADS, HEAD = 24, 4, 2, 8
CACHES = (3, 4)


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    usual = decode_attention._tile_for
    monkeypatch.setattr(decode_attention, "_tile_for", lambda *a: usual(*a)._replace(keys=16, least=32))


def same_sizes(*sizes):
    for size in sizes:
        torch._check(size == sizes[0])


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(x, angles, rotated):
    part, half = x[..., :rotated], rotated // 2
    turned = torch.cat([-part[..., half:], part[..., :half]], -1)
    return torch.cat([part * angles.cos() + turned * angles.sin(), x[..., rotated:]], -1)


def layer(x, mask, rows, keys, values, norm, head_norm, *weights, linear=F.linear):
    """With grouped queries, QK-norm, RoPE on half of each head, and a gated MLP."""
    same_sizes(x.shape[0], mask.shape[0], keys.shape[1], values.shape[1])
    same_sizes(mask.shape[1], keys.shape[0], values.shape[0])
    same_sizes(x.shape[1], rows.shape[0])
    *qkv, output, gate, up, down = weights
    normed = rms_norm(x, norm)
    q, k, v = (linear(normed, one).unflatten(-1, (-1, HEAD)).transpose(1, 2) for one in qkv)
    angles = (rows[:, None].float() * head_norm[:4]).to(x.dtype) * 0.03125
    q, k = (rope(rms_norm(one, head_norm), angles, 4) for one in (q, k))
    keys, values = (old.index_copy(0, rows, new.permute(2, 0, 1, 3)) for old, new in ((keys, k), (values, v)))
    seen = (torch.arange(mask.shape[1], device=x.device) <= rows[:, None]) & mask[:, None, None]
    cached = (one.permute(1, 2, 0, 3) for one in (keys, values))
    y = F.scaled_dot_product_attention(q, *cached, seen, enable_gqa=True)
    x = x + linear(y.transpose(1, 2).flatten(2), output)
    normed = rms_norm(x, norm)
    return keys, values, x + linear(F.silu(linear(normed, gate)) * linear(normed, up), down)


def weights(device, dtype=torch.half):
    torch.manual_seed(0)
    filters = [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD, WIDTH, 20, 20, WIDTH]
    depths = [WIDTH] * 3 + [HEADS * HEAD, WIDTH, WIDTH, 20]
    matrices = [torch.randn(n, k) * k**-0.5 for n, k in zip(filters, depths, strict=True)]
    return [one.to(device, dtype) for one in (torch.rand(WIDTH) + 0.5, torch.rand(HEAD) + 0.5, *matrices)]


def step(device, batch, capacity, position, new=1, dtype=torch.half):
    """The last row of the batch is padded on the left."""
    mask = torch.ones(batch, capacity, dtype=torch.bool, device=device)
    mask[-1, : position // 3] = False
    x, *caches = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in [(batch, new, WIDTH), *[(capacity, batch, KV_HEADS, HEAD)] * 2]
    )
    return [x, mask, torch.arange(position, position + new, device=device), *caches]


def ranges(new=None):
    batch, rows = (1, 16), (2, 128)
    spans = {0: {0: batch}, 1: {0: batch, 1: rows}, 3: {0: rows, 1: batch}, 4: {0: rows, 1: batch}}
    return spans | ({0: {0: batch, 1: new}, 2: {0: new}} if new else {})


def exactly(function, *tensors):
    return function(*(one.float() if one.is_floating_point() else one for one in tensors))


def assert_updates_in_place(session, function, inputs, constants, tolerance=4e-3):
    expected, got = exactly(function, *inputs, *constants), session(inputs)
    assert all(got[output] is inputs[given] for output, given in enumerate(CACHES))
    for ours, theirs in zip(got, expected, strict=True):
        assert_near(ours.float(), theirs, tolerance)


def launched(plan, names):
    assert not plan.unfused
    return " ".join(name for name in names if name not in ("LayoutTransform", "Update", "IndexMap"))


def test_a_layer_is_five_kernels_that_read_only_the_filled_rows(device):
    constants = weights(device)
    graph = graph_of(layer, *step(device, 2, 9, 5), constants=constants, ranges=ranges())
    names, plan, session = planned(graph, device, HOPPER._replace(sm_count=4), CACHES)
    assert launched(plan, names) == "Gemv OpenSpans DecodeAttention Gemv Gemv Gemv"
    for sizes in [(1, 4, 0), (1, 128, 110), (2, 60, 50)]:
        assert_updates_in_place(session, layer, step(device, *sizes), constants)

    inputs = step(device, 1, 128, 60)
    expected = exactly(layer, *inputs, *constants)[2]
    for cache in inputs[3:]:
        cache[60:] = cache[:20] = torch.nan
    assert_near(session(inputs)[2].float(), expected, 4e-3)

    inputs[2] += 68
    before = inputs[3].clone()
    torch.testing.assert_close(session(inputs)[0], before, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_a_prompt_is_appended_and_only_a_donated_cache_is_written(device, dynamic):
    constants, inputs = weights(device), step(device, 2, 14, 4, new=9)
    graph = graph_of(layer, *inputs, constants=constants, ranges=ranges((1, 9)) if dynamic else None)
    names, plan, session = planned(graph, device, donated=[3])
    assert names.count("IndexCopy") == 2 and "Attention" in names and "Gemv" not in names
    assert not (dynamic and plan.unfused)
    expected, values = exactly(layer, *inputs, *constants), inputs[4].clone()
    got = session(inputs)
    assert got[0] is inputs[3] and torch.equal(inputs[4], values)
    for ours, theirs in zip(got, expected, strict=True):
        assert_near(ours.float(), theirs, 4e-3)


def test_a_long_prompt_skips_closed_tiles_and_heeds_gaps_in_the_mask(device):
    constants, inputs = weights(device), step(device, 2, 14, 4, new=9)
    spans = ranges((1, 70)) | {
        1: {0: (1, 16), 1: (2, 400)},
        **{at: {0: (2, 400), 1: (1, 16)} for at in CACHES},
    }
    _, _, session = planned(
        graph_of(layer, *inputs, constants=constants, ranges=spans), device, donated=CACHES
    )
    inputs = step(device, 2, 330, 200, new=66 if device == "cuda" else 3)
    inputs[1][0, 70] = False
    expected = exactly(layer, *inputs, *constants)[2]
    inputs[4][320:] = inputs[4][:64, 1] = torch.nan
    assert_near(session(inputs)[2].float(), expected, 4e-3)


def test_8_bit_weights(device):
    norm, head_norm, *matrices = weights(device)
    steps = [one.float().abs().amax(1, True) / 127 for one in matrices]
    rounded = [(one / size).round().to(torch.int8) for one, size in zip(matrices, steps, strict=True)]

    def in_8_bits(x, mask, rows, keys, values, norm, head_norm, *held):
        pairs = zip(held[:7], held[7:], strict=True)
        linear = lambda x, pair: LINEAR(x, *pair, None, *Rounding())  # noqa: E731
        return layer(x, mask, rows, keys, values, norm, head_norm, *pairs, linear=linear)

    constants = [norm, head_norm, *rounded, *steps]
    graph = graph_of(in_8_bits, *step(device, 2, 9, 5), constants=constants, ranges=ranges())
    names, plan, session = planned(graph, device, donated=CACHES)
    assert launched(plan, names) == "Gemv OpenSpans DecodeAttention Gemv Gemv Gemv"
    assert sum(one.dtype == torch.int8 for one in plan.constants) == 7
    for batch in (1, 2):
        assert_updates_in_place(session, in_8_bits, step(device, batch, 8, 6), constants)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("depth", [2048, 1100, 1001])
def test_8_bit_weights_keep_small_inputs_beside_outliers_and_nan(device, depth):
    def function(x, cache, row, weight, steps):
        return cache.index_copy(0, row, LINEAR(x, weight, steps, None, *Rounding()))

    weight = torch.randint(-128, 128, (300, depth), device=device, dtype=torch.int8)
    steps, x = torch.rand(300, 1, device=device) + 0.5, torch.randn(1, depth, device=device) * 1e-9
    x[0, :4], x[0, 8:16], weight[:, :4] = 1e9, 0, 0
    inputs = [x, x.new_zeros(1, 300), torch.tensor([0], device=device)]
    names, _, session = planned(graph_of(function, *inputs, constants=[weight, steps]), device)
    assert names == ["Gemv", "IndexCopy"]
    assert_near(session(inputs)[0].double() * 1e9, x.double() @ (weight * steps).double().T * 1e9, 1e-4)
    x[0, -1] = torch.nan
    assert session(inputs)[0].isnan().all()


def cross_attention(x, keys, values, bias, norm, weight, shift):
    """The norm is over all heads, so that attention cannot take it."""
    q = F.layer_norm(F.linear(F.layer_norm(x, [WIDTH], norm, norm), weight, shift), [HEADS * HEAD])
    return F.scaled_dot_product_attention(q.view(-1, HEADS, 1, HEAD), keys, values, bias)


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.half), (2, torch.float32)])
def test_one_query_over_keys_that_are_only_read_with_a_bias_for_each_head(device, batch, dtype):
    made = functools.partial(torch.randn, device=device, dtype=dtype)
    bias, least = made(batch, HEADS, 1, 70), torch.finfo(dtype).min
    bias[0, 0, :, 9:], bias[0, 1, :, :40], bias[0, 2, :, 5:60] = least, -torch.inf, least
    inputs = [made(batch, WIDTH), made(batch, HEADS, 70, HEAD), made(batch, HEADS, 70, HEAD), bias]
    constants = [made(WIDTH), made(HEADS * HEAD, WIDTH), made(HEADS * HEAD)]
    graph = graph_of(cross_attention, *inputs, constants=constants)
    names, plan, session = planned(graph, device, HOPPER._replace(sm_count=8))
    assert launched(plan, names) == "Gemv Pointwise OpenSpans DecodeAttention"
    assert_near(session(inputs)[0].float(), exactly(cross_attention, *inputs, *constants), 4e-3)


def by_hand(q, keys, values, bias, angles):
    """Gemma 2's soft-capped scores, after GPT-J's RoPE of neighbours."""
    turned = torch.stack([-q[..., 1::2], q[..., ::2]], -1).flatten(-2)
    q = q * angles.cos().repeat_interleave(2, -1) + turned * angles.sin().repeat_interleave(2, -1)
    scores = (q.reshape(2, KV_HEADS, -1, HEAD) @ keys.transpose(2, 3)).reshape(2, HEADS, 1, -1)
    weights = (torch.tanh(scores * 0.5 / 3) * 3 + bias).softmax(-1, torch.float32).to(q.dtype)
    return (weights.reshape(2, KV_HEADS, -1, keys.shape[2]) @ values).reshape(q.shape)


def test_attention_that_is_written_by_hand_under_a_mask_with_holes(device):
    made = functools.partial(torch.randn, device=device, dtype=torch.half)
    bias = torch.zeros_like(made(2, 1, 1, 40))
    bias[0, ..., 3:20] = bias[1, ..., 30:] = torch.finfo(torch.half).min
    inputs = [made(2, HEADS, 1, HEAD), *made(2, 2, KV_HEADS, 40, HEAD), bias, made(HEAD // 2)]
    names, plan, session = planned(graph_of(by_hand, *inputs), device)
    assert launched(plan, names) == "OpenSpans DecodeAttention"
    assert_near(session(inputs)[0].float(), exactly(by_hand, *inputs), 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("size", [64, 80, 256])
def test_a_long_cache_is_split_over_the_gpu(device, size, monkeypatch):
    def attention(q, keys, values, mask):
        same_sizes(q.shape[0], keys.shape[0], values.shape[0], mask.shape[0])
        same_sizes(keys.shape[2], values.shape[2], mask.shape[3])
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)

    def inputs(batch, keys):
        mask = torch.rand(batch, 1, 1, keys, device=device) < 0.9
        mask[0] = torch.arange(keys, device=device) >= keys // 3
        shapes = [(batch, 6, 1, size), *[(batch, 2, keys, size)] * 2]
        return [*(torch.randn(shape, device=device, dtype=torch.half) for shape in shapes), mask]

    monkeypatch.undo()
    batch, keys = {0: (1, 16)}, (2, 9000)
    spans = {0: batch, 1: batch | {2: keys}, 2: batch | {2: keys}, 3: batch | {3: keys}}
    names, plan, session = planned(graph_of(attention, *inputs(3, 9), ranges=spans), device)
    assert launched(plan, names) == "OpenSpans DecodeAttention"
    for sizes in [(1, 9000), (16, 3001), (1, 257), (5, 30)] * 2:
        given = inputs(*sizes)
        assert_near(session(given)[0].float(), exactly(attention, *given), 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_steps_replay_in_the_callers_graph_in_bfloat16(device):
    constants, inputs = weights(device, torch.bfloat16), step(device, 1, 128, 29, dtype=torch.bfloat16)
    graph = graph_of(
        layer, *step(device, 2, 9, 5, dtype=torch.bfloat16), constants=constants, ranges=ranges()
    )
    session = planned(graph, device, donated=CACHES)[2]
    session(inputs)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        got = session(inputs)
    for _ in range(70):
        inputs[0].normal_()
        inputs[2] += 1
        expected = exactly(layer, *inputs, *constants)
        recorded.replay()
        for ours, theirs in zip(got, expected, strict=True):
            assert_near(ours.float(), theirs, 3e-2)
