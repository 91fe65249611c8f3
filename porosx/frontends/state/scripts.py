"""The attributes that a TorchScript shell reads anew on each call, so that assigning them takes effect."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from porosx.capture.objects import references
from porosx.capture.state import same
from porosx.capture.torchscript.program import ScriptProgram


class LiveAttributes:
    """Where porosx has scripted a Python model, they exist twice, and are copied back and forth."""

    def __init__(self, model: nn.Module, script: torch.jit.ScriptModule) -> None:
        program, parts = ScriptProgram(script), dict(model.named_modules(remove_duplicate=False))
        self.state = program.state
        self.places: list[tuple[nn.Module, Any, str]] = []
        for path, scripted in script.named_modules():
            kind = scripted._c._type().annotation_str
            for name in (ref.label[1:] for ref in references(scripted, shared=False) if ref.assign):
                if path in parts and "." not in name and program.assigns(kind, name):
                    self.places.append((parts[path], scripted._c, name))
        self._twins = [place for place in self.places if not isinstance(place[0], torch.jit.ScriptModule)]
        self._twins = [place for place in self._twins if hasattr(place[0], place[2])]
        self._agreed: dict[int, Any] = {}
        self.pull()

    def pull(self) -> None:
        """Show in Python what TorchScript has assigned."""
        for index, (part, scripted, name) in enumerate(self._twins):
            value, held = scripted.getattr(name), getattr(part, name, None)
            if isinstance(value, list) and isinstance(held, list):  # In place, since the caller may hold it.
                held[:] = value
            elif isinstance(value, dict) and isinstance(held, dict):
                held.clear()
                held.update(value)
            elif name in part._buffers or name in part._parameters:
                (part._buffers if name in part._buffers else part._parameters)[name] = value
            else:
                vars(part)[name] = value
            self._agreed[index] = value

    def push(self) -> str | None:
        """Give TorchScript what Python has assigned. Returns the name of an attribute that it cannot take."""
        for index, (part, scripted, name) in enumerate(self._twins):
            try:
                if not _unchanged(value := getattr(part, name), self._agreed[index]):
                    scripted.setattr(name, value)
                    self._agreed[index] = copy.copy(value) if isinstance(value, list | dict) else value
            except (RuntimeError, AttributeError):
                return name
        return None


def _unchanged(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = list(a.items()), list(b.items())
    if isinstance(a, list | tuple) and type(a) is type(b):
        return len(a) == len(b) and all(map(_unchanged, a, b))
    return a is b or (not isinstance(a, torch.Tensor) and same(a, b))
