"""`Premises`: whether the state that a model's graphs were traced in still gives those graphs."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from porosx.calls import observers
from porosx.calls.signature import Call, Signature
from porosx.calls.structure import classes_in, walk
from porosx.capture.drift import Drift
from porosx.capture.objects import reachable, references
from porosx.capture.outside import Outside
from porosx.capture.reads import ReadSet
from porosx.capture.retracing import fingerprints, twin_of
from porosx.capture.state import same
from porosx.ir.aliasing import storage
from porosx.process import compile_lock

_VERDICTS_KEPT = 8


class _Verdict(NamedTuple):
    contents: list[Any]
    harmless: bool
    overwritten: Collection[str]
    """What a call inside the signatures would assign."""


class Premises:
    """State outside the model is guarded, and so is what `forward` assigns in a miss.

    A change is harmless if tracing gives the same graphs. That is asked only of a model that was `traced`.
    """

    holds: Callable[[], bool]
    """Comes before each call. Where it is false, `change` decides."""

    def __init__(
        self,
        module: nn.Module,
        reads: ReadSet,
        signatures: Sequence[Signature],
        state: Callable[[], Sequence[torch.Tensor]],
        *,
        traced: bool,
    ) -> None:
        self._module, self._signatures, self._state = module, signatures, state
        passed = [
            part[1].value for one in signatures for _, part in walk(one.structure) if part[0] == "opaque"
        ]
        passed += [kind for one in signatures for kind in classes_in(one.structure)]
        hooks = not isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
        dtype = not traced or reads.default_dtype is not False
        self._outside = Outside([module, *passed], reads, state(), hooks=hooks, dtype=dtype)
        self.drift = Drift(module, reads, state, self._outside.tensors)
        self._verdicts = collections.deque[_Verdict](maxlen=_VERDICTS_KEPT)
        self._unjudged = collections.deque[list[Any]](maxlen=_VERDICTS_KEPT)
        self._doubts = 0
        # Unlike the model, what is outside it cannot be copied and put back as it was.
        self._baseline = self._fingerprints(module)[0] if traced and self._outside.may_cache else None
        self._judges_outside = self._baseline is not None
        self.holds = self._outside.as_at_first
        if traced:
            observers.observe(module, self)

    def forget_misses(self) -> None:
        """Those made while compiling, whose effects have been undone."""
        self.drift.forget()
        self.holds = self._outside.as_at_first

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.drift.running(self._doubt)

    def _doubt(self) -> None:
        self._doubts += 1
        self.holds = bool

    def change(self, call: Call | None = None) -> str | None:
        """What has changed so that the graphs are no longer the model's. `call` is about to be served."""
        if self.holds():
            return None
        self.holds, doubts = bool, self._doubts
        outside, unchanged = self._outside.changes()
        changes = outside | self.drift.assignments()
        path = self.drift.written or min(changes, key=len, default=None)
        if path is not None:
            # New code may read what has no guard.
            is_final = not self._judges_outside or any(map(callable, outside.values()))
            if self.drift.written or (outside and is_final):
                return (self.drift.written or min(outside, key=len)).strip()
            if call is not None and not any(_may_fit(call, one) for one in self._signatures):
                return None  # It is a miss in any case.
            verdict = self._verdict(changes)
            # The engines assign nothing, so what the call would overwrite must not reach a later miss.
            if verdict is None or not verdict.harmless or not self.drift.undo(verdict.overwritten):
                return path.strip()
        with self.drift.lock:
            if doubts == self._doubts:
                self.holds = unchanged
        return None

    def _verdict(self, changes: dict[str, Any]) -> _Verdict | None:
        """After the first few, a state is traced only when it recurs."""
        contents = _contents(changes)
        for verdict in list(self._verdicts):
            if same(verdict.contents, contents):
                return verdict
        if len(self._verdicts) == _VERDICTS_KEPT and not any(
            same(one, contents) for one in list(self._unjudged)
        ):
            self._unjudged.append(contents)
            return None
        with compile_lock:
            first = twin_of(self._module)
            undone = self.drift.undo_in(first)
            if self._baseline is None and undone:
                self._baseline = self._fingerprints(first)[0]
            now, overwritten = self._fingerprints(self._module, first)
        verdict = _Verdict(contents, undone and now is not None and now == self._baseline, overwritten)
        self._verdicts.append(verdict)
        return verdict

    def _fingerprints(self, module: nn.Module, first: nn.Module | None = None) -> tuple[Hashable, set[str]]:
        """A weight goes by its name, if it is the one that the model had at `first`."""
        state = self._state()
        weights = {
            storage(one): name for name, one in (module if first is None else first).named_parameters()
        }
        weights |= {storage(one): f"state {index}" for index, one in enumerate(state)}
        return fingerprints(module, state, self._signatures, weights)


def _may_fit(call: Call, signature: Signature) -> bool:
    """True of every hit, whatever its keywords and its device."""
    tensors = call.flatten()[0]
    return len(tensors) == len(signature.tensors) and all(
        one.is_nested or any(signature.fits(spec, one.shape) for spec in signature.tensors) for one in tensors
    )


def _contents(changes: dict[str, Any]) -> list[Any]:
    """A record that `same` can compare, and that later changes leave alone."""
    found: list[Any] = []
    for _, holder in reachable(changes, shared=False):
        for label, value, _ in references(holder, shared=False):
            if isinstance(value, torch.Tensor):
                found.append((label, value, 0 if value.is_inference() else value._version))
            else:
                found.append((label, type(value) if isinstance(value, dict | list | set) else value))
    return found
