"""Source locations: the submodule and line of the user's model that is running."""

from __future__ import annotations

import os
import re
import sys
import traceback
import types
from collections.abc import Iterable

import torch
from torch import fx, nn

_TORCH = os.path.dirname(torch.__file__) + os.sep
_POROSX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(traceback.__file__) + os.sep
_LAYERS = (os.path.dirname(nn.Linear.forward.__code__.co_filename) + os.sep, f"{_TORCH}ao{os.sep}")


class Locator:
    """Reads the module path and source line off the stack, above the frame that made it."""

    def __init__(self, root: nn.Module, prefix: str = "") -> None:
        self._paths = {id(module): path for path, module in root.named_modules(prefix=prefix)}
        self._root = root
        self._nodes: dict[int, list[fx.Node]] = {}

    def here(self) -> tuple[str, str]:
        """The path of the innermost submodule, and `file:line`."""
        frames, path = [], None
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None:
            frames.append((frame.f_code.co_filename, frame.f_lineno))
            owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if path is None and isinstance(owner, fx.GraphModule) and (place := self._recorded(owner, frame)):
                return place
            if path is None:
                path = self._paths.get(id(owner))
            if owner is self._root and (frame.f_code.co_name != "forward" or _line(frames, users_only=True)):
                break
            frame = frame.f_back
        return path or self._paths[id(self._root)], _line(frames)

    def _recorded(self, module: fx.GraphModule, frame: types.FrameType) -> tuple[str, str] | None:
        """The place that a graph remembers for the node behind a line of its generated code."""
        lines = getattr(module, "_lineno_map", None)
        if not lines or frame.f_code is not type(module).forward.__code__:
            return None
        index = lines.get(frame.f_lineno - frame.f_code.co_firstlineno)
        if id(module) not in self._nodes:
            self._nodes[id(module)] = list(module.graph.nodes)
        meta = {} if index is None else self._nodes[id(module)][index].meta
        stack = list((meta.get("nn_module_stack") or {}).values())
        places = re.findall(r'File "(.+)", line (\d+)', meta.get("stack_trace") or "")
        return stack[-1][0] if stack else "", _line(reversed(places))


def raised_at(error: BaseException) -> str:
    """`file:line` of the model's own code that an error came from, or nothing."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return _line((frame.filename, frame.lineno) for frame in frames)


def is_users(file: str) -> bool:
    """Whether code is the model's own, or a library's that it uses, and not Python's, torch's or porosx's."""
    return not (file.startswith((_TORCH, _POROSX)) or _is_standard(file))


def is_layers(file: str) -> bool:
    """Whether code is that of one of torch's layers, other than the machinery of `nn.Module`."""
    return file.startswith(_LAYERS) and file != nn.Module.eval.__code__.co_filename


def past_standard_library(frame: types.FrameType) -> types.FrameType:
    """`frame`, or if that is one of Python's own helpers, what has called it."""
    while frame.f_back is not None and _is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD) and "-packages" not in file)


def _line(frames: Iterable[tuple[str, object]], users_only: bool = False) -> str:
    """The innermost line of the user's code, else of one of torch's layers."""
    layer = ""
    for file, line in frames:
        if is_users(file) and not file.startswith(("<eval", "<string>")):
            return f"{file}:{line}"
        if not layer and not users_only and file.startswith(_LAYERS):
            layer = f"{file}:{line}"
    return layer
