"""`Watch`: notices when what the engines were built from is changed through the compiled module."""

from __future__ import annotations

import collections.abc
import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from porosx.capture.drift import is_output_hook
from porosx.capture.objects import MISSING, reachable
from porosx.capture.premises import Premises
from porosx.capture.python_shell import PythonShell
from porosx.capture.records import (
    ContainerRecord,
    PropertyRecord,
    QuickCheck,
    TensorRecord,
    checksum,
    has_contents,
)
from porosx.capture.source import Source
from porosx.capture.state import is_dense, same
from porosx.frontends.state.dependencies import Dependencies, viewed_storage
from porosx.frontends.state.escape import out_of_reach
from porosx.frontends.state.replacement import StateRecord
from porosx.ir.aliasing import storage
from porosx.process import reentrant_lock
from porosx.runtime.compiled import Compiled

_WORTH_RELEASING = 16  # So many objects are checked in a few microseconds.
_CALLS_BEFORE_RELEASING = 8
_DEFERRED = (collections.abc.Iterator, collections.abc.Awaitable, contextlib.AbstractContextManager)


class Watch:
    """The caller gets the model's real objects. Each is recorded first, and checked before every later call.

    Only what the caller may still hold is checked, except while one of the model's methods runs.
    """

    def __init__(self, compiled: Compiled, source: Source, premises: Premises | None) -> None:
        self._compiled, self._model, self._premises = compiled, source.module, premises
        self._lock = reentrant_lock()
        self._dependencies = Dependencies(compiled, source)
        self._searched: int | None = None
        """The weights' place when the dependencies were found. None if calls may have changed them since."""
        self._containers: dict[int, ContainerRecord] = {}
        self._tensors: dict[int, TensorRecord] = {}
        self._state: dict[int, StateRecord] = {}
        self._properties: dict[int, PropertyRecord] = {}
        self._exposed: set[int] = set()
        self._attributes: dict[str, Any] = {}
        self._checks: dict[bool, QuickCheck] = {}
        """Of what is exposed (False) and of all that is recorded (True)."""
        self._recorded_all = self._exposed_all = False
        self._methods_running = 0
        self._calls, self._next_release = 0, _CALLS_BEFORE_RELEASING
        self._change: str | None = None
        self._false_alarms: list[TensorRecord] = []
        self._disarmed: list[TensorRecord] = []
        self._generation = compiled.generation
        self._runs_python = isinstance(compiled.shell, PythonShell)

    def change(self, everywhere: bool = False) -> str | None:
        """The path of something that differs from what was compiled, if anything does."""
        if not self._passes(everywhere or self._methods_running > 0):
            self._refresh()
        if (live := self._dependencies.live) and self._change is None:
            with self._lock:
                return live.push()
        return self._change

    def after_call(self, missed: bool) -> None:
        """What the model's own `forward` has assigned is for `Premises` to judge."""
        if missed or self._runs_python:
            self._searched = None if missed else self._searched
            if not self._passes(missed or self._recorded_all):
                self.accept_assignments()
        if live := self._dependencies.live:
            with self._lock:
                live.pull()
        if self._false_alarms and not missed:
            self._disarm_what_calls_touch()
        if len(self._exposed) > _WORTH_RELEASING and not self._exposed_all:
            self._calls += 1
            if self._calls >= self._next_release:
                self._release()

    def accept_assignments(self) -> None:
        self._refresh(accept=True)

    def accept_users(self) -> None:
        """After porosx has itself read the weights, which looks as if the caller had taken arrays of them."""
        with self._lock:
            self._generation = self._compiled.generation
            for record in self._tensors.values():
                record.accept_users()

    def attribute(self, name: str) -> Any:
        """One of the model's attributes, for the caller to keep."""
        value = getattr(self._model, name)
        if value is not self._attributes.get(name, MISSING) or self._disarmed:
            with self._lock:
                if self._compiled.offloaded and any(isinstance(one, torch.Tensor) for one in _within(value)):
                    self._compiled.reload()
                    value = getattr(self._model, name)
                self.expose(value)
                self._attributes[name] = value
        return value

    def expose(self, value: Any) -> None:
        """Watch from now on whatever of the model `value` gives access to."""
        if id(value) in self._exposed and not self._disarmed:
            return
        with self._lock:
            found = _within(value)
            self._exposed_all |= any(one is self._model for one in found)
            if any(isinstance(one, torch.Tensor) for one in found):
                self._arm_again()
            self._record(found, exposed=True)

    def expose_result(self, result: Any) -> None:
        """A generator, a context manager or a function may change anything later."""
        found = _within(result)
        if not self._exposed_all and any(
            isinstance(one, _DEFERRED) or inspect.isroutine(one) for one in found
        ):
            self._exposed_all = True
            found = _within(self._model)
        self._exposed_all |= any(one is self._model for one in found)
        with self._lock:
            self._record(found, exposed=True)

    def before_assigning(self, name: str) -> None:
        with contextlib.suppress(AttributeError):
            self.attribute(name)
        tables = [vars(self._model).get(table) for table in ("_parameters", "_buffers", "_modules")]
        with self._lock:
            self._record([self._model, vars(self._model), *tables], exposed=True)

    def record_all(self) -> None:
        """Before the model's own code runs in a way that the examples did not show."""
        if not self._recorded_all:
            with self._lock:
                self._compiled.reload()
                self._search()
                self._record([one.value for one in self._dependencies.found.values()], exposed=False)
                self._recorded_all = True

    @contextlib.contextmanager
    def running_method(self) -> Iterator[None]:
        self.record_all()
        with self._lock:
            self._methods_running += 1
            self._arm_again()
        try:
            yield
        finally:
            with self._lock:
                self._methods_running -= 1
                self.change(everywhere=True)

    def _passes(self, everywhere: bool) -> bool:
        check = self._checks.get(everywhere)
        if check is None:
            with self._lock:

                def chosen(records: dict[int, Any]) -> list[Any]:
                    return [one for key, one in records.items() if everywhere or key in self._exposed]

                tensors = chosen(self._tensors) + chosen(self._state)
                check = QuickCheck(chosen(self._containers), tensors, chosen(self._properties))
                self._checks[everywhere] = check
        return check.passes()

    def _release(self) -> None:
        """Stop checking what the caller has let go of. The tries grow rarer, since each walks the model."""
        with self._lock:
            if self._calls < self._next_release:  # Another thread has just done it.
                return
            self._calls, self._next_release = 0, self._next_release * 16
            # From here on, a thread that reaches for anything waits for the lock.
            exposed, self._exposed, self._attributes, self._checks = self._exposed, set(), {}, {}
            records = [*self._containers.values(), *self._tensors.values(), *self._state.values()]
            records += self._properties.values()
            programs = self._compiled.programs
            graphs = [graph for one in programs for graph in (one.graph, one._code)]
            graphs += [part.graph for one in programs for part in one.parts if part.graph]
            own = [self._dependencies.found, *map(vars, (*records, *graphs))]
            own += self._premises.drift.references() if self._premises else ()
            handed_out = {key: one.holder for key, one in self._containers.items() if key in exposed}
            try:
                released = out_of_reach(self._model, own, handed_out)
                exposed -= released
                exposed -= {id(vars(one.tensor)) for key, one in self._tensors.items() if key in released}
            finally:
                self._exposed = exposed
            self.change(everywhere=True)

    def _search(self) -> None:
        if not self._recorded_all and self._searched != self._compiled.moves:
            self._dependencies.search(self._containers)
            self._searched = self._compiled.moves

    def _record(self, objects: Iterable[Any], exposed: bool) -> None:
        objects = list(objects)
        if not objects:
            return
        self._search()
        dependencies = self._dependencies
        keys = [id(one) for one in objects if id(one) in dependencies.found]
        for tensor in (one for one in objects if isinstance(one, torch.Tensor)):
            keys += dependencies.by_storage.get(storage(tensor), ())
            keys += [id(vars(tensor))] * (id(vars(tensor)) in dependencies.found)
        for array in (one for one in objects if isinstance(one, np.ndarray)):
            if (viewed := viewed_storage(array)) is not None:
                keys += dependencies.by_storage.get(viewed, ())
        made = []
        for key in keys:
            if key in self._exposed:
                continue
            path, value, matters = dependencies.found[key]
            if not isinstance(value, torch.Tensor):
                if isinstance(value, torch.nn.Module) and key not in self._properties:
                    self._properties[key] = PropertyRecord(f"{path}.__class__", value, type)
                if key not in self._containers and has_contents(value):
                    self._containers[key] = ContainerRecord(path, value, matters)
            elif key not in self._state and key not in self._tensors:
                if storage(value) in dependencies.state:
                    self._state[key] = StateRecord(path, value)
                else:
                    record = TensorRecord(path, value, storage(value) in dependencies.in_arrays)
                    made.append(self._tensors.setdefault(key, record))
                if dependencies.reads_gradients:
                    self._properties[key] = PropertyRecord(f"the gradient of {path}", value, _gradient_state)
            self._exposed.update([key] * exposed)
            self._checks = {}
        for record in made:
            record.arm()

    def _refresh(self, accept: bool = False) -> None:
        with self._lock, torch.no_grad():
            self._checks = {}
            if accept or self._generation is not self._compiled.generation:
                self.accept_users()
            # Tensors that share memory share a dirty bit, so none is armed until all have been looked at.
            touched = [record for record in self._tensors.values() if not record.is_untouched()]
            for tensor in touched:
                tensor.compare()
            self._false_alarms = [tensor for tensor in touched if not tensor.changed]
            for tensor in touched:
                tensor.arm()
            for state in list(self._state.values()):
                state.changed = not state.is_untouched() and not self._adopt(state, state.tensor)
            for container in list(self._containers.values()):
                if not container.is_untouched():
                    for key in container.look():
                        self._judge(container, key, accept and key not in container.changed)
            paths = [one.path_of(key) for one in self._containers.values() for key in one.changed]
            paths += [one.path for one in self._tensors.values() if one.changed]
            paths += [one.path for one in self._state.values() if one.changed]
            for one in self._properties.values():
                one.seen = one.read(one.instance)
                paths += [one.path] * (one.seen != one.baseline)
            self._change = min(paths, default=None)

    def _judge(self, container: ContainerRecord, key: Any, accept: bool) -> None:
        old, new = container.baseline.get(key, MISSING), container.seen.get(key, MISSING)
        state = self._state.get(id(old))
        unseen = isinstance(old, torch.Tensor) and id(old) not in self._tensors and state is None
        if old is new or (unseen and isinstance(new, torch.Tensor) and id(old) not in self._exposed):
            container.accept(key)  # Nobody can replace what they have not reached, so offloading has.
        elif accept or self._equivalent(old, new) or (state is not None and self._adopt(state, new)):
            container.accept(key)
            self._dependencies.add(container.path_of(key), new, self._containers)
            self._record(_within(new), exposed=not accept or id(container.holder) in self._exposed)
        else:
            container.changed.add(key)

    def _equivalent(self, old: Any, new: Any) -> bool:
        if old is new or is_output_hook(old, new):
            return True
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            record = self._tensors.get(id(old))
            is_constant = storage(new) not in self._dependencies.state
            return record is not None and is_constant and checksum(new) == record.baseline
        if isinstance(old, torch.dtype) and isinstance(new, str):  # As `save_pretrained` leaves a config.
            return getattr(torch, new, None) is old
        if type(old) is type(new) and isinstance(old, dict):
            return list(old) == list(new) and all(map(self._equivalent, old.values(), new.values()))
        if type(old) is type(new) and isinstance(old, list | tuple):
            return len(old) == len(new) and all(map(self._equivalent, old, new))
        return old == new if inspect.ismethod(old) else same(old, new)

    def _adopt(self, state: StateRecord, new: Any) -> bool:
        """Whether a tensor that has taken the place of a part of the state now is that part."""
        compiled, old, dependencies = self._compiled, state.tensor, self._dependencies
        one_model = compiled.shell is None and compiled.original is self._model
        if not (one_model and isinstance(new, torch.Tensor) and is_dense(new)):
            return False
        if new is not old and (dependencies.places[id(old)] != 1 or id(new) in dependencies.found):
            return False
        if not state.adopt(new, compiled.programs):
            return False
        self._state[id(new)] = self._state.pop(id(old))
        if new is not old:
            dependencies.forget(old, storage(new))
            self._exposed.discard(id(old))
        return True

    def _disarm_what_calls_touch(self) -> None:
        """Some kernels ask for writable memory only to read it. Each call would then cost a checksum."""
        with self._lock:
            for record in self._false_alarms:
                if record.armed and not record.is_untouched():
                    record.disarm()
                    self._disarmed.append(record)
                    self._checks = {}
            self._false_alarms = []

    def _arm_again(self) -> None:
        if self._disarmed:
            self.change(everywhere=True)
            for record in self._disarmed:
                record.arm()
            self._false_alarms, self._disarmed, self._checks = self._disarmed, [], {}


def _gradient_state(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.requires_grad, tensor.grad is None


def _within(value: Any) -> list[Any]:
    plain = isinstance(value, int | float | str | torch.dtype | torch.device | None)
    return [] if plain else [one for _, one in reachable(value, shared=False)]
