"""TorchScript source that flattens and unflattens nested values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from porosx.calls.structure import Structure, unflatten
from porosx.capture.emitter import literal
from porosx.storage.script_types import ANY, NONE, TENSOR, InexpressibleError, Type, from_structure


class SourceValue(NamedTuple):
    source: str
    type: Type


def emit_flatten(value: str, of: Type, structure: Structure, checks: list[str]) -> list[str]:
    """The tensors inside `value`. They may be read once `checks`, to which this adds, have held in order."""
    if structure == ("value", "NoneType", None):
        checks.append(f"{value} is None")
        return []
    if of.kind == "Optional":
        checks.append(f"{value} is not None")
        value, of = f"torch.jit._unwrap_optional({value})", of.required
    if structure[0] == "value" and of != ANY:
        checks.append(_equals(value, unflatten([], structure[:3])))
        return []
    if structure[0] == "leaf" and of == TENSOR:
        return [value]
    if of.kind not in ("Tuple", "List", "Dict") or structure[0] in ("leaf", "opaque"):
        raise InexpressibleError(f"an argument has no one type, but {of}")
    children = structure[-1]
    keys = list(map(literal, structure[-2] if of.kind == "Dict" else range(len(children))))
    if of.kind != "Tuple":
        checks.append(f"len({value}) == {len(children)}")
    if of.kind == "Dict":  # In order, since the model may iterate over it.
        checks += [f"list({value}.keys())[{index}] == {key}" for index, key in enumerate(keys)]
    return [
        tensor
        for index, (key, child) in enumerate(zip(keys, children, strict=True))
        for tensor in emit_flatten(f"{value}[{key}]", of.item(index), child, checks)
    ]


def emit_unflatten(leaves: list[SourceValue], of: Type, structure: Structure) -> str:
    """The value of type `of` that has these leaves."""
    return _build(iter(leaves), of, structure)


def _build(leaves: Iterator[SourceValue], of: Type, structure: Structure) -> str:
    if structure[0] == "leaf":
        source, own = next(leaves)
        return _widened(source, own, of)
    if structure[0] == "value":
        return _widened(literal(unflatten([], structure[:3])), from_structure(structure, iter(())), of)
    if of == ANY:
        mine = [next(leaves) for _ in range(_count_leaves(structure))]
        own = from_structure(structure, (leaf.type for leaf in mine))
        return _widened(emit_unflatten(mine, own, structure), own, of)
    own = of.required
    items = [_build(leaves, own.item(index), child) for index, child in enumerate(structure[-1])]
    if own.kind == "Tuple":
        source = f"{own if own.fields else ''}({''.join(f'{item}, ' for item in items)})"
    elif own.kind == "List":
        source = f"torch.jit.annotate({own}, [{', '.join(items)}])"
    else:
        pairs = (f"{literal(key)}: {item}" for key, item in zip(structure[-2], items, strict=True))
        source = f"torch.jit.annotate({own}, {{{', '.join(pairs)}}})"
    return _widened(source, own, of)


def _widened(source: str, own: Type, wanted: Type) -> str:
    if own.kind in ("int", "bool") and wanted.required.kind == "float":
        source, own = f"float({source})", wanted.required
    is_annotated = wanted.kind == "Optional" and (own == NONE or not own.parts)
    return f"torch.jit.annotate({wanted}, {source})" if is_annotated else source


def _count_leaves(structure: Structure) -> int:
    return (
        1
        if structure[0] == "leaf"
        else 0
        if structure[0] == "value"
        else sum(map(_count_leaves, structure[-1]))
    )


def _equals(value: str, constant: object) -> str:
    if isinstance(constant, float) and math.isnan(constant):
        return f"math.isnan({value})"
    if isinstance(constant, float) and constant == 0:
        return f"{value} == 0 and math.copysign(1.0, {value}) == {math.copysign(1, constant)}"
    return f"{value} == {literal(constant)}"
