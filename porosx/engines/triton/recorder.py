"""Record what a fused graph does, by running it on meta tensors: allocations, launches and ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from porosx import ir
from porosx.engines.triton.plan import Target
from porosx.ir.aliasing import storage
from porosx.utils.compat import tree_leaves


class Descriptor(NamedTuple):
    """A kernel's argument that TMA reads or writes in blocks."""

    tensor: torch.Tensor
    block: Sequence[int]


@dataclass(eq=False)
class Launch:
    kernel: Any
    programs: int
    args: Sequence[Any]
    warps: int
    stages: int
    generic: bool
    """Whether sizes are arguments, so that layers share a kernel. As constants they gain a tenth."""
    choice: tuple[Hashable, Hashable] | None
    """The problem and the candidate that it belongs to."""


@dataclass(eq=False)
class Call:
    op: ir.OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[torch.Tensor | None]
    choice: tuple[Hashable, Hashable] | None


Work = Launch | Call


@dataclass
class Recorder:
    target: Target
    device: torch.device
    rankings: Mapping[Hashable, Sequence[Hashable]]
    """The candidates of each problem that has been tuned, the fastest first."""
    work: list[Work] = field(default_factory=list)
    constants: dict[int, torch.Tensor] = field(default_factory=dict)
    """By the storage of their meta tensors."""
    untuned: dict[Hashable, dict[Hashable, list[Work]]] = field(default_factory=dict)
    tuning: bool = False
    _choice: tuple[Hashable, Hashable] | None = None
    _metas: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def constant(self, tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return None
        if id(tensor) not in self._metas:
            meta = empty(tensor.shape, tensor.dtype)
            self._metas[id(tensor)], self.constants[storage(meta)] = (tensor, meta), tensor.contiguous()
        return self._metas[id(tensor)][1]

    def launch(self, kernel: Any, programs: int, *args: Any, warps: int = 4, stages: int = 3) -> None:
        args = (*args, self.target.is_hopper)
        self.work.append(Launch(kernel, programs, args, warps, stages, self.tuning, self._choice))

    def call(self, op: ir.OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> None:
        """`results` are new tensors, laid out as the op's will be. None stands for one that is not used."""
        tensors = [one if isinstance(one, torch.Tensor) else None for one in tree_leaves(results)]
        self.work.append(Call(op, args, kwargs, tensors, self._choice))

    def choose(self, problem: Hashable, candidates: Sequence[Hashable], run: Callable[[Any], Any]) -> Any:
        """`run` the fastest candidate. For a new problem, record each for tuning and take the first."""
        if problem in self.rankings or len(candidates) == 1:
            return self._as(problem, self.rankings.get(problem, candidates)[0], run)
        if problem not in self.untuned and not self.tuning:
            work, self.tuning, self.untuned[problem] = self.work, True, {}
            for candidate in candidates:
                self.work = self.untuned[problem][candidate] = []
                self._as(problem, candidate, run)
            self.work, self.tuning = work, False
        return self._as(problem, candidates[0], run)

    def _as(self, problem: Hashable, candidate: Hashable, run: Callable[[Any], Any]) -> Any:
        outer, self._choice = self._choice, (problem, candidate)
        result = run(candidate)
        self._choice = outer
        return result


def empty(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> torch.Tensor:
    """A new buffer. `order` has its axes from the outermost in memory."""
    return torch.empty_permuted(shape, list(order or range(len(shape))), dtype=dtype, device="meta")


def tensors_of(work: Work) -> list[torch.Tensor]:
    values = work.args if isinstance(work, Launch) else (work.args, work.kwargs, work.results)
    return [one for one in tree_leaves(values) if isinstance(one, torch.Tensor)]
