"""What a graph does besides computing its results, found by running it on copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from porosx.calls.structure import map_tensors
from porosx.ir.aliasing import as_bytes
from porosx.process import preserved_generators

DEVICE_TYPES = ("cpu", "cuda")


class GraphEffects(NamedTuple):
    written: frozenset[int]
    """The positions of the arguments that it writes to."""
    random: bool
    switches_grad_mode: bool
    differentiable: tuple[bool, ...]
    """For each result, whether it needs a gradient."""
    aliases: tuple[tuple[int, int], ...]
    """Each result that shares memory with an earlier value, and that value, counting the arguments first."""


def observe(function: Callable[..., Any], args: Sequence[Any]) -> GraphEffects:
    """Leaves the arguments, the random generators and the grad mode as they were."""
    gpus = list({arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda})
    grad = torch.is_grad_enabled()
    # Tensors that are made in inference mode do not count their versions.
    with torch.inference_mode(False), torch.set_grad_enabled(grad), preserved_generators():
        copies = map_tensors(torch.clone, list(args))
        versions = {i: copy._version for i, copy in enumerate(copies) if isinstance(copy, torch.Tensor)}
        generators = _generators(gpus)
        results = function(*copies)
        return GraphEffects(
            frozenset(
                index
                for index, version in versions.items()
                if copies[index]._version != version or not _same_bits(copies[index], args[index])
            ),
            _generators(gpus) != generators,
            torch.is_grad_enabled() != grad,
            tuple(isinstance(result, torch.Tensor) and result.requires_grad for result in results),
            _aliases([*copies, *results], first=len(copies)),
        )


def _same_bits(copy: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Batch norm updates its statistics without counting a version. Bits, since NaN must equal itself."""
    return torch.equal(copy, tensor) or torch.equal(as_bytes(copy.detach()), as_bytes(tensor.detach()))


def _generators(gpus: Sequence[torch.device]) -> list[bytes]:
    return [
        state.numpy().tobytes() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus))
    ]


def _aliases(values: Sequence[Any], first: int) -> tuple[tuple[int, int], ...]:
    owners: dict[int, int] = {}
    for index, value in (dense := [(i, v) for i, v in enumerate(values) if _has_memory(v)]):
        owners.setdefault(value.untyped_storage().data_ptr(), index)
    pairs = ((index, owners[value.untyped_storage().data_ptr()]) for index, value in dense)
    return tuple((index, owner) for index, owner in pairs if index >= first and owner != index)


def _has_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel() > 0


def autocast_state() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in DEVICE_TYPES if torch.is_autocast_enabled(kind)}
