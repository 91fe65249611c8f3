"""Keeps a call whole in a branch of `torch.cond` and its kin, which give their branches to Dynamo.

Dynamo would inline the call, and allows no graph break there.
"""

from __future__ import annotations

import contextvars
import functools
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from porosx.utils.compat import active_fake_mode

_FOLDER = os.path.join(os.path.dirname(torch.__file__), "_higher_order_ops", "")
_functions: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()


def register(key: int, function: Callable[..., Any]) -> None:
    """For as long as `function` lives. A graph can hold a number, and no function."""
    _tell_dynamo()
    _functions[key] = function


def in_branch() -> bool:
    """Whether Dynamo is at work for such an op. Its graph then runs eagerly, so the call is really made."""
    return any(frame.f_code.co_filename.startswith(_FOLDER) for frame, _ in traceback.walk_stack(None))


def call_whole(key: int, /, *args: Any, **kwargs: Any) -> Any:
    if (mode := active_fake_mode()) is None:
        return _functions[key](*args, **kwargs)
    strict, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True  # Dynamo has not seen the weights.
    try:  # In an empty context nothing diverts the call to an engine.
        return contextvars.Context().run(_functions[key], *args, **kwargs)
    finally:
        mode.allow_non_fake_inputs = strict


@functools.cache
def _tell_dynamo() -> None:
    """Not at import, since Dynamo is slow to import."""
    torch.compiler.allow_in_graph(call_whole)
    torch.compiler.assume_constant_result(in_branch)
