"""Results from an engine, with gradients from PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from porosx.frontends.backend.effects import autocast_state


class Recomputed(torch.autograd.Function):
    """Runs `fast`. A backward pass, if one ever comes, runs `original` again and differentiates that."""

    @staticmethod
    def forward(
        ctx: Any,
        fast: Callable[..., Any],
        original: Callable[..., Any],
        differentiable: Sequence[bool],
        *args: Any,
    ) -> tuple[Any, ...]:
        ctx.original, ctx.autocast = original, autocast_state()
        ctx.numbers = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, torch.Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        # Autograd forbids writing to a view that a custom function returns; a detached one is no view to it.
        results = tuple(one.detach() if isinstance(one, torch.Tensor) else one for one in fast(*args))
        plain = (one for one, needed in zip(results, differentiable, strict=True) if not needed)
        ctx.mark_non_differentiable(*(one for one in plain if isinstance(one, torch.Tensor)))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        with torch.enable_grad(), contextlib.ExitStack() as contexts:
            for kind, dtype in ctx.autocast.items():
                contexts.enter_context(torch.autocast(kind, dtype))
            # Differentiating by fresh views keeps the arguments' own hooks and histories out of it.
            saved = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            args = [number if tensor is None else tensor.view_as(tensor) for tensor, number in saved]
            results = ctx.original(*args)
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        found = torch.autograd.grad(
            [results[index] for index in used],
            [arg for arg, wanted in zip(args, needed, strict=True) if wanted],
            [gradients[index] for index in used],  # type: ignore[misc]
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        remaining = iter(found)
        return None, None, None, *(next(remaining) if wanted else None for wanted in needed)
