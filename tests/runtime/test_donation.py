"""An engine appends to a cache in the cache's own memory."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import porosx
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from tests.support.small import compiled


class Attention(nn.Module):
    """With four query heads over two of keys and values, and its cache in buffers."""

    def __init__(self, by_hand=False):
        super().__init__()
        self.project, self.by_hand = nn.Linear(8, 64), by_hand
        self.register_buffer("keys", torch.zeros(2, 2, 16, 8))
        self.register_buffer("values", torch.zeros(2, 2, 16, 8))

    def forward(self, x, positions):
        query, key, value = self.project(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        self.keys[:, :, positions] = key
        self.values.index_copy_(2, positions % 16, value)
        mask = torch.arange(16) <= positions[:, None] % 16
        if not self.by_hand:
            return F.scaled_dot_product_attention(query, self.keys, self.values, mask, enable_gqa=True)
        keys, values = (
            t[:, :, None].expand(2, 2, 2, 16, 8).reshape(2, 4, 16, 8) for t in (self.keys, self.values)
        )
        return (query @ keys.transpose(2, 3)).masked_fill(~mask, -1e4).softmax(-1) @ values


@pytest.fixture
def in_place(monkeypatch):
    """The addresses that engines have written in place."""
    addresses, run = set(), OnnxRuntimeExecutable._run_in_place

    def watched(self, session, dense, donated):
        addresses.update(dense[index].data_ptr() for index in donated.values())
        return run(self, session, dense, donated)

    monkeypatch.setattr(OnnxRuntimeExecutable, "_run_in_place", watched)
    return addresses


@pytest.mark.parametrize("by_hand", [False, True])
def test_buffers_are_updated_inside_the_engine(by_hand, in_place):
    model = Attention(by_hand).eval()
    module = compiled(model, (torch.randn(2, 2, 8), torch.tensor([0, 1])), require_full_compilation=True)
    assert {one.name: one.changed for one in module.report.passes}["group_queries"]
    loaded = porosx.load(io.BytesIO(module.save_to_buffer()))
    for one in (module, loaded):
        eager = copy.deepcopy(model)
        in_place.clear()
        for positions in ([0, 1], [2, 3], [-2, -1]):
            call = torch.randn(2, 2, 8), torch.tensor(positions)
            with torch.no_grad():
                torch.testing.assert_close(one(*call), eager(*call))
        assert in_place == {tensor.data_ptr() for tensor in one._compiled.programs[0].state}
    with pytest.raises(IndexError):
        module(torch.randn(2, 2, 8), torch.tensor([4, 16]))


def append(cache, row, at):
    return cache.index_copy_(0, at, row.relu()).sum(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_is_updated_whatever_its_strides(dtype, in_place):
    row, at = torch.randn(1, 4, dtype=dtype), torch.tensor([2])
    module = compiled(append, (torch.zeros(5, 4, dtype=dtype), row, at))
    for cache in (torch.ones(4, 5, dtype=dtype).t(), torch.ones(6, 4, dtype=dtype)[1:]):
        expected = cache.clone()
        torch.testing.assert_close(module(cache, row, at), append(expected, row, at))
        assert torch.equal(cache, expected)
    assert cache.data_ptr() in in_place and not module.stats.misses


def reads_the_old_value(cache, row, at):
    old = cache * 2
    return old + cache.index_copy_(0, at, row)


def returns_a_copy(cache, row, at):
    new = cache.index_copy(0, at, row)
    cache.copy_(new)
    return new


@pytest.mark.parametrize("function", [reads_the_old_value, returns_a_copy])
def test_memory_that_is_still_needed_is_not_given_away(function):
    cache, row, at = torch.randn(5, 4), torch.randn(1, 4), torch.tensor([2])
    module, expected = compiled(function, (cache, row, at)), cache.clone()
    result = module(cache, row, at)
    torch.testing.assert_close((result, cache), (function(expected, row, at), expected))
    assert module.stats.engine_calls and result.data_ptr() != cache.data_ptr()
