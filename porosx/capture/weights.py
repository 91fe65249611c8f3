"""Names for a model's tensors, which its copies and its saved file share."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import nn

from porosx.capture.objects import reachable
from porosx.capture.state import is_dense
from porosx.ir.weights import view_of

UNLISTED = "<unlisted>"
"""Starts the name of a tensor that is not in the state dict."""


def named_tensors(model: nn.Module, state: Collection[torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
    """The dense tensors of the state dict by key, then the others by path: those among `state`, or all."""
    try:
        listed = model.state_dict(keep_vars=True).items()
    except Exception:  # It is the user's to override, and only a refit needs it.
        return {}
    named = {key: value for key, value in listed if isinstance(value, torch.Tensor) and is_dense(value)}
    if state is None or state:
        known, wanted = set(map(view_of, named.values())), set(map(view_of, state or ()))
        for path, found in reachable(model, shared=False, name=UNLISTED):
            is_new = isinstance(found, torch.Tensor) and is_dense(found) and view_of(found) not in known
            if is_new and (state is None or view_of(found) in wanted):
                named[path] = found
    return named
