"""Compile launches to cubins, ahead of time and side by side. It needs no GPU."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from triton.compiler import ASTSource

from porosx.engines.triton.executor import ALIGNMENT
from porosx.engines.triton.plan import Kernel, Target
from porosx.engines.triton.pool import SIZE, pool
from porosx.engines.triton.recorder import Descriptor, Launch
from porosx.engines.triton.worker import WARP
from porosx.process import awaited

_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "u8",
}


def run_time_arguments(launch: Launch) -> list[Any]:
    """The tensors, descriptors and sizes that are left once the kernel is compiled."""
    kinds = zip(launch.args, _types(launch).values(), strict=True)
    return [
        one for arg, kind in kinds if kind != "constexpr" for one in (arg if type(arg) is list else [arg])
    ]


@functools.lru_cache(maxsize=4096)
def _parameters(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _types(launch: Launch) -> dict[str, Any]:
    def kind(arg: Any, annotation: str) -> Any:
        if isinstance(arg, torch.Tensor):
            return f"*{_TYPES[arg.dtype]}"
        if isinstance(arg, Descriptor):
            return f"tensordesc<{_TYPES[arg.tensor.dtype]}{list(arg.block)}>"
        if isinstance(arg, list):
            return tuple(kind(one, annotation) for one in arg)
        is_size = launch.generic and annotation == "Size"
        return "i32" if is_size or annotation == "Terms" else "constexpr"

    pairs = zip(_parameters(launch.kernel.fn), launch.args, strict=True)
    return {parameter.name: kind(arg, parameter.annotation) for parameter, arg in pairs}


def _specialise(launch: Launch) -> tuple[dict[str, Any], dict[Any, Any], dict[Any, Any]]:
    """The types of a launch's arguments, the values of its constants, and which pointers are aligned."""
    types, constants, attributes = _types(launch), {}, {}
    for index, (arg, kind) in enumerate(zip(launch.args, types.values(), strict=True)):
        if kind == "constexpr":
            constants[index,] = arg
        items = {(index, n): one for n, one in enumerate(arg)} if isinstance(arg, list) else {(index,): arg}
        for path, one in items.items():
            if isinstance(one, torch.Tensor) and not one.storage_offset() * one.itemsize % ALIGNMENT:
                attributes[path] = [["tt.divisibility", ALIGNMENT]]
    return types, constants, attributes


def digest_of(launch: Launch) -> str:
    """Equal, in any process, for launches that compile to the same kernel for one target."""
    return f"{ASTSource(launch.kernel, *_specialise(launch)).hash()[:32]}-{launch.warps}-{launch.stages}"


class KernelCompiler:
    def __init__(self, target: Target, known: Iterable[Kernel] = ()) -> None:
        self._target = target
        self._compiled: dict[str, Kernel | str] = {kernel.digest: kernel for kernel in known}

    def compile(self, launches: Iterable[Launch]) -> dict[Launch, Kernel | str]:
        """Each launch's kernel, or why it has none on this target."""
        keys = {one: digest_of(one) for one in launches}
        new = {key: one for one, key in keys.items() if key not in self._compiled}
        if new:
            awaited(lambda: self._compile_all(new))
        return {one: self._compiled[key] for one, key in keys.items()}

    def _compile_all(self, new: dict[str, Launch]) -> None:
        new = dict(sorted(new.items(), key=lambda one: -len(one[1].args)))  # Likely the slowest first.
        with ThreadPoolExecutor(SIZE) as threads:
            self._compiled.update(zip(new, threads.map(self._compile, new.values()), strict=True))

    def _compile(self, launch: Launch) -> Kernel | str:
        target, name = self._target, launch.kernel.fn.__name__
        options = {"num_warps": launch.warps, "num_stages": launch.stages, "launch_pdl": target.is_hopper}
        # Its checks are dropped later, and take a third of the front end.
        options["sanitize_overflow"] = False
        about = pool.get().compile_kernel((launch.kernel, *_specialise(launch)), target.capability, options)
        if isinstance(about, str):  # Another candidate may suit this release of Triton.
            return f"Triton cannot compile {name}: {about}"
        shared = about["shared"]
        if shared > target.shared_bytes or about["global_scratch_size"] or about.get("tmem_size", 0) > 512:
            return f"{name} does not fit in a block of this GPU ({shared} bytes of shared memory)"
        boxes = [(one["block_size"], one["swizzle"]) for one in about["tensordesc_meta"] or ()]
        threads, digest = about["num_warps"] * WARP, digest_of(launch)
        return Kernel(about["name"], about["cubin"], threads, shared, about["parameters"], boxes, digest)
