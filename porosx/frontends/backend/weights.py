"""Tell whether weights still hold the values that were built into an engine.

Version counters miss writes through `.data` or NumPy, and the statistics that batch norm updates. So host
memory is hashed on every call. GPU memory is hashed once and made copy-on-write, with no other owner. PyTorch
ends that state, in place, whenever it hands out a pointer to write through, and the host can ask for it.
Version counters back that up, in case a kernel writes through a pointer that it took as const.
"""

from __future__ import annotations

import ctypes
import gc
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from porosx.cuda.driver import gpu_setup
from porosx.errors import warn
from porosx.frontends.backend.foreach import writes_are_seen
from porosx.ir.digests import on_device
from porosx.process import lock
from porosx.utils.compat import is_cow_tensor, lazy_clone, storage_use_count

_WATCHED = ("cuda",)
_DIGEST = "_porosx_digest"
"""On a storage, so that every graph sees it. It holds for as long as the storage is copy-on-write, and is
kept under the `_version_of` each tensor that was hashed."""

_hashing = lock()
_users_graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


class Fingerprint(NamedTuple):
    """Equal for tensors of equal bits, given their shapes and strides."""

    digests: tuple[bytes, ...]
    offsets: tuple[int | torch.SymInt, ...]


def fingerprint(weights: Sequence[torch.Tensor]) -> Fingerprint:
    """It reads GPU memory, and waits for that, only where something may have written since it last did."""
    offsets = tuple(map(torch.Tensor.storage_offset, weights))
    if all(map(is_cow_tensor, weights)):
        try:
            digests = tuple([getattr(one.untyped_storage(), _DIGEST)[_version_of(one)] for one in weights])
            return Fingerprint(digests, offsets)
        except (AttributeError, KeyError):
            pass
    watched = [weight for weight in weights if weight.device.type in _WATCHED]
    found = _watch(watched) if watched else {}
    digests = tuple(found.get(one.untyped_storage()) or _hash_on_host(one) for one in weights)
    return Fingerprint(digests, offsets)


def _version_of(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version


def _hash_on_host(tensor: torch.Tensor) -> bytes:
    dense = tensor.cpu().contiguous()
    return xxhash.xxh3_128_digest((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _watch(weights: Sequence[torch.Tensor]) -> dict[torch.UntypedStorage, bytes]:
    holders: dict[torch.UntypedStorage, list[torch.Tensor]] = defaultdict(list)
    for weight in weights:
        holders[weight.untyped_storage()].append(weight)
    with _hashing:
        seen = all(writes_are_seen(storage.device) for storage in holders)
        versions = {storage: list(map(_version_of, some)) for storage, some in holders.items()}
        kept: dict[torch.UntypedStorage, dict[tuple[int, int], bytes]] = {
            s: vars(s).get(_DIGEST, {}) if is_cow_tensor(some[0]) else {} for s, some in holders.items()
        }
        known = {s: kept[s][some[0]] for s, some in versions.items() if kept[s].keys() >= set(some)}
        unknown = [storage for storage in holders if storage not in known]
        for storage in unknown:
            vars(storage).pop(_DIGEST, None)
        private = [storage for storage in unknown if seen and _is_private(holders[storage])]
        in_graph = private and _user_has_cuda_graphs()
        marked = [] if in_graph else [storage for storage in private if _mark(holders[storage][0])]
        for device in {storage.device for storage in marked if storage.device.type == "cuda"}:
            with gpu_setup:
                torch.cuda.synchronize(device)  # Another stream may still be writing.
        found = known | _hash_on_device(unknown)
        for storage in marked:
            digest = found[storage]
            others = [version for version, old in kept[storage].items() if old == digest]
            setattr(storage, _DIGEST, dict.fromkeys([*others, *versions[storage]], digest))
    if len(marked) < len(unknown):
        cause = (
            "a torch.cuda.CUDAGraph exists, whose replays could write to them unseen"
            if in_graph
            else "their memory is also held by a state_dict(), a DLPack array or another process"
        )
        cause = cause if seen else "this release of PyTorch lets optimisers write to them unseen"
        warn(f"each call compares the weights with those that were compiled, and waits for that: {cause}")
    return found


def _is_private(weights: Sequence[torch.Tensor]) -> bool:
    """Whether their one storage has no other holder, which might have a pointer to it already."""
    holders = (one for weight in weights for one in (weight, weight._base) if one is not None)
    tensors: dict[int, Any] = {one._cdata: one for one in holders}
    # A view that autograd has saved refers to its base, and cannot have been exported.
    expected = sum(one._use_count() if one.requires_grad else 1 for one in tensors.values())
    return bool(storage_use_count(weights[0].untyped_storage()._cdata) <= expected + 1)


def _mark(weight: torch.Tensor) -> bool:
    try:
        lazy_clone(weight.detach())
    except RuntimeError:  # Its memory is not PyTorch's alone.
        return False
    return True


def _user_has_cuda_graphs() -> bool:
    """A replay writes through the pointers that were taken as it was recorded."""
    if not _users_graphs:
        kind = torch.cuda.CUDAGraph
        _users_graphs.update(one for one in gc.get_referrers(kind) if type(one) is kind)
        if _users_graphs:
            gc.collect()  # They may be garbage.
    return bool(_users_graphs)


def _hash_on_device(storages: Sequence[torch.UntypedStorage]) -> dict[torch.UntypedStorage, bytes]:
    runs = [torch.empty(0, dtype=torch.uint8, device=one.device).set_(one) for one in storages]
    return dict(zip(storages, on_device(runs), strict=True))
