"""Hooks that make torch's Transformer stacks traceable: they read their masks, which a trace cannot."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextlib.contextmanager
def traceable_transformers(root: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in root.modules():
            if type(module).forward is nn.TransformerEncoder.forward:
                hooks.enter_context(module.register_forward_pre_hook(_no_hint("is_causal"), with_kwargs=True))
                _zero_padding(module, hooks)  # type: ignore[arg-type]
            elif type(module).forward is nn.TransformerDecoder.forward:
                hook = _no_hint("tgt_is_causal")
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _no_hint(name: str) -> Callable[..., Arguments]:
    """Left at None, the hint is worked out from the mask. The mask alone gives the same result."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.arguments[name] = bound.arguments.get(name) or False
        return bound.args, bound.kwargs

    return hook


def _zero_padding(encoder: nn.TransformerEncoder, hooks: contextlib.ExitStack) -> None:
    """In inference the encoder drops padding that is all on the right, and puts zeros in its place."""
    if not getattr(encoder, "use_nested_tensor", False) or not torch.backends.mha.get_fastpath_enabled():
        return

    def hook(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        mask = kwargs["src_key_padding_mask"]
        if mask is None or kwargs["src_mask"] is not None or output.ndim != 3 or torch.is_autocast_enabled():
            return output
        padded = mask != 0
        if getattr(encoder, "mask_check", True):
            after_padding = padded.to(torch.int32).cumsum(1) > 0
            padded = padded & (after_padding == padded).all()
        return output.masked_fill(padded.unsqueeze(-1), 0)

    hooks.enter_context(encoder.layers[-1].register_forward_hook(hook, with_kwargs=True))
