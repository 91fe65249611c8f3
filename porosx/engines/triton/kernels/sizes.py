"""Kernels for dynamic shapes. They read their sizes from a table in GPU memory, and so stay the same launch.

A grid may then be larger than a shape needs, since its surplus programs leave at once. The table also has
the addresses of the caller's tensors, where those are not copied.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import Pointer, kernel
from porosx.engines.triton.kernels.generated import jit, size_loads
from porosx.engines.triton.recorder import Descriptor, Launch, Recorder
from porosx.engines.triton.symbolic import MAX_TERMS, RangeEnv, source_of, varies
from porosx.ir.aliasing import storage

Terms: TypeAlias = tl.tuple
"""Numbers that are given anew for each shape."""
_TEMPLATE = """
def {{name}}({parameters}, sizes, hopper: tl.constexpr):
    {loads}
    if tl.program_id(0) >= {programs}:
        return
    inner({arguments}, hopper)
"""


@kernel
def _write_sizes(
    table: Pointer, terms: Terms, count: tl.constexpr, addresses: tl.constexpr, hopper: tl.constexpr
) -> None:
    """After `count` sizes come the two halves of each address."""
    for index in tl.static_range(count):
        tl.store(table + index, terms[index])
    for half in tl.static_range(len(terms) - count):
        tl.store(table + (addresses + half // 2 * 4 + half % 2), terms[count + half])


@triton.jit
def _address(slot: Pointer, dtype: tl.constexpr) -> Pointer:
    address = tl.load(slot.to(tl.pointer_type(tl.int64)), cache_modifier=".cg")
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


def read_sizes_from_table(recorder: Recorder, env: RangeEnv, addressed: Sequence[int]) -> None:
    """Wrap each launch so that it reads the table, and put the launch that writes it before all else.

    `addressed` has the storages whose addresses are in the table too.
    """
    slots = {key: env.table[MAX_TERMS + 4 * place :] for place, key in enumerate(addressed)}
    work = [_wrapped(one, env, slots) if isinstance(one, Launch) else one for one in recorder.work]
    recorder.work, terms = [], [*map(env.number, env.terms), 0]
    recorder.launch(
        _write_sizes, 1, env.table, [*terms, *[0, 0] * len(slots)], len(terms), MAX_TERMS, warps=1
    )
    recorder.work += work


def _wrapped(launch: Launch, env: RangeEnv, slots: dict[int, torch.Tensor]) -> Launch:
    given: list[Any] = []

    def passed(arg: Any) -> str:
        if isinstance(arg, torch.SymInt):
            return source_of(arg)
        if type(arg) is list:  # Generated functions find the table after their operands.
            return f"({''.join(f'{passed(one)}, ' for one in arg)}sizes, )"
        if isinstance(arg, torch.Tensor) and storage(arg) in slots:
            dtype = str(arg.dtype).replace("torch", "tl").replace("bool", "uint8")
            return f"address({passed(slots[storage(arg)])}, {dtype}) + {source_of(arg.storage_offset())}"
        if isinstance(arg, torch.Tensor) and varies(arg.storage_offset()):
            return f"{passed(arg.as_strided([], [], 0))} + {source_of(arg.storage_offset())}"
        given.append(arg)
        return f"a{len(given) - 1}"

    arguments, programs = ", ".join(map(passed, launch.args[:-1])), source_of(launch.programs)
    kinds = ("" if isinstance(one, torch.Tensor | Descriptor) else ": tl.constexpr" for one in given)
    source = _TEMPLATE.format(
        parameters=", ".join(f"a{index}{kind}" for index, kind in enumerate(kinds)),
        loads="\n    ".join(size_loads(f"{programs} {arguments}", "sizes", early=True)),
        programs=programs,
        arguments=arguments,
    )
    wrapper = jit(launch.kernel.fn.__name__, source, inner=launch.kernel, address=_address)
    return dataclasses.replace(launch, kernel=wrapper, args=(*given, env.table, launch.args[-1]))
