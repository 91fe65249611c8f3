"""Restores eager's output structure: TorchScript returns plain containers, and sometimes more results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from porosx.calls.structure import LEAF, Structure, flatten, unflatten


class Reshaping(NamedTuple):
    """Which item of a scripted result is eager's result, if not all of it, and the structure that has."""

    item: int | None
    template: Structure

    @staticmethod
    def find(scripted: Any, eager: Any) -> Reshaping | None:
        """What turns `scripted` into the likes of `eager`; None if nothing is needed, or nothing does."""
        template = flatten(eager)[1]
        if flatten(scripted)[1] == template:
            return None
        for item in (None, *range(len(scripted) if isinstance(scripted, tuple) else 0)):
            reshaping = Reshaping(item, template)
            if flatten(reshaping.apply(scripted))[1] == template:
                return reshaping
        return None

    def apply(self, result: Any) -> Any:
        return _conform(result if self.item is None else result[self.item], self.template)


def _conform(value: Any, template: Structure) -> Any:
    """`value` in the template's container classes. Lengths and keys may differ from the template's."""
    tag = template[0]
    kind = template[2] if tag == "object" else tag
    if kind in ("dict", "mapping") and isinstance(value, Mapping):
        parts = dict(zip(template[-2], template[-1], strict=True))
        children = [_conform(child, parts.get(key, LEAF)) for key, child in value.items()]
        return unflatten(children, (*template[:-2], tuple(value), (LEAF,) * len(children)))
    if kind in ("tuple", "list", "sequence", "namedtuple") and isinstance(value, tuple | list):
        templates = template[-1] or (LEAF,)
        if kind == "namedtuple" and len(value) != len(templates):
            return value
        children = [_conform(child, templates[min(i, len(templates) - 1)]) for i, child in enumerate(value)]
        return unflatten(children, (*template[:-1], (LEAF,) * len(children)))
    return value
