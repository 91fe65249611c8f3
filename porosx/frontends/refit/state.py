"""A state dict, loaded into a copy of the model, or into the list of weights of a file that has no model."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from porosx.capture import Source
from porosx.capture.state import Snapshot, is_dense, same, unequal
from porosx.capture.weights import UNLISTED, named_tensors
from porosx.errors import RefitError
from porosx.frontends.refit.copies import blank_copy_of, copy_of
from porosx.ir.aliasing import storage
from porosx.ir.weights import Weight
from porosx.process import preserved_generators
from porosx.runtime.compiled import Compiled
from porosx.storage.weights import digest_of

_MOST_NAMED, _SAMPLED = 5, 251
_PROGRAM = "program."
"""What `ProgramModule` puts before the keys of an `ExportedProgram`."""


class Loaded(NamedTuple):
    source: Source | None
    """The new model, where there is a model."""
    weights: dict[str, Weight]
    """The new list of weights, where there is none."""
    named: dict[str, torch.Tensor]
    changed: list[str]
    """Some of the weights that have changed, if any has, and all of those that a graph has built in."""
    beyond_weights: str | None
    """What else loading has changed, so that the model must be captured again."""
    missing: list[str]
    unexpected: list[str]


def load(compiled: Compiled, state: Mapping[str, Any], strict: bool) -> Loaded:
    """An exported program also takes the keys of the model that it was exported from."""
    into = into_model if compiled.source else into_weights
    own = compiled.source.module.state_dict() if compiled.source else compiled.weights
    is_program = own and all(key.startswith((_PROGRAM, UNLISTED)) for key in own)
    if not is_program or any(key.startswith(_PROGRAM) for key in state):
        return into(compiled, state, strict)
    loaded = into(compiled, {_PROGRAM + key: value for key, value in state.items()}, strict)
    missing, unexpected = (
        [key.removeprefix(_PROGRAM) for key in keys] for keys in (loaded.missing, loaded.unexpected)
    )
    return loaded._replace(missing=missing, unexpected=unexpected)


def into_model(compiled: Compiled, state: Mapping[str, Any], strict: bool) -> Loaded:
    """By the model's own `load_state_dict`, with its hooks and its rules."""
    assert compiled.source is not None
    blank = blank_copy_of(compiled, state)
    source = blank or copy_of(compiled)
    with preserved_generators():
        before = None if blank else Snapshot([source.module])
        try:
            missing, unexpected = source.module.load_state_dict(state, strict)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model's hooks may raise anything.
            text = str(error) if type(error) is RuntimeError else f"loading raised {error!r}"
            raise RefitError(" ".join(text.split())) from error
        assigned, written = (before.python_changes(), before.written()) if before else ({}, {})
    old, new = compiled.source.module.state_dict(), source.module.state_dict()
    traces = [program.trace for program in compiled.programs if program.trace]
    changed = _changed(old, new, {key for trace in traces for key in trace.pinned})
    # Finding those outside the state dict takes a walk over all of the model's objects.
    unlisted = written or any(name.startswith(UNLISTED) for trace in traces for name in trace.names)
    named = named_tensors(source.module, None if unlisted else ())
    listed = {storage(tensor) for key, tensor in named.items() if key in new}
    others = [*assigned, *(key for key in changed if key not in named)]
    others += [path for path, tensor in written.items() if storage(tensor) not in listed]
    return Loaded(source, {}, named, changed, next(iter(others), None), missing, unexpected)


def _changed(old: Mapping[str, Any], new: Mapping[str, Any], pinned: Container[str]) -> list[str]:
    """The old tensors may be offloaded. A sample of one that has changed nearly always shows it."""
    dense, others = {}, []
    for key, value in new.items():
        if all(isinstance(one, torch.Tensor) and is_dense(one) for one in (old.get(key), value)):
            dense[key] = old[key], value
        elif isinstance(value, torch.Tensor | tuple) or not same(old.get(key), value):
            others.append(key)
    large = (key for key, (a, b) in dense.items() if a.shape == b.shape and a.numel() > _SAMPLED**2)
    found = next(([key] for key in large if not torch.equal(*map(_sample, dense[key]))), [])
    unsure = (key for key in dense if key not in found and (key in pinned or not found))
    found += unequal({key: (dense[key][0].to(dense[key][1].device), dense[key][1]) for key in unsure})
    return [*found, *others]


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLED | 1].cpu()


def into_weights(compiled: Compiled, state: Mapping[str, Any], strict: bool) -> Loaded:
    """By the rules of `nn.Module.load_state_dict`."""
    weights = compiled.weights
    missing = [key for key in weights if key not in state and not key.startswith(UNLISTED)]
    unexpected = [key for key in state if key not in weights]
    faults = [
        f"{kind} keys: {listing(keys)}"
        for kind, keys in (("missing", missing), ("unexpected", unexpected))
        if keys and strict
    ]
    given = {weight.name: (key, state[key]) for key, weight in weights.items() if key in state}
    for name, (key, value) in given.items():
        if not isinstance(value, torch.Tensor):
            faults.append(f"{key} is no tensor")
        elif value.is_meta or value.is_quantized or value.is_nested:
            faults.append(f"{key} is a meta, quantised or nested tensor")
        elif value.shape != weights[name].shape:
            faults.append(f"{key} has the shape {list(value.shape)}, not {list(weights[name].shape)}")
    if faults:
        raise RefitError(f"the state dict does not fit the model: {'; '.join(faults[:_MOST_NAMED])}")

    def renewed(weight: Weight) -> Weight:
        is_state = weight.digest is None
        value = given[weight.name][1] if weight.name in given else weight.tensor
        if value is None or (value is weight.tensor and not is_state):
            return weight
        tensor = _as_weight(value, weight, "cpu" if weight.tensor is None else weight.tensor.device)
        return weight._replace(tensor=tensor, digest=None if is_state else digest_of(tensor))

    new = {key: renewed(weight) for key, weight in weights.items() if key == weight.name}
    changed = [name for name in given if new[name].digest is None or new[name].digest != weights[name].digest]
    named = {name: weight.tensor for name, weight in new.items() if weight.tensor is not None}
    for name, (_, value) in given.items():  # From the host it would have to cross again.
        if value.is_cuda and value.device == compiled.device and named[name].is_cpu and new[name].digest:
            named[name] = _as_weight(value, new[name], value.device)
    every = {key: new[weight.name] for key, weight in weights.items()}
    return Loaded(None, every, named, changed, None, missing, unexpected)


def _as_weight(value: torch.Tensor, weight: Weight, device: torch.device | str) -> torch.Tensor:
    tensor = torch.empty_strided(weight.shape, weight.strides, dtype=weight.dtype, device=device)
    return tensor.copy_(value.to_dense())


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more
