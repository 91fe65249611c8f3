"""Canonical arguments: positional where possible, and without those that repeat their default."""

from __future__ import annotations

import inspect
from typing import Any

from porosx.calls.signature import Call
from porosx.calls.structure import flatten, from_json, unflatten, walk

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
_KINDS = inspect._ParameterKind.__members__


class Binder:
    """Binds arguments to the parameters of `forward`."""

    def __init__(self, parameters: inspect.Signature) -> None:
        self.parameters = parameters
        self.names = [p.name for p in parameters.parameters.values() if p.kind in _POSITIONAL]
        self._named = {p.name for p in parameters.parameters.values() if p.kind in _BY_NAME}
        self._defaults = {}
        for parameter in parameters.parameters.values():
            tensors, structure = flatten(parameter.default)
            if not tensors and all(part[0] != "opaque" for _, part in walk(structure)):
                self._defaults[parameter.name] = structure

    def canonical(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Only `**kwargs` keep the order that they come in. Raises TypeError where `forward` would."""
        bound = self.parameters.bind(*args, **kwargs)
        if len(args) <= len(self.names):  # Otherwise every parameter before *args has to keep its place.
            for name, given in list(bound.arguments.items()):
                movable = self.parameters.parameters[name].kind is not _Parameter.POSITIONAL_ONLY
                if movable and self._defaults.get(name) == flatten(given)[1]:
                    del bound.arguments[name]
        keywords = bound.kwargs
        named = sorted(keywords.keys() & self._named)
        return Call(bound.args, {name: keywords[name] for name in named} | keywords)

    def free_keywords(self, call: Call) -> list[str]:
        """Those that go to `**kwargs`."""
        return [name for name in call.kwargs if name not in self._named]

    def accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            self.parameters.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def __str__(self) -> str:
        plain = [p.replace(annotation=p.empty) for p in self.parameters.parameters.values()]
        return f"forward{inspect.Signature(plain)}"

    def to_json(self) -> list[Any]:
        """A default that JSON cannot hold is kept only as the fact that there is one."""
        return [
            [p.name, p.kind.name, p.default is not p.empty, self._defaults.get(p.name)]
            for p in self.parameters.parameters.values()
        ]

    @staticmethod
    def from_json(data: list[Any]) -> Binder:
        parameters = []
        for name, kind, optional, structure in data:
            default = unflatten([], from_json(structure)) if structure else object()
            parameters.append(
                _Parameter(name, _KINDS[kind], default=default if optional else _Parameter.empty)
            )
        return Binder(inspect.Signature(parameters))
