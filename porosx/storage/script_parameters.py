"""The parameters of a saved `forward`. TorchScript needs a type for each, and has no `*args`."""

from __future__ import annotations

import inspect
import itertools
import keyword
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from porosx.calls.binding import Binder
from porosx.calls.signature import Signature
from porosx.calls.structure import Structure, flatten, plain_numbers, unflatten, walk
from porosx.capture.emitter import literal
from porosx.storage.script_types import NONE, TENSOR, Type, from_schema, from_structure, unify

_NONE: Structure = flatten(None)[1]
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ScriptParameter(NamedTuple):
    name: str
    """In the source."""
    keyword: str
    """As it is written in a call."""
    type: Type
    default: Structure | None
    by_keyword: bool = False

    def declaration(self) -> str:
        default = "" if self.default is None else f" = {_default_source(unflatten([], self.default))}"
        return f"{self.name}: {self.type}{default}"

    def argument(self) -> str:
        return f"{self.keyword}={self.name}" if self.by_keyword else self.name


def of_schema(schema: torch.FunctionSchema) -> list[ScriptParameter]:
    return [
        ScriptParameter(
            _identifier(argument.name, index),
            argument.name,
            from_schema(argument.type),
            flatten(argument.default_value)[1] if argument.has_default_value() else None,
            argument.kwarg_only,
        )
        for index, argument in enumerate(schema.arguments[1:])
    ]


def of_examples(binder: Binder, signatures: Sequence[Signature]) -> list[ScriptParameter]:
    """Each parameter takes the type of what the examples pass for it, and of its default."""
    calls = [signature.structure[1] for signature in signatures]
    declared = binder.parameters.parameters
    extra = [f"args{index}" for index in range(len(binder.names), max(len(args[1]) for args, _ in calls))]
    keywords = [name for name, one in declared.items() if one.kind is one.KEYWORD_ONLY]
    names = dict.fromkeys(
        [*binder.names, *extra, *keywords, *(key for _, named in calls for key in sorted(named[1]))]
    )
    parameters: list[ScriptParameter] = []
    for index, name in enumerate(names):
        given = [given_for(signature, index, name) for signature in signatures]
        default = (
            _default(declared[name]) if name in declared and declared[name].kind not in _VARIADIC else None
        )
        if default is None and (None in given or any(earlier.default for earlier in parameters)):
            default = _NONE
        structures = [one for one in (*given, default) if one is not None]
        of = unify(from_structure(one, itertools.repeat(TENSOR)) for one in structures)
        if of == NONE:
            of = Type("Optional", (TENSOR,))
        elif {one[:2] for one in structures} == {("value", "int"), ("value", "float")}:
            of = Type("float")
        parameters.append(ScriptParameter(_identifier(name, index), name, of, default))
    return parameters


def given_for(signature: Signature, index: int, name: str) -> Structure | None:
    """What a signature's calls pass for the `index`-th parameter, if anything."""
    (_, positional), (_, keywords, values) = signature.structure[1]
    return (
        positional[index] if index < len(positional) else dict(zip(keywords, values, strict=True)).get(name)
    )


def _default(parameter: inspect.Parameter) -> Structure | None:
    """None stands in for a default that TorchScript cannot hold."""
    if parameter.default is parameter.empty:
        return None
    structure = plain_numbers(flatten(parameter.default)[1])
    plain = structure[0] in ("value", "tuple") and all(part[0] == "value" for _, part in walk(structure))
    return structure if plain else _NONE


def _default_source(value: Any) -> str:
    if isinstance(value, tuple | list):
        items = "".join(f"{_default_source(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    return literal(value)


def _identifier(name: str, index: int) -> str:
    usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if usable and name not in ("self", "torch", "math") else f"input_{index}"
