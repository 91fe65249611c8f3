"""An arena for the shapes that a session has met. One for the largest of a wide range may take gigabytes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx.calls import conditions
from porosx.engines.base import Session
from porosx.engines.triton import arena
from porosx.engines.triton.dynamic import Sizes
from porosx.engines.triton.plan import Formula, Plan, View


def fitted(plan: Plan, extents: Sequence[int]) -> Plan:
    """The plan with its arena laid out for these values of `ShapeDomain.extents`."""
    domain = plan.range
    assert domain is not None
    lifetimes = (arena.Lifetime(first, last, extents[size]) for _, first, last, size in domain.blocks)
    offsets, total = arena.place(dict(enumerate(lifetimes)))
    formulas = list(domain.formulas)

    def moved(view: Any) -> Any:
        if not isinstance(view, View) or not view.block:
            return view
        block, *sizes = view.block
        shift, offset = offsets[block] - domain.blocks[block][0], view.offset
        if isinstance(offset, Formula):
            formulas.append(f"({formulas[offset.index]}) + ({shift})")
        offset = Formula(len(formulas) - 1) if isinstance(offset, Formula) else offset + shift
        return dataclasses.replace(view, offset=offset, shape=[extents[one] for one in sizes] or view.shape)

    def all_moved(views: Any) -> Any:
        return fx.node.map_aggregate(views, moved)

    steps = [
        dataclasses.replace(
            one, **{name: all_moved(getattr(one, name)) for name in ("args", "kwargs", "results")}
        )
        for one in plan.steps
    ]
    outputs, inputs = all_moved(plan.outputs), all_moved(domain.inputs)
    fixed = domain._replace(formulas=formulas, inputs=inputs, blocks=())
    return dataclasses.replace(plan, steps=steps, outputs=outputs, arena_bytes=total, range=fixed)


class GrowingSession:
    """Starts again on a larger arena when a call needs one, with room for the next few shapes."""

    def __init__(self, plan: Plan, sizes: Sizes, start: Callable[[Plan], Session]) -> None:
        assert plan.range is not None
        self._plan, self._sizes, self._start = plan, sizes, start
        self._highest = [high for _, high in plan.range.symbols.values()]
        self._extents = conditions.compiled(plan.range.extents, list(plan.range.symbols))
        self._room = [0] * len(plan.range.extents)
        self._session: Session | None = None

    def _rounded(self, size: int) -> int:
        """A power of two, but for the first shape, which may well be the only one."""
        return size if self._session is None else 1 << (size - 1).bit_length()

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        point = self._sizes.point(inputs)
        needed = self._extents(*point)
        if self._session is None or any(map(operator.gt, needed, self._room)):
            if self._session is not None and inputs[0].is_cuda:  # The old arena may still be in use.
                torch.cuda.current_stream(inputs[0].device).synchronize()
            rounded = map(min, map(self._rounded, point), self._highest)
            room, self._session = list(map(int, map(max, self._room, needed, self._extents(*rounded)))), None
            self._session, self._room = self._start(fitted(self._plan, room)), room
        return self._session(inputs)
