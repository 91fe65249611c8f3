"""Route each call of a Dynamo graph to a specialisation that is right for its weights, sizes and numbers."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx.errors import CaptureError, PorosError, summary, warn
from porosx.frontends.backend.effects import GraphEffects, autocast_state, observe
from porosx.frontends.backend.gradients import Recomputed
from porosx.frontends.backend.graphs import Role, roles, specialise
from porosx.frontends.backend.weights import Fingerprint
from porosx.frontends.compiler import compile as compile_model
from porosx.options import PorosOptions, checked_options
from porosx.process import compile_lock, lock

# Dynamo has settled these by the time it hands over a graph.
_SETTLED = {"device": None, "device_id": -1, "is_dynamic": False, "preprocess_mode": None}
# One graph serves every instance of a class, and every step of training. After this many sets of weights it
# is compiled once more, with the weights as inputs.
_WEIGHT_SETS = 4
# How many combinations of sizes and numbers are compiled for one set of weights.
_SHAPES = 8

_dumps: dict[Path, Iterator[int]] = defaultdict(itertools.count)

Runner = Callable[..., Any]


class _Specialisations(NamedTuple):
    """The compiled graphs that have the same weights built in."""

    weights: Fingerprint | None
    """None where the weights are inputs."""
    runners: dict[Hashable, Runner]


class GraphDispatcher:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: Any) -> None:
        self._graph, self._given_options = graph, options
        self._roles = roles(graph, examples)
        self._numbers = self._positions(Role.NUMBER)
        self._inputs = self._positions(Role.INPUT)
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
        self._weights = [index for index in self._positions(Role.WEIGHT) if index not in effects.written]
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
        # As text, so that NaN equals itself.
        numbers = [
            repr(args[i].item() if isinstance(args[i], torch.Tensor) else args[i]) for i in self._numbers
        ]
        key = (*numbers, *(args[index].shape for index in self._inputs))
        if key not in entry.runners:
            if len(entry.runners) >= _SHAPES:
                return self._decline(
                    f"it is already compiled for {_SHAPES} other shapes or numbers; "
                    "for a range of shapes, use porosx.compile with porosx.Input"
                )
            if not compiling:
                return None
            entry.runners[key] = self._compile(args, [] if entry.weights is None else self._weights)
        return entry.runners[key]

    def _specialisations_for(self, args: Sequence[Any]) -> _Specialisations:
        if self._specialisations and self._specialisations[0].weights is None:
            return self._specialisations[0]
        weights = Fingerprint([args[index] for index in self._weights])
        for entry in self._specialisations:
            if entry.weights == weights:
                return entry
        if len(self._specialisations) < _WEIGHT_SETS:
            self._specialisations.append(_Specialisations(weights, {}))
        else:
            self._specialisations = [_Specialisations(None, {})]
        return self._specialisations[-1]

    def _compile(self, args: Sequence[Any], weights: list[int]) -> Runner:
        fixed = {index: args[index] for index in sorted([*weights, *self._numbers])}
        free = [index for index in range(len(args)) if index not in fixed]
        if not free:
            return self._graph
        autocast = autocast_state()
        module = specialise(self._graph, fixed, autocast)
        example = tuple(args[index].detach() for index in free)
        options = _with_own_dump(self._options())
        with _without_autocast(list(autocast)), torch.no_grad():
            aliases = observe(module, example).aliases
            try:
                # A replayed CUDA graph returns copies, and code after a graph break may write through a view.
                compiled = compile_model(
                    module, example, options.replace(use_cuda_graph=False) if aliases else options
                )
            except CaptureError as error:
                return self._decline(summary(error))
            if aliases and observe(compiled, example).aliases != aliases:
                return self._decline("its results share memory with each other or with its inputs")
        if not compiled.report.coverage and not example[0].is_cuda:
            return self._graph

        def run(*args: Any) -> Any:
            with _without_autocast(list(autocast)):
                return compiled(*[args[index] for index in free])

        return run

    def _decline(self, reason: str) -> Runner:
        if self._options().require_full_compilation:
            raise PorosError(f"require_full_compilation is set, but a graph cannot be compiled: {reason}")
        if not self._warned:
            self._warned = True
            warn(f"a graph from torch.compile runs in PyTorch: {reason}")
        return self._graph

    def _options(self) -> PorosOptions:
        return checked_options(self._given_options).replace(**_SETTLED)

    def _positions(self, role: Role) -> list[int]:
        return [index for index, found in enumerate(self._roles) if found is role]


def _with_own_dump(options: PorosOptions) -> PorosOptions:
    """The first graph is dumped to `dump_dir`, and later ones to `graph_1` and so on inside it."""
    if options.dump_dir is None:
        return options
    folder = Path(options.dump_dir).absolute()
    number = next(_dumps[folder])
    return options.replace(dump_dir=folder / f"graph_{number}") if number else options


@contextlib.contextmanager
def _without_autocast(kinds: list[str]) -> Iterator[None]:
    """A specialised graph holds the caller's autocast itself."""
    with contextlib.ExitStack() as contexts:
        for kind in kinds:
            contexts.enter_context(torch.autocast(kind, enabled=False))
        yield
