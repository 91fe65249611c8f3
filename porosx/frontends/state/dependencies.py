"""`Dependencies`: the objects of a model whose contents the engines were built from."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from porosx.capture.objects import _ATOMS, MISSING, join, reachable, references
from porosx.capture.python_shell import PythonShell
from porosx.capture.reads import ReadSet
from porosx.capture.records import SEQUENCES, ContainerRecord, reader
from porosx.capture.source import Source
from porosx.frontends.state.scripts import LiveAttributes
from porosx.ir.aliasing import storage
from porosx.runtime.compiled import Compiled
from porosx.storage.writer import has_script_original, unwrap

_ALWAYS_READ = frozenset({"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"})


@dataclasses.dataclass(frozen=True)
class AttributeFilter:
    """Which of an object's attributes the engines may depend on."""

    reads: ReadSet | None
    """None stands for every name."""
    named: frozenset[str]
    live: frozenset[str]

    def __call__(self, name: Any) -> bool:
        return name not in self.live and (self.reads is None or name in self.named or name in self.reads)


class Dependency(NamedTuple):
    path: str
    value: Any
    matters: AttributeFilter | None
    """None unless it is a table of attributes."""


class Dependencies:
    """What `forward` can reach by the names that it reads, less what a shell reads anew on each call."""

    def __init__(self, compiled: Compiled, source: Source) -> None:
        model, shell = source.module, compiled.shell
        self._roots = [("self", model)]
        self._scripted = isinstance(model, torch.jit.ScriptModule)
        self._reads = ReadSet.of_script(model) if isinstance(model, torch.jit.ScriptModule) else source.reads
        # The examples run all of a traced graph's code, but not all the branches of a scripted one.
        self._covered = self._scripted or not has_script_original(compiled)
        self.live: LiveAttributes | None = None
        if isinstance(shell, PythonShell):
            paths = {part: path for path, part in model.named_modules(prefix="self")}
            self._roots = [(paths[child.module], child.module) for child in shell._children]
            self._covered = all(child.capture.route == "export" for child in shell._children)
        elif shell is not None:
            self.live = LiveAttributes(model, unwrap(compiled.original))
        self._live: dict[int, list[str]] = {}
        for part, _, name in self.live.places if self.live else ():
            self._live.setdefault(id(part), []).append(name)
        written = [tensor for program in compiled.programs for tensor in program.state]
        self.state = set(map(storage, [*written, *(self.live.state if self.live else ())]))
        """The storages that calls read and write in place. Anyone may write to them."""
        arrays = (one for _, one in reachable(model, shared=False) if isinstance(one, np.ndarray))
        self.in_arrays = set(map(viewed_storage, arrays))
        """The storages that the model also has as NumPy arrays."""
        self.reads_gradients = not self._reads.about_call().names.isdisjoint(("requires_grad", "grad"))
        self._compiled = compiled
        self.found: dict[int, Dependency] = {}
        self.by_storage: dict[int, list[int]] = {}
        self.places: collections.Counter[int] = collections.Counter()
        """How many places hold each tensor."""

    def search(self, records: Mapping[int, ContainerRecord]) -> None:
        """A container that has a record counts with what it held when compiled."""
        self.found, self.by_storage, self.places = {}, {}, collections.Counter()
        for programs in self._compiled.generation.values():  # They are built when first needed.
            self.state.update(storage(tensor) for program in programs for tensor in program.state)
        for path, root in self._roots:
            self.add(path, root, records)

    def add(self, path: str, value: Any, records: Mapping[int, ContainerRecord]) -> None:
        queue = collections.deque([Dependency(path, value, None)])
        while queue:
            one = queue.popleft()
            if isinstance(one.value, torch.Tensor):
                self.places[id(one.value)] += 1
            if isinstance(one.value, _ATOMS) or one.value is MISSING or id(one.value) in self.found:
                continue
            if isinstance(one.value, torch.jit.ScriptModule):
                one = one._replace(matters=self._of_object(one.value, ()))
            self.found[id(one.value)] = one
            if isinstance(one.value, torch.Tensor):
                self.by_storage.setdefault(storage(one.value), []).append(id(one.value))
                table = vars(one.value)
                if self._reads.asks_for_absent_names or any(map(self._reads.spells_out, table)):
                    queue.append(Dependency(f"{one.path}.__dict__", table, self._of_object(one.value, table)))
            else:
                queue.extend(self._inside(one, records.get(id(one.value))))

    def forget(self, tensor: torch.Tensor, memory: int) -> None:
        """`tensor` has left the model, and no longer views the storage `memory`."""
        del self.found[id(tensor)], self.places[id(tensor)]
        self.by_storage[memory].remove(id(tensor))

    def _inside(self, one: Dependency, record: ContainerRecord | None) -> list[Dependency]:
        path, holder, matters = one
        is_table = isinstance(holder, (dict, *SEQUENCES, torch.jit.ScriptModule))
        items = (record.baseline if record else reader(holder)()) if is_table else {}
        inside = []
        for key, value in items.items():
            if not isinstance(value, _ATOMS) and (matters is None or matters(key)):
                label = f".{key}" if isinstance(holder, torch.jit.ScriptModule) else f"[{key!r}]"
                inside.append(Dependency(join(path, label), value, self._of_table(matters, key, value)))
        if type(holder) in (dict, collections.OrderedDict, *SEQUENCES, torch.jit.RecursiveScriptModule):
            return inside
        for label, value, _ in references(holder, shared=False):
            if label == ".__dict__":
                inside.append(Dependency(path + label, value, self._of_object(holder, value)))
            elif not is_table:
                inside.append(Dependency(path + label, value, None))
        return inside

    def _of_object(self, owner: Any, attributes: Iterable[str]) -> AttributeFilter:
        children = owner._modules.keys() if isinstance(owner, nn.Module) else ()
        named = _ALWAYS_READ.union(children, () if self._covered else attributes)
        is_unknown = isinstance(owner, torch.jit.ScriptModule) and not self._scripted  # No Python ran in it.
        live = frozenset(self._live.get(id(owner), ()))
        if "generation_config" in attributes and not self._reads.spells_out("generation_config"):
            live |= {"generation_config"}  # `generate` reads it anew. It only ends as computed names do.
        return AttributeFilter(None if is_unknown else self._reads, named, live)

    def _of_table(self, owners: AttributeFilter | None, name: Any, table: Any) -> AttributeFilter | None:
        """For a module's parameters or buffers, which it may go through without naming them."""
        if owners is None or name not in ("_parameters", "_buffers") or not isinstance(table, dict):
            return None
        by_name = name == "_buffers" and self._covered and "named_buffers" not in self._reads
        return dataclasses.replace(owners, reads=owners.reads if by_name else None)


def viewed_storage(array: Any) -> int | None:
    """That of the tensor which an array views, if it does."""
    while isinstance(array, np.ndarray):
        array = array.base
    return storage(array) if isinstance(array, torch.Tensor) else None
