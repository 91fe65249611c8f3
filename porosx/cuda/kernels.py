"""Load and launch compiled kernels through the driver."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch

from porosx.cuda import driver

_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_PREFER_SHARED = 1  # CUfunc_cache
_UNSIGNED = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by the bytes of an element
_L2_PROMOTION_128 = 2
_MAP_BYTES = 128


@functools.cache
def load(index: int, cubin: bytes, name: str, shared_bytes: int) -> ctypes.c_void_p:
    """A kernel on one GPU. It is never unloaded, since a CUDA graph may still refer to it."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.device(index), driver.gpu_setup:
        driver.call("cuModuleLoadData", ctypes.byref(module), cubin)
        driver.call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            driver.call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
    return function


class TensorMap:
    """The descriptor by which TMA moves boxes of a tensor. Elements outside it read as zero."""

    def __init__(
        self,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        itemsize: int,
        box: Sequence[int],
        swizzle: int,
    ) -> None:
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.address = ctypes.addressof(self._memory) // _MAP_BYTES * _MAP_BYTES + _MAP_BYTES
        rank = len(shape)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        sizes, steps = wide(*shape[::-1]), wide(*(stride * itemsize for stride in strides[-2::-1]))
        layout = (rank, ctypes.c_void_p(address), sizes, steps, narrow(*box[::-1]), narrow(*[1] * rank))
        target, modes = ctypes.c_void_p(self.address), (0, swizzle, _L2_PROMOTION_128, 0)
        driver.call("cuTensorMapEncodeTiled", target, _UNSIGNED[itemsize], *layout, *modes)


class BoundKernel:
    """A kernel with its grid and arguments, for one thread at a time. `overlap` is dependent launch."""

    def __init__(
        self,
        function: ctypes.c_void_p,
        blocks: int,
        threads: int,
        shared_bytes: int,
        overlap: bool,
        arguments: Sequence[int | TensorMap],
    ) -> None:
        # The driver reads as many bytes as each parameter has, and the low ones come first.
        self._maps = [one for one in arguments if isinstance(one, TensorMap)]
        numbers = [0 if isinstance(one, TensorMap) else one for one in arguments]
        self.numbers = (ctypes.c_int64 * len(numbers))(*numbers)
        """The arguments, which may be changed between launches."""
        places = (
            one.address if isinstance(one, TensorMap) else ctypes.addressof(self.numbers) + 8 * index
            for index, one in enumerate(arguments)
        )
        self._function, self._arguments = function, (ctypes.c_void_p * len(arguments))(*places)
        self._config = config = driver.struct("CUlaunchConfig")
        config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if overlap:
            config.attrs, config.numAttrs = [_dependent_launch()], 1

    def __call__(self, stream: int, blocks: int = 0) -> None:
        if blocks:
            self._config.gridDimX = blocks
        self._config.hStream = stream
        driver.call("cuLaunchKernelEx", driver.address(self._config), self._function, self._arguments, None)


@functools.cache
def _dependent_launch() -> Any:
    attribute, kinds = (
        driver.struct("CUlaunchAttribute"),
        importlib.import_module("cuda.bindings.driver").CUlaunchAttributeID,
    )
    attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
