"""Records of what a model's containers and tensors held when it was compiled, and a quick check of them."""

from __future__ import annotations

import collections
import itertools
import operator
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

import numpy as np
import torch

from porosx.capture.objects import MISSING, join, references
from porosx.capture.state import is_dense, same
from porosx.utils.compat import data_address

SEQUENCES = (list, set, collections.deque)
_CHUNK = 1 << 22


class ContainerRecord:
    """A dict, list, set or array, an object's slots, or a ScriptModule's attributes."""

    def __init__(self, path: str, holder: Any, matters: Callable[[Any], bool] | None) -> None:
        self.path, self.holder = path, holder
        self.matters = matters
        """For a table of attributes, which of them count. Elsewhere everything does, and its order."""
        self._read = reader(holder)
        self.baseline = self._read()
        self.seen = dict(self.baseline)
        self.changed: set[Any] = set()

    @property
    def is_plain(self) -> bool:
        """Whether its items can be iterated where they are."""
        return isinstance(self.holder, (dict, *SEQUENCES))

    def is_untouched(self) -> bool:
        return _identical(self._read(), self.seen)

    def look(self) -> list[Any]:
        """Bring `seen` up to date. Returns the keys that count and whose values are new."""
        before, now = self.seen, self._read()
        self.seen = now
        keys = [key for key in {**before, **now} if not _is(before.get(key, MISSING), now.get(key, MISSING))]
        if self.matters is not None:
            return list(filter(self.matters, keys))
        self.changed.discard(MISSING)
        if now.keys() == self.baseline.keys() and list(now) != list(self.baseline):
            self.changed.add(MISSING)
        return keys

    def accept(self, key: Any) -> None:
        """Take the value that was seen last as the baseline."""
        self.changed.discard(key)
        if key in self.seen:
            self.baseline[key] = self.seen[key]
        else:
            self.baseline.pop(key, None)

    def path_of(self, key: Any) -> str:
        if key is MISSING or not isinstance(self.holder, dict):
            return f"{self.path}.{key}" if isinstance(key, str) else self.path
        return join(self.path, f"[{key!r}]")


def has_contents(value: Any) -> bool:
    """Whether something directly in it can be replaced."""
    if isinstance(value, (dict, *SEQUENCES, np.ndarray, torch.jit.ScriptModule)):
        return True
    return any(ref.assign for ref in references(value, shared=False))


def reader(holder: Any) -> Callable[[], dict[Any, Any]]:
    """A function that gives what is directly in `holder` now, by key."""
    if isinstance(holder, dict):
        return lambda: dict(dict.items(holder))
    if isinstance(holder, (*SEQUENCES, tuple, frozenset)):
        return lambda: dict(enumerate(holder))
    if isinstance(holder, np.ndarray):
        return lambda: {0: holder.copy()}
    if isinstance(holder, torch.jit.ScriptModule):
        labels = (ref.label[1:] for ref in references(holder, shared=False) if ref.assign)
        names, read = [name for name in labels if "." not in name], holder._c.getattr
        return lambda: {**{name: read(name) for name in names}, **dict(holder._modules.items())}
    return lambda: {ref.label[1:]: ref.value for ref in references(holder, shared=False) if ref.assign}


def _is(a: Any, b: Any) -> bool:
    """Identity, for values that may be made anew on each read, as TorchScript's are."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, torch.Tensor | dict | list | set):
        return False
    return len(a) == len(b) and all(map(_is, a, b)) if isinstance(a, tuple) else same(a, b)


def _identical(now: Any, seen: Any) -> bool:
    if isinstance(now, dict) and isinstance(seen, dict):
        return list(now) == list(seen) and all(map(_identical, now.values(), seen.values()))
    if isinstance(now, list | tuple) and type(now) is type(seen):
        return len(now) == len(seen) and all(map(_identical, now, seen))
    return _is(now, seen)


class PropertyRecord:
    """What an object has in no container, such as its class, which `child.__class__ = ...` replaces."""

    def __init__(self, path: str, instance: Any, read: Callable[[Any], Any]) -> None:
        self.path, self.instance, self.read = path, instance, read
        self.baseline = self.seen = read(instance)


class TensorRecord:
    """A checksum of a tensor, and a dirty bit that says when to compute it again.

    The version counter misses a write through `.data` or NumPy. The copy-on-write flag does not: torch clears
    it whenever it gives out the memory for writing. With no other owner left, that copies nothing.
    While the caller may hold an array of that memory, no bit can tell, and only the checksum does.
    """

    def __init__(self, path: str, tensor: torch.Tensor, in_array: bool = False) -> None:
        self.path, self.tensor = path, tensor
        self.baseline = checksum(tensor)
        self.changed = False
        self.armed = False
        self._memory = self.alias = tensor.detach()  # A CUDA graph may have the address of the first.
        self._address = _address(tensor)
        self._version = _version(tensor)
        # `alias` is to be another tensor. If the model has an array of it, any user may be that.
        self._users = storage_users(tensor) + 1 if is_dense(tensor) and not in_array else 0
        self._exported: tuple[Any, ...] | None = None
        """The last checksum, while there may be such an array."""

    def is_untouched(self) -> bool:
        tensor = self.tensor
        if self.armed:
            return cast(Any, torch._C)._is_cow_tensor(tensor) and tensor.is_set_to(self.alias)
        if self._exported is not None and not (self._is_exported() and checksum(tensor) == self._exported):
            return False
        in_place = not is_dense(tensor) or not tensor.numel() or tensor.is_set_to(self.alias)
        return in_place and self._version == _version(tensor)

    def compare(self) -> None:
        # On a CPU the programs read the first memory, whatever the tensor has been set to since.
        moved = is_dense(self.tensor) and not self.tensor.is_set_to(self._memory)
        self.changed = any(checksum(one) != self.baseline for one in [self.tensor, *[self._memory] * moved])
        self.changed |= _address(self._memory) != self._address  # `share_memory_` frees what engines read.

    def arm(self) -> None:
        self.disarm()
        self._exported = checksum(self.tensor) if self._is_exported() else None
        if is_dense(self.tensor) and self.tensor.numel() and self._exported is None:
            try:
                torch._lazy_clone(self.alias)
                self.armed = cast(Any, torch._C)._is_cow_tensor(self.tensor)
            except (RuntimeError, AttributeError):  # The memory is not torch's own. The version has to do.
                pass

    def accept_users(self) -> None:
        """Take the tensors that view its memory now for no arrays, unless one is known to be."""
        if self._exported is None and self._users:
            self._users = storage_users(self.tensor)

    def _is_exported(self) -> bool:
        """`numpy()` fixes the size of a storage, and the array keeps a tensor that views it."""
        tensor = self.tensor
        is_fixed = is_dense(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()
        return is_fixed and storage_users(tensor) > self._users

    def disarm(self) -> None:
        self.armed, self.alias, self._version = False, self.tensor.detach(), _version(self.tensor)


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors view its memory."""

    def count(one: torch.Tensor) -> int:
        memory = one.untyped_storage()
        return int(torch._C._storage_Use_Count(memory._cdata))

    return count(tensor) - count(torch.empty(1, device="cpu")) + 1 if tensor.layout == torch.strided else 0


def _address(tensor: torch.Tensor) -> int:
    return data_address(tensor) if is_dense(tensor) else 0


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def checksum(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not is_dense(tensor):
        return id(tensor), _version(tensor), tensor.dtype, tensor.device
    crc = 0
    for chunk in tensor.detach().reshape(-1).split(_CHUNK) if tensor.numel() else ():
        host = torch.empty(len(chunk), dtype=chunk.dtype, device="cpu").copy_(chunk)
        crc = zlib.crc32(host.view(torch.uint8).numpy().data, crc)
    return tensor.shape, tensor.dtype, tensor.device, crc


class QuickCheck:
    """Whether any of some records has been touched. Its loops run in C, since it comes before each call."""

    def __init__(
        self,
        containers: Collection[ContainerRecord],
        tensors: Collection[Any],
        properties: Collection[PropertyRecord] = (),
    ) -> None:
        plain = [one for one in containers if one.is_plain]
        self._holders = [one.holder for one in plain]
        self._lengths = [len(one.seen) for one in plain]
        self._views: list[Iterable[Any]] = []
        self._items: list[Any] = []
        for one in (one for one in plain if one.seen):
            is_dict = isinstance(one.holder, dict)
            self._views.append(dict.values(one.holder) if is_dict else one.holder)
            self._items += one.seen.values()
            if is_dict and one.matters is None:
                self._views.append(dict.keys(one.holder))
                self._items += one.seen
        self._instances = [one.instance for one in properties]
        self._readers = [one.read for one in properties]
        self._properties = [one.seen for one in properties]
        self._tensors = [one.tensor for one in tensors if one.armed]
        self._aliases = [one.alias for one in tensors if one.armed]
        self._others = [one.is_untouched for one in containers if not one.is_plain]
        self._others += [one.is_untouched for one in tensors if not one.armed]

    def passes(self) -> bool:
        if self._holders and not (
            list(map(len, self._holders)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._items))
        ):
            return False
        if self._instances and list(map(operator.call, self._readers, self._instances)) != self._properties:
            return False
        if self._tensors and not (
            all(map(cast(Any, torch._C)._is_cow_tensor, self._tensors))
            and all(map(torch.Tensor.is_set_to, self._tensors, self._aliases))
        ):
            return False
        return not self._others or all(is_untouched() for is_untouched in self._others)
