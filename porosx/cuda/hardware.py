"""What a GPU and its driver have."""

from __future__ import annotations

import ctypes
import functools

import torch

from porosx.cuda import driver

Capability = tuple[int, int]
CudaVersion = tuple[int, int]
_DRIVER_RELEASES = {(12, 0): 525, (12, 3): 545, (13, 0): 580}


def capability(device: torch.device) -> Capability | None:
    """The compute capability, or None without a GPU, as when `explain` predicts for one."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(device)


def has_tf32(card: Capability | None) -> bool:
    """TF32 came with Ampere. An unknown card is taken to be a recent one."""
    return card is None or card >= (8, 0)


@functools.cache
def driver_version() -> CudaVersion:
    """The latest CUDA that the driver supports. Raises `EngineError` if there is no driver."""
    version = ctypes.c_int()
    driver.call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def old_driver(found: CudaVersion, needed: CudaVersion, what: str) -> str | None:
    """Why a driver for CUDA `found` is too old for `what`, or None."""
    if found >= needed:
        return None
    release = f" (release {_DRIVER_RELEASES[needed]})" if needed in _DRIVER_RELEASES else ""
    return (
        f"the NVIDIA driver is for CUDA {found[0]}.{found[1]}, "
        f"and {what} needs one for CUDA {needed[0]}.{needed[1]}{release} or later"
    )


def graph_limit(found: CudaVersion) -> str | None:
    """Why a driver cannot record porosx's CUDA graphs, which use the calls for edges with data."""
    return old_driver(found, (12, 3), "recording CUDA graphs")
