"""The public names, arguments and flags, as lines of text. `released.txt` holds those that are released."""

import argparse
import dataclasses
import inspect

import porosx
import porosx.errors
from porosx.cli import arguments


def _parameters(name, function):
    yield name
    for index, one in enumerate(inspect.signature(function).parameters.values()):
        place = "" if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else f" at {index}"
        yield f"{name}({one.name}){place}"
        if one.default is not one.empty:
            yield f"{name}({one.name}={one.default!r})"


def _members(name, cls):
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    for base in (base for base in cls.__mro__ if base.__module__.startswith("porosx")):
        for member, value in vars(base).items():
            if member == "__init__" or not member.startswith("_"):
                called = inspect.isfunction(value)
                yield from _parameters(f"{name}.{member}", value) if called else [f"{name}.{member}"]


def _flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
        else:
            yield from (f"{name} {flag}" for flag in action.option_strings or [action.dest.upper()])


def interface():
    lines = list(_flags("porosx", arguments.parser()))
    for name in porosx.__all__:
        value = getattr(porosx, name)
        lines += [name, *(_members if inspect.isclass(value) else _parameters)(name, value)]
    for name, value in vars(porosx.errors).items():
        lines += [f"errors.{name} is {base.__name__}" for base in getattr(value, "__mro__", ())[1:-2]]
    lines += [
        f"PorosOptions().{name} == {value!r}"
        for name, value in porosx.PorosOptions(cache_dir=None).to_dict().items()
    ]
    return sorted(set(lines))
