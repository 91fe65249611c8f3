"""Turn a bad index into an exception. On a GPU it would be an assertion that ends CUDA for the process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from porosx.utils.compat import TorchDispatchMode

_ALONG_A_DIMENSION = {
    "gather",
    "index_select",
    "index_add",
    "index_copy",
    "index_reduce",
    "scatter",
    "scatter_add",
    "scatter_reduce",
}


@contextlib.contextmanager
def checking_indices() -> Iterator[None]:
    # Dynamo, met under a dispatch mode, would give up on that code for the rest of the process.
    eager = (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    )
    with eager, _CheckIndices():
        yield


class _CheckIndices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func._schema.name.removeprefix("aten::").strip("_")
        for index, low, high in _indices(name, args):
            if index.numel() and not (low <= int(index.min()) and int(index.max()) < high):
                raise IndexError(f"{name}: an index is outside {low}..{high - 1}")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], 0, args[0].shape[0]
    elif name in _ALONG_A_DIMENSION:
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif name == "index_fill" and args[0].ndim:
        yield args[2], -args[0].shape[args[1]], args[0].shape[args[1]]
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name == "nll_loss_forward":
        yield args[1][args[1] != args[4]], 0, args[0].shape[-1]
    elif name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and axis < args[0].ndim:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
