"""Make PyTorch's multi-tensor ops end copy-on-write, as its other ops do.

Their CUDA kernels, which optimisers and moving averages use, write through pointers that they took as const.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from porosx.utils.compat import is_cow_tensor, lazy_clone

_MULTI_TENSOR = ("_foreach_", "_fused_", "_amp_")
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


@functools.cache
def report_writes() -> torch.library.Library:
    """For the rest of the process. Every call passes `BackendSelect`, where these ops have no kernel."""
    library = torch.library.Library("aten", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if namespace == "aten" and name.startswith(_MULTI_TENSOR):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            written = [
                (index, one.name)
                for index, one in enumerate(op._schema.arguments)
                if one.is_write and isinstance(one.type, torch.ListType)
            ]
            if written:
                library.impl(full, functools.partial(_run, op, written), "BackendSelect", with_keyset=True)
    return library


@functools.cache
def writes_are_seen(device: torch.device) -> bool:
    """Whether they do end it on this device, by trying one of each family."""
    report_writes()
    settings: dict[str, Any] = {"lr": 1, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0, "eps": 1}
    try:
        scaled, stepped, *rest, count = (torch.ones(1, dtype=torch.float32, device=device) for _ in range(6))
        for tensor in (scaled, stepped):
            lazy_clone(tensor)
        torch._foreach_mul_([scaled], 2)
        lists = ([one] for one in (stepped, *rest))
        torch._fused_adam_(*lists, [], [count], **settings, amsgrad=False, maximize=False)  # type: ignore[call-overload]
    except RuntimeError:
        return False
    return not (is_cow_tensor(scaled) or is_cow_tensor(stepped))


def _run(op: Any, written: list[tuple[int, str]], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    for index, name in written:
        for tensor in args[index] if index < len(args) else kwargs[name]:
            _end_copy_on_write(tensor)
    return op.redispatch(keys & _BELOW, *args, **kwargs)


def _end_copy_on_write(tensor: torch.Tensor) -> None:
    with contextlib.suppress(RuntimeError):  # A fake tensor, or another that has no memory of its own.
        if tensor.layout == torch.strided and is_cow_tensor(tensor):
            tensor.data_ptr()
