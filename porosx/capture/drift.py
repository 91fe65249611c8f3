"""`Drift`: what a model's own `forward` assigns while it runs in PyTorch, which no graph sees."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from porosx.capture.objects import MISSING, reachable
from porosx.capture.raw_writes import RawWrites, may_write_raw
from porosx.capture.reads import ReadSet
from porosx.capture.records import ContainerRecord, QuickCheck, has_contents
from porosx.capture.state import is_dense, same
from porosx.ir.aliasing import storage
from porosx.process import lock
from porosx.utils.compat import data_address

_VERSION = operator.attrgetter("_version")
_OUTPUT_HOOKS = "transformers.utils.output_capturing"


def is_output_hook(old: Any, new: Any) -> bool:
    """Asking transformers for hidden states leaves these behind. They do nothing in other calls."""
    return old is MISSING and inspect.isfunction(new) and new.__module__ == _OUTPUT_HOOKS


class Drift:
    """Nothing is recorded before the first miss. What changes between misses is not `forward`'s doing."""

    def __init__(
        self,
        module: nn.Module,
        reads: ReadSet,
        state: Callable[[], Collection[torch.Tensor]],
        outside: Mapping[str, torch.Tensor],
    ) -> None:
        """`outside` are the tensors that it reads and does not own."""
        self._module, self._reads, self._state, self._outside = module, reads, state, outside
        self.lock = lock()
        self._running = 0
        self.forget()

    def forget(self) -> None:
        """Take the model as it is, and let go of its tensors."""
        self._records: list[ContainerRecord] = []
        self._check: QuickCheck | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._versions: list[Any] = []
        self._assigned: dict[str, tuple[ContainerRecord, Any]] = {}
        self.written: str | None = None
        """A tensor whose old values are gone."""

    @contextlib.contextmanager
    def running(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Around a call of the model itself. `on_change` is called under `lock`."""
        with self.lock:
            if not self._running:
                self._accept_others()
            self._running += 1
            raw = RawWrites({**self._outside, **self._tensors}) if self._may_write_raw else None
        try:
            with raw or contextlib.nullcontext():
                yield
        finally:
            written = raw.written() if raw else None
            with self.lock:
                self._running -= 1
                self.written = self.written or written
                if self._note_changes() or written:
                    on_change()

    @functools.cached_property
    def _may_write_raw(self) -> bool:
        return may_write_raw(self._module)

    def references(self) -> list[Any]:
        """The containers in which it holds parts of the model."""
        return [self._tensors, *map(vars, [*self._records, *filter(None, [self._check])])]

    def assignments(self) -> dict[str, Any]:
        """Each place that now has another value than at first, with that value."""
        with self.lock:
            if not self._running and self._assigned:
                self._accept_others()
            now = {path: one.seen.get(key, MISSING) for path, (one, key) in self._assigned.items()}
            return {
                path: now[path]
                for path, (one, key) in self._assigned.items()
                if not same(now[path], one.baseline.get(key, MISSING))
            }

    def undo_in(self, twin: nn.Module) -> bool:
        """Give a copy of the model the first values. Returns whether that could be done."""
        holders = dict(reachable(twin, shared=False))
        with self.lock:
            return all(_undo(holders.get(one.path), one, key) for one, key in self._assigned.values())

    def undo(self, paths: Collection[str]) -> bool:
        """Give the model its first values at `paths`, unless it is running."""
        with self.lock:
            found = [place for path, place in self._assigned.items() if path in paths]
            return not (found and self._running) and all(_undo(one.holder, one, key) for one, key in found)

    def _accept_others(self) -> None:
        if self._check is None or not self._check.passes():
            for record in self._records:
                for key in record.look():
                    if record.path_of(key) not in self._assigned:
                        record.accept(key)
            self._search()
        self._versions = self._memory_versions()

    def _search(self) -> None:
        kept = {id(record.holder): record for record, _ in self._assigned.values()}
        state, self._tensors = set(map(storage, self._state())), {}
        for path, found in reachable(self._module, shared=False):
            if isinstance(found, torch.Tensor):
                is_counted = is_dense(found) and not found.is_inference()
                if is_counted and storage(found) not in state and self._reads.has_path(path):
                    self._tensors[path] = found
            elif id(found) not in kept and has_contents(found):
                by_name = path.endswith((".__dict__", "._buffers"))
                if by_name or self._reads.has_path(path):
                    kept[id(found)] = ContainerRecord(
                        path, found, self._reads.__contains__ if by_name else None
                    )
        self._records = list(kept.values())
        self._check = QuickCheck(self._records, ())
        self._versions = self._memory_versions()

    def _memory_versions(self) -> list[tuple[int, int]]:
        """They change with any write, except those that `RawWrites` finds."""
        tensors = self._tensors.values()
        return list(zip(map(_VERSION, tensors), map(data_address, tensors), strict=True))

    def _note_changes(self) -> bool:
        differ = map(operator.ne, self._memory_versions(), self._versions)
        written = next(itertools.compress(self._tensors, differ), None)
        self.written, changed = self.written or written, written is not None
        if self._check is not None and not self._check.passes():
            for record in (one for one in self._records if not one.is_untouched()):
                for key in record.look():
                    old, new = record.baseline.get(key, MISSING), record.seen.get(key, MISSING)
                    if not is_output_hook(old, new):
                        self._assigned[record.path_of(key)], changed = (record, key), True
                    else:
                        record.accept(key)
            self._search()
        return changed


def _undo(holder: Any, record: ContainerRecord, key: Any) -> bool:
    if isinstance(holder, list):
        holder[:] = record.baseline.values()
    elif isinstance(holder, dict) and key in record.baseline:
        holder[key] = record.baseline[key]
    elif isinstance(holder, dict):
        holder.pop(key, None)
    return isinstance(holder, list | dict)
