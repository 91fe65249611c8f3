"""The copy of a compiled model's own that takes new weights, with few of them crossing to or from a GPU."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from porosx.capture import Source
from porosx.capture.copying import Move, private_copy
from porosx.frontends.state.methods import uninstall
from porosx.ir.aliasing import fills_storage
from porosx.runtime.compiled import Compiled
from porosx.storage.weights import loading_code


def copy_of(compiled: Compiled) -> Source:
    """Of its model, on its device."""
    compiled.reload()
    return _copy(compiled, Move(None, None))


def blank_copy_of(compiled: Compiled, keys: Collection[str]) -> Source | None:
    """As `copy_of`, but the tensors of `keys` are left unwritten, and the model itself stays offloaded.

    None unless loading a state dict would only copy it into the model's tensors.
    """
    old: Any = compiled.source
    if not all(map(_only_copies, old.module.modules())):
        return None
    with compiled._lock:  # A miss would move the weights meanwhile.
        named = {
            **dict(old.module.named_buffers(remove_duplicate=False)),
            **dict(old.module.named_parameters(remove_duplicate=False)),
        }
        hosted = {id(tensor): (tensor, device) for _, tensor, device in old._offloaded}
        if not hosted.keys() <= set(map(id, named.values())):
            return None
        move, listed = Move(None, None), old.module.state_dict(keep_vars=True)
        for key, tensor in named.items():
            if key in keys and listed.get(key) is tensor and fills_storage(tensor):
                _, device = hosted.get(id(tensor), (tensor, tensor.device))
                move.reuse(tensor, torch.empty(tensor.nbytes, dtype=torch.uint8, device=device))
        for tensor, device in hosted.values():
            move.copy_memory(tensor, device)
        return _copy(compiled, move)


def _only_copies(module: nn.Module) -> bool:
    own = "load_state_dict" in vars(module) or "_load_from_state_dict" in vars(module)
    homes = (getattr(function, "__module__", None) or "" for function in loading_code(module))
    is_script = isinstance(module, torch.jit.ScriptModule)
    return not (own or is_script) and all(home.startswith("torch.nn.modules.") for home in homes)


def _copy(compiled: Compiled, move: Move) -> Source:
    old: Any = compiled.source
    model = private_copy(old.module, move)
    uninstall(weakref.ref(model))
    source = Source(model, old.name, old.device)
    source.reads = old.reads
    return source
