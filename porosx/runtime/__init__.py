"""Serving: guard each call, lease a slot, and replay CUDA graphs."""

import contextlib
from typing import TypeVar

_Module = TypeVar("_Module")


def enable_cudagraphs(compiled_module: _Module) -> contextlib.AbstractContextManager[_Module]:
    """For scripts written for Torch-TensorRT. CUDA graphs are on unless `use_cuda_graph` is off."""
    return contextlib.nullcontext(compiled_module)
