"""What is captured: the model's own `forward`, over a cache that is only tensors."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from porosx.process import bypassing_overrides

CACHE_NAMES = ("cache", "past_key_values")
"""transformers is renaming the second to the first."""
SETTINGS = {"use_cache": True, "return_dict": True}


def run(model: Any, given: dict[str, Any]) -> Any:
    """Compiling runs the model dozens of times, under modes that would make each several times as slow."""
    with bypassing_overrides():
        return model(**given)


@dataclasses.dataclass(frozen=True)
class Keywords:
    """What a model's `forward` calls the inputs of a step."""

    parameters: tuple[str, ...]
    has_encoder: bool
    tokens: str
    mask: str
    cache: str
    positions: str | None
    keep: str | None

    @staticmethod
    def of(model: Any) -> Keywords:
        parameters = tuple(inspect.signature(model.forward).parameters)
        has_encoder = bool(model.config.is_encoder_decoder)
        prefix = "decoder_" if has_encoder else ""

        def optional(*names: str) -> str | None:
            return next((name for name in names if name in parameters), None)

        return Keywords(
            parameters,
            has_encoder,
            prefix + "input_ids",
            prefix + "attention_mask",
            optional(*CACHE_NAMES) or CACHE_NAMES[0],
            optional(prefix + "position_ids"),
            optional("logits_to_keep"),
        )


class Encoded(TypedDict):
    """What a decoder reads of its encoder."""

    states: Tensor
    mask: Tensor
    keys: list[Tensor]
    values: list[Tensor]


class _Layer(DynamicLayer):
    """Appends in place, with `index_copy_` on the first axis of `[rows, batch, heads, width]`."""

    def __init__(self, keys: Tensor, values: Tensor, length: Any, total: int, is_sliding: bool) -> None:
        super().__init__()
        self._buffers, self._length, self._offset = (keys, values), length, total - keys.shape[0]
        self.is_sliding, self.is_compileable = is_sliding, isinstance(length, Tensor)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        count = key_states.shape[-2]
        rows = torch.arange(count, device=key_states.device) + (self._length - self._offset)
        self._length = self._length + count
        self.keys, self.values = (
            buffer.index_copy_(0, rows, new.permute(2, 0, 1, 3)).permute(1, 2, 0, 3)
            for buffer, new in zip(self._buffers, (key_states, value_states), strict=True)
        )
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._buffers[0].shape[0], self._offset

    def get_seq_length(self) -> Any:
        return self._length


def fill(cache: Any, keys: Tensor, values: Tensor, index: int) -> None:
    """`cache.update`, but an empty layer takes the tensors themselves."""
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), index + 1)]
    if type(layer := cache.layers[index]) is DynamicLayer and not layer.is_initialized:
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    else:
        cache.update(keys, values, index)


def _cache_of(layers: list[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = layers
    return cache


def _filled(keys: Tensor, values: Tensor) -> DynamicLayer:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer


class ModelStep(nn.Module):
    """Any number of new tokens, so one graph, and one copy of the weights, serves prefill and decode.

    `position` is how many tokens came before. `mask` has a column for each position up to the last row of
    `keys` and `values`, and a sliding layer may leave out its first rows. Rows past the new tokens are
    masked, so a caller may pass the filled rows alone, or a buffer whose address and shape never change.

    A model that needs a Python number for the position gets `mask`'s length less the new tokens instead
    (`by_size`), and then only the filled rows may be passed.
    """

    def __init__(self, model: nn.Module, windows: list[int | None], by_size: bool) -> None:
        super().__init__()
        self.model, self.names, self.windows, self.by_size = model, Keywords.of(model), windows, by_size
        self.training = False

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor,
        position: Tensor,
        keys: list[Tensor],
        values: list[Tensor],
        position_ids: Tensor | None,
        logits_to_keep: Tensor | None,
        encoded: Encoded | None,
    ) -> Any:
        names, total = self.names, mask.shape[1]
        length = total - tokens.shape[1] if self.by_size else position
        layers = zip(keys, values, self.windows, strict=True)
        cache: Cache = _cache_of([_Layer(k, v, length, total, w is not None) for k, v, w in layers])
        if spare := {w: k.shape[0] for k, w in zip(keys, self.windows, strict=True) if w is not None}:
            # transformers branches on whether the mask is longer than a window's rows. Now it always is.
            mask = torch.cat([mask, mask.new_zeros((mask.shape[0], sum(spare.values())))], 1)
        given: dict[Any, Any] = {names.positions: position_ids, names.keep: logits_to_keep}
        given = {name: value for name, value in given.items() if value is not None}
        if encoded is not None:
            cache = EncoderDecoderCache(
                cache, _cache_of(list(map(_filled, encoded["keys"], encoded["values"])))
            )
            given |= {
                "encoder_outputs": BaseModelOutput(encoded["states"]),
                "attention_mask": encoded["mask"],
            }
        given |= {names.tokens: tokens, names.mask: mask, names.cache: cache}
        result = run(self.model, given | SETTINGS)
        return type(result)(**{name: value for name, value in result.items() if value is not cache})


class Encoder(nn.Module):
    """The model's encoder, with its inputs as one argument."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.training = False

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return run(self.encoder, {**inputs, "return_dict": True})
