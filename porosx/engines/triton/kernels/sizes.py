"""Kernels for dynamic shapes. They read their sizes from a table in GPU memory, and so stay the same launch.

A grid may then be larger than a shape needs, since its surplus programs leave at once.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

import torch
import triton.language as tl

from porosx.engines.triton.kernels.common import Pointer, kernel
from porosx.engines.triton.kernels.generated import jit, size_loads
from porosx.engines.triton.recorder import Descriptor, Launch, Recorder
from porosx.engines.triton.symbolic import RangeEnv, source_of, varies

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
def _write_sizes(table: Pointer, terms: Terms, hopper: tl.constexpr) -> None:
    for index in tl.static_range(len(terms)):
        tl.store(table + index, terms[index])


def read_sizes_from_table(recorder: Recorder, env: RangeEnv) -> None:
    """Wrap each launch so that it reads the table, and put the launch that writes it before all else."""
    work = [_wrapped(one, env) if isinstance(one, Launch) else one for one in recorder.work]
    recorder.work = []
    recorder.launch(_write_sizes, 1, env.table, [*map(env.number, env.terms), 0], warps=1)
    recorder.work += work


def _wrapped(launch: Launch, env: RangeEnv) -> Launch:
    given: list[Any] = []

    def passed(arg: Any) -> str:
        if isinstance(arg, torch.SymInt):
            return source_of(arg)
        if type(arg) is list:  # Generated functions find the table after their operands.
            return f"({''.join(f'{passed(one)}, ' for one in arg)}sizes, )"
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
    wrapper = jit(launch.kernel.fn.__name__, source, inner=launch.kernel)
    return dataclasses.replace(launch, kernel=wrapper, args=(*given, env.table, launch.args[-1]))
