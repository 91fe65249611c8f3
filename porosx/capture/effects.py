"""Side-effect detection, by running the model and comparing its state before and after."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from porosx.calls.attributes import lost_attributes
from porosx.calls.inputs.domain_check import DomainCheck, Trust
from porosx.calls.signature import Call
from porosx.calls.structure import Structure, flatten, flatten_result, unflatten
from porosx.capture.iterators import is_iterator
from porosx.capture.objects import reachable, references
from porosx.capture.source import Source
from porosx.capture.state import same

# Kernels may sum in another order each time, so two runs agree only this closely.
_REPEATABILITY = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_GLOBAL_GENERATORS = ("random", "numpy.random")


@dataclass
class Effects:
    written: list[torch.Tensor] = field(default_factory=list)
    """The model's tensors that a call writes in place. A graph can do that too."""
    python: str | None = None
    """What else a call changes or depends on. A graph would freeze that."""
    scriptable: bool = True
    """Whether all of that is in the model's own attributes, which TorchScript keeps."""
    outputs: list[Structure] = field(default_factory=list)


def find_effects(source: Source, module: nn.Module, calls: Sequence[Call]) -> Effects:
    """The effects of `module`, which is the source's or a part of it. Nothing stays changed."""
    effects = Effects()
    with torch.no_grad():
        for call in calls:
            _observe(source, module, call, effects)
    for path, found in reachable(module, shared=True):
        if is_iterator(found) and source.reads.has_path(path):
            effects.python, effects.scriptable = describe([path]), False
    return effects


def _observe(source: Source, module: nn.Module, call: Call, effects: Effects) -> None:
    with source.preserved(module) as before:
        given = call.clone()
        contents = _identities(given)
        made: dict[int, Any] = {}
        result = given.run(module)
        tensors, structure = flatten_result(result, opened=made)
        first = {id(tensor): tensor.clone() for tensor in tensors}
        effects.written += before.written().values()
        changed = list(before.python_changes())
        before.restore_torch()
        again = result if changed and not _takes_another(source, module, call) else call.clone().run(module)
        others, second = flatten_result(again, opened=made)
        if second != structure:  # An object that both calls return is the model's or the caller's.
            (tensors, structure), others = flatten(result), flatten(again)[0]
        effects.outputs.append(structure)
        lost = _lost_attribute(result, tensors, structure)
        repeatable = agree([first.get(id(tensor), tensor) for tensor in tensors], others)
    state = lasting_changes(source, module, module, call) if changed else []
    if _identities(given) != contents:
        effects.python, effects.scriptable = "it changes a list, a dict or an attribute of an argument", False
    elif lost:
        effects.python, effects.scriptable = f"it sets the attribute {lost} on its result", False
    elif state:
        effects.python = describe(state)
        effects.scriptable &= not any(
            path in _GLOBAL_GENERATORS or "<" in path or ".__" in path for path in state
        )
    elif not repeatable:
        effects.python = (
            describe(changed) if changed else "it gives another result each time, from Python state"
        )
        effects.scriptable &= bool(changed)


def _lost_attribute(result: Any, tensors: Sequence[torch.Tensor], structure: Structure) -> str | None:
    """One that the result would lack if it were built from a graph's outputs."""
    try:
        return next(lost_attributes(result, unflatten(tensors, structure)), None)
    except Exception:  # Its class cannot be built so at all, which each route finds out for itself.
        return None


def _takes_another(source: Source, module: nn.Module, call: Call) -> bool:
    """Whether the model's state has room for the call, which a full cache has not."""
    with source.preserved(module):
        return DomainCheck().passes(lambda: call.clone().run(module), Trust.ALL)


def lasting_changes(source: Source, module: nn.Module, part: nn.Module, call: Call) -> list[str]:
    """The Python state inside `part` that calling `module` changes, unless that only fills caches.

    A cache comes out the same whatever the data, the random seed and the number of calls.
    """

    domains = DomainCheck()

    def after(*calls: Call, prepare: Callable[[], Any] = lambda: None) -> dict[str, Any]:
        with source.preserved(module):
            before = source.snapshot(part)
            prepare()
            for one in calls:
                one.clone().run(module)
            ignored = () if part is module else _GLOBAL_GENERATORS
            changes = before.python_changes().items()
            return {path: _data(value) for path, value in changes if path not in ignored}

    once = after(call)
    if not once or any("hooks[" in path and "<" in path for path in once):
        return list(once)
    try:
        other = call.map(_other_data)
        for calls, trust in (([call, call], Trust.ALL), ([other], Trust.NOTHING)):
            with source.preserved(module), domains.checking(trust):
                for one in calls:
                    one.clone().run(module)
        others = [after(call, call), after(other, prepare=lambda: _draw(call))]
    except Exception:  # The model rejects the other data, so nothing shows that this is a cache.
        return list(once)
    if all(same(list(once.values()), list(other.values())) for other in others):
        return []
    return [path for path in once if any(not same(once[path], other.get(path)) for other in others)] or list(
        once
    )


def describe(paths: Sequence[str]) -> str:
    if drawn := [path for path in paths if path in _GLOBAL_GENERATORS]:
        return f"it draws from Python's {drawn[0]}"
    names = [
        f"the variable {path[path.rindex('<') + 1 :].replace('>', '')}" if "<" in path else path
        for path in paths
    ]
    return f"it changes Python state ({', '.join(names[:3])}{', …' * (len(names) > 3)})"


def _identities(call: Call) -> tuple[list[Any], Structure]:
    tensors, structure = call.flatten()
    return [(id(one), [name for name in vars(one) if name[:1] != "_"]) for one in tensors], structure


def agree(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Whether two results differ by rounding at most."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    for a, b in zip(first, second, strict=True):
        if a.layout != torch.strided or same(a, b):
            continue
        if not a.is_floating_point():
            return False
        tolerance = _REPEATABILITY.get(a.dtype, 1e-5 if a.is_cpu else 1e-3)
        if (a.double() - b.double()).norm() > tolerance * a.double().norm():
            return False
    return True


def _data(value: Any) -> list[Any]:
    """The numbers, strings and tensors inside a value. Functions and the like differ only in identity."""
    found: list[Any] = []
    for _, one in reachable([value], shared=False):
        for ref in references(one, shared=False):
            if isinstance(ref.value, torch.Tensor):
                found.append(ref.value.clone())
            elif isinstance(ref.value, int | float | complex | str | np.ndarray | np.generic):
                found.append(ref.value)
    return found


def _other_data(tensor: torch.Tensor) -> torch.Tensor:
    """Different values that are likely to be as valid, as an index or a probability."""
    if tensor.is_floating_point() or tensor.is_complex():
        ramp = torch.linspace(0.05, 0.2, tensor.numel(), device=tensor.device).view(tensor.shape)
        return (tensor * 0.75 + ramp).to(tensor.dtype)
    return torch.zeros_like(tensor) if tensor.any() else torch.ones_like(tensor)


def _draw(call: Call) -> None:
    """Move torch's generators on."""
    for device in {torch.device("cpu"), *(tensor.device for tensor in call.flatten()[0])}:
        torch.rand(1, device=device)
