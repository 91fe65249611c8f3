"""Route each call of a Dynamo graph to a specialisation that is right for its weights, sizes and numbers."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.errors import PorosError, warn
from porosx.frontends.backend.effects import GraphEffects, observe
from porosx.frontends.backend.gradients import Recomputed
from porosx.frontends.backend.graphs import Role, roles
from porosx.frontends.backend.ranges import GraphSizes
from porosx.frontends.backend.sharing import LARGE, is_read_in_place, sharing
from porosx.frontends.backend.variants import Runner, Variants
from porosx.frontends.backend.weights import Fingerprint, fingerprint
from porosx.options import PorosOptions, checked_options
from porosx.process import compile_lock, lock
from porosx.utils.compat import is_capturing

# Dynamo has settled these by the time it hands over a graph.
_SETTLED = {"device": None, "device_id": -1, "is_dynamic": False, "preprocess_mode": None}
# One graph serves every instance of a class, and every step of training. It keeps so many sets of weights. A
# further one replaces a set that has repaid its refit, or else the graph takes its weights as inputs.
_WEIGHT_SETS = 4
_CALLS_TO_REPAY = 100


@dataclass(eq=False)
class _Specialisations:
    """The compiled graphs that have the same weights built in."""

    weights: Fingerprint | None
    """None where the weights are inputs."""
    variants: Variants
    calls: int = 0
    large: frozenset[bytes] = frozenset()
    """The digests of the large weights that it has built in on a GPU."""
    has_own_copy: bool = False


_compiled: weakref.WeakSet[_Specialisations] = weakref.WeakSet()
"""Those of every graph."""


class GraphDispatcher:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: Any) -> None:
        self._graph, self._given_options = graph, options
        self._roles = roles(graph, examples)
        self._sizes = GraphSizes(graph, examples, self._roles)
        self._has_others = Role.OTHER in self._roles
        self._on_gpu = any(isinstance(one, torch.Tensor) and one.is_cuda for one in examples)
        self._effects: GraphEffects | None = None
        self._weights: list[int] = []
        self._specialisations: list[_Specialisations] = []
        self._warned = False
        self._lock = lock()

    def call(self, *args: Any) -> Any:
        if self._has_others:
            return self._decline("it takes a sparse tensor, a tensor subclass or an object")(*args)
        if self._on_gpu and is_capturing():
            return self._decline("your own CUDA graph is recording it, and would miss new weights")(*args)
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
        options, nodes = self._options(), ir.placeholders(self._graph)
        effects = observe(self._graph, args)
        if reason := self._why_unsupported(effects):
            self._decline(reason)
        self._roles = [
            Role.STATE if role is Role.WEIGHT and index in effects.written else role
            for index, role in enumerate(self._roles)
        ]
        self._weights = [
            index
            for index, role in enumerate(self._roles)
            if role is Role.WEIGHT and not is_read_in_place(nodes[index], args[index], options)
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
            return entry.variants.add(args, self._options_for(entry, effects, args), others)
        return runner

    def _options_for(
        self, entry: _Specialisations, effects: GraphEffects, args: Sequence[Any]
    ) -> PorosOptions:
        """The first graph of fixed sizes gets a copy of the weights to itself, until a second needs them."""
        options = self._options()
        shared = sharing(options, args)
        if shared is options:
            return options
        built_in = zip(self._weights, entry.weights.digests if entry.weights else (), strict=False)
        entry.large = frozenset(digest for index, digest in built_in if args[index].nbytes >= LARGE)
        users = [one for one in _compiled if one.large & entry.large]
        for owner in (one for one in users if one.has_own_copy):
            owner.has_own_copy = False
            owner.variants.release()
            gc.collect()
        _compiled.add(entry)
        entry.has_own_copy = not (users or self._sizes.places or effects.written)
        return options if entry.has_own_copy else shared

    def _specialisations_for(self, args: Sequence[Any]) -> _Specialisations:
        if self._specialisations and self._specialisations[0].weights is None:
            return self._specialisations[0]
        weights = fingerprint([args[index] for index in self._weights])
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
