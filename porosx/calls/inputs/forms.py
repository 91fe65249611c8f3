"""Input forms: the calls that `inputs` may mean, given the parameters of `forward`."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from porosx.calls.binding import Binder
from porosx.calls.inputs.spec import Input, check_memory, from_torch_tensorrt
from porosx.calls.signature import Call
from porosx.calls.structure import flatten, unflatten
from porosx.errors import InputError

LEAF_TYPES = (torch.Tensor, Input)


class InputForm(NamedTuple):
    """One way to understand `inputs`. Its calls may still hold `Input`s."""

    calls: list[Call]
    meaning: str = ""
    """What it means, and how to write it unambiguously."""


def input_forms(inputs: Any, binder: Binder) -> list[InputForm]:
    """Every input form that fits the parameters. Running the model decides among them."""
    inputs = adopt_foreign_inputs(inputs)
    check_memory(flatten(inputs, (Input,))[0])
    if isinstance(inputs, LEAF_TYPES):
        inputs = (inputs,)
    if isinstance(inputs, tuple | Mapping):
        inputs = [inputs]
    if not isinstance(inputs, list) or not inputs:
        given = "an empty list" if isinstance(inputs, list) else type(inputs).__name__
        raise InputError(
            f"inputs must be a tensor, an Input, a tuple of arguments, a dict of keyword arguments "
            f"or a list of those, not {given}"
        )
    if all(isinstance(call, tuple | Mapping) for call in inputs):
        found = [InputForm([_one_call(call, binder) for call in inputs])]
    else:
        found = _list_forms(inputs, binder)
    try:
        return [InputForm([binder.canonical(*call) for call in calls], meaning) for calls, meaning in found]
    except TypeError as error:
        raise InputError(f"inputs do not fit the model's {binder}: {error}") from None


def adopt_foreign_inputs(inputs: Any) -> Any:
    foreign = getattr(sys.modules.get("torch_tensorrt"), "Input", None)
    if foreign is None:
        return inputs
    specs, structure = flatten(inputs, (foreign,))
    return unflatten(map(from_torch_tensorrt, specs), structure) if specs else inputs


def _one_call(given: tuple[Any, ...] | Mapping[str, Any], binder: Binder) -> Call:
    if isinstance(given, Call):
        return given
    whole = binder.accepts((given,), {}) and _first_parameter(binder) != "tensor"
    if isinstance(given, tuple):
        named = hasattr(given, "_fields") and not binder.accepts(given, {})
        return Call((given,), {}) if named and whole else Call(tuple(given), {})
    keywords = all(isinstance(key, str) for key in given) and binder.accepts((), dict(given))
    if keywords and binder.names and _first_parameter(binder) == "dict":
        keywords = isinstance(given.get(binder.names[0]), Mapping)
    single = len(_required(binder)) == 1 or len(binder.names) == 1
    return Call((given,), {}) if whole and single and not keywords else Call((), dict(given))


def _list_forms(items: list[Any], binder: Binder) -> list[InputForm]:
    first = _first_parameter(binder)
    arguments = InputForm([Call(tuple(items), {})], "the arguments of one call: write (a, b)")
    if not all(isinstance(item, LEAF_TYPES) for item in items):
        return [arguments]
    takes_one = binder.accepts((items,), {})
    found = []
    if binder.accepts(tuple(items), {}) and first != "list":
        found.append(arguments)
    # If it also fits as arguments, examples are plausible only if alike, and for one required tensor.
    alike = len({(item.dtype, len(_shape(item))) for item in items}) == 1
    rival = alike and (len(_required(binder)) == 1 or not binder.names)
    if takes_one and first != "list" and len(items) > 1 and (rival or not found):
        examples = [Call((item,), {}) for item in items]
        found.append(InputForm(examples, "several example calls: write [(a,), (b,)]"))
    if takes_one and first != "tensor":
        found.append(InputForm([Call((items,), {})], "one argument that is a list: write ([a, b],)"))
    return found or [arguments]


def _shape(item: Any) -> tuple[int, ...]:
    return item.opt_shape if isinstance(item, Input) else tuple(item.shape)


def _required(binder: Binder) -> list[str]:
    return [
        name for name in binder.names if binder.parameters.parameters[name].default is inspect.Parameter.empty
    ]


def _first_parameter(binder: Binder) -> str | None:
    """`tensor`, `list` or `dict`, if its annotation says so."""
    if not binder.names:
        return None
    text = str(binder.parameters.parameters[binder.names[0]].annotation).lower()
    if "union" in text or "|" in text.replace("| none", ""):
        return None
    kinds = {"dict": "dict|mapping", "list": "list|sequence|tuple", "tensor": "tensor"}
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, text)), None)
