"""What is captured for cross-attention: the keys and values of an encoder's states."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from porosx.frontends.generation.step import SETTINGS, Keywords, run
from porosx.process import bypassing_overrides

KeysAndValues = tuple[list[Tensor], list[Tensor]]
_STATES, _CACHE = "the encoder's states", "the cache"


class _Kept(DynamicLayer):
    """Is written once. `DynamicLayer` would copy the tensors, by joining them to empty ones."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_initialized:
            return super().update(key_states, value_states, *args, **kwargs)
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        self.keys, self.values = key_states, value_states
        return key_states, value_states


class _Written(BaseException):
    """Ends a layer's call, past any handler of its own."""


class _Last(_Kept):
    def update(self, *args: Any, **kwargs: Any) -> Any:
        super().update(*args, **kwargs)
        raise _Written


def _new_cache(kind: type[DynamicLayer]) -> EncoderDecoderCache:
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    cache.cross_attention_cache.layer_class_to_replicate = kind
    return cache


def _contents(cache: EncoderDecoderCache) -> KeysAndValues:
    layers: list[Any] = cache.cross_attention_cache.layers
    return [layer.keys for layer in layers], [layer.values for layer in layers]


class CrossAttentionCache(nn.Module):
    """A whole first step, of which the rest is dead code."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.names = model, Keywords.of(model)
        self.training = False

    def forward(self, states: Tensor) -> KeysAndValues:
        return _contents(self.filled(_new_cache(_Kept), states))

    def filled(self, cache: EncoderDecoderCache, states: Tensor) -> EncoderDecoderCache:
        tokens = states.new_zeros((states.shape[0], 1), dtype=torch.long)
        given = {self.names.tokens: tokens, self.names.cache: cache}
        run(self.model, given | SETTINGS | {"encoder_outputs": BaseModelOutput(states)})
        return cache


class _Zeros(NamedTuple):
    """Stands for an argument that keys and values do not depend on, in a call with one row."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Projections(nn.Module):
    """Calls only the layers that write the cache, each until it has. That is far less to trace."""

    def __init__(self, whole: CrossAttentionCache, states: Tensor) -> None:
        super().__init__()
        self.model, self.training = whole.model, False
        paths, calls = {module: path for path, module in self.model.named_modules()}, []

        def noted(value: Any) -> Any:
            if value is states or value is cache:
                return _STATES if value is states else _CACHE
            return _Zeros(tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value

        class Noting(_Kept):
            def update(self, *args: Any, **kwargs: Any) -> Any:
                module, given, named = _innermost_call()
                calls.append(
                    (paths[module], list(map(noted, given)), {k: noted(v) for k, v in named.items()})
                )
                return super().update(*args, **kwargs)

        whole.filled(cache := _new_cache(Noting), states)
        self.calls = calls

    def forward(self, states: Tensor) -> KeysAndValues:
        cache = _new_cache(_Last)

        def made(value: Any) -> Any:
            if not isinstance(value, _Zeros):
                return states if value is _STATES else cache if value is _CACHE else value
            has_batch = len(value.shape) > 1 and value.shape[0] == 1
            shape = (states.shape[0], *value.shape[1:]) if has_batch else value.shape
            return states.new_zeros(shape, dtype=value.dtype)

        for path, given, named in self.calls:
            with contextlib.suppress(_Written), bypassing_overrides():
                self.model.get_submodule(path)(*map(made, given), **{k: made(v) for k, v in named.items()})
        return _contents(cache)


def _innermost_call() -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """The module that is running, and its arguments. A hook would also see other threads' calls."""
    frame: Any = inspect.currentframe()
    while frame.f_code is not nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]


def quickest_to_trace(model: nn.Module, states: Tensor) -> nn.Module:
    """A module that gives what `CrossAttentionCache` does. `states` has several rows and several tokens."""
    whole = CrossAttentionCache(model)
    with contextlib.suppress(Exception):  # As where the decoder changes the states before its layers.
        short = _Projections(whole, states[:1, 1:].flip(1))
        torch.testing.assert_close(short(states), whole(states), rtol=0, atol=0)
        return short
    return whole
