"""Route each call of a Dynamo graph to a specialisation that is right for its weights, sizes and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from porosx.errors import PorosError, warn
from porosx.frontends.backend.effects import GraphEffects, observe
from porosx.frontends.backend.gradients import Recomputed
from porosx.frontends.backend.graphs import Role, roles
from porosx.frontends.backend.ranges import GraphSizes
from porosx.frontends.backend.variants import Runner, Variants
from porosx.frontends.backend.weights import Fingerprint
from porosx.options import PorosOptions, checked_options
from porosx.process import compile_lock, lock

# Dynamo has settled these by the time it hands over a graph.
_SETTLED = {"device": None, "device_id": -1, "is_dynamic": False, "preprocess_mode": None}
# One graph serves every instance of a class, and every step of training. It keeps so many sets of weights. A
# further one replaces a set that has repaid its refit, or else the graph takes its weights as inputs.
_WEIGHT_SETS = 4
_CALLS_TO_REPAY = 100


@dataclass
class _Specialisations:
    """The compiled graphs that have the same weights built in."""

    weights: Fingerprint | None
    """None where the weights are inputs."""
    variants: Variants
    calls: int = 0


class GraphDispatcher:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: Any) -> None:
        self._graph, self._given_options = graph, options
        self._roles = roles(graph, examples)
        self._sizes = GraphSizes(graph, examples, self._roles)
        self._effects: GraphEffects | None = None
        self._weights: list[int] = []
        self._specialisations: list[_Specialisations] = []
        self._warned = False
        self._lock = lock()

    def call(self, *args: Any) -> Any:
        if Role.OTHER in self._roles:
            return self._decline("it takes a sparse tensor, a tensor subclass or an object")(*args)
        effects = self._effects
        runner = self._runner(effects, args, compiling=False) if effects else None
        if runner is None:
            with compile_lock:  # Calls that have their runner carry on meanwhile.
                effects = self._effects or self._first_call(args)
                runner = self._runner(effects, args, compiling=True)
        assert runner is not None and effects is not None
        if runner is self._graph or not any(effects.differentiable):
            return runner(*args)
        return Recomputed.apply(runner, self._graph, effects.differentiable, *args)

    def _first_call(self, args: Sequence[Any]) -> GraphEffects:
        self._options()
        effects = observe(self._graph, args)
        if reason := self._why_unsupported(effects):
            self._decline(reason)
        self._weights = [
            i for i, role in enumerate(self._roles) if role is Role.WEIGHT and i not in effects.written
        ]
        self._effects = effects
        return effects

    @staticmethod
    def _why_unsupported(effects: GraphEffects) -> str | None:
        if effects.switches_grad_mode:
            return "it leaves the grad mode changed"
        if any(effects.differentiable) and (effects.written or effects.random or effects.aliases):
            return "it needs gradients and has side effects; use .eval() and torch.no_grad() for inference"
        return None

    def _runner(self, effects: GraphEffects, args: Sequence[Any], *, compiling: bool) -> Runner | None:
        """None if there is none yet, unless `compiling`."""
        if self._why_unsupported(effects):
            return self._graph
        with self._lock:
            entry = self._specialisations_for(args)
        runner = entry.variants.find(args)
        entry.calls += runner is not None or compiling
        if runner is None and compiling:
            others = [other.variants for other in reversed(self._specialisations) if other is not entry]
            return entry.variants.add(args, self._options(), others)
        return runner

    def _specialisations_for(self, args: Sequence[Any]) -> _Specialisations:
        if self._specialisations and self._specialisations[0].weights is None:
            return self._specialisations[0]
        weights = Fingerprint([args[index] for index in self._weights])
        for entry in self._specialisations:
            if entry.weights == weights:
                return entry
        if len(self._specialisations) == _WEIGHT_SETS and self._specialisations[0].calls >= _CALLS_TO_REPAY:
            del self._specialisations[0]
        if len(self._specialisations) < _WEIGHT_SETS:
            self._specialisations.append(_Specialisations(weights, self._variants(self._weights)))
        else:
            self._specialisations = [_Specialisations(None, self._variants([]))]
        return self._specialisations[-1]

    def _variants(self, weights: list[int]) -> Variants:
        return Variants(self._graph, self._roles, self._sizes, weights, self._decline)

    def _decline(self, reason: str) -> Runner:
        if self._options().require_full_compilation:
            raise PorosError(f"require_full_compilation is set, but a graph cannot be compiled: {reason}")
        if not self._warned:
            self._warned = True
            warn(f"a graph from torch.compile runs in PyTorch: {reason}")
        return self._graph

    def _options(self) -> PorosOptions:
        return checked_options(self._given_options).replace(**_SETTLED)
