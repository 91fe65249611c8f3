"""Torch's private API, so that a release which lacks a name costs one feature and not `import porosx`.

Every private name that is imported, or read at import, comes from here. Code that is about one private
subsystem (TorchScript's IR, Inductor, torch.onnx's exporter, the CUDA allocator) uses it inside functions.
"""

# ruff: noqa: F401
from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from porosx.errors import PorosError

_optional = suppress(ImportError)
with _optional:
    from torch._dispatch.python import enable_python_dispatcher
with _optional:
    from torch._guards import active_fake_mode
with _optional:
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
with _optional:
    from torch._prims_common import is_contiguous_or_false
with _optional:
    from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
with _optional:
    from torch.fx import _lazy_graph_module as lazy_graphs
    from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
with _optional:
    from torch.jit import _recursive as jit_recursive
with _optional:
    from torch.utils import _pytree as pytree
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
with _optional:
    from torch.utils._python_dispatch import TorchDispatchMode
with _optional:
    from torch.utils._sympy.functions import FloorDiv
with _optional:
    from torch.utils._sympy.interp import sympy_interp
with _optional:
    from torch.utils._sympy.numbers import int_oo
with _optional:
    from torch.utils._sympy.printers import PythonPrinter
with _optional:
    from torch.utils._sympy.reference import PythonReferenceAnalysis
with _optional:
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy


def __getattr__(name: str) -> Any:
    """A name that did not import is a class that can be subclassed and tested for, and raises when used."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise PorosError(
            f"torch {torch.__version__} lacks {name}, which porosx needs here; try torch 2.11 to 2.14"
        )

    return type(name, (Exception,), {"__new__": refuse})


def _find(path: str, otherwise: Callable[..., Any] | None = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise or __getattr__(f"torch.{path}")


DisableAutocast = _find("_C._DisableAutocast")
DisablePythonDispatcher = _find("_C._DisablePythonDispatcher")
DisableTorchDispatch = _find("_C._DisableTorchDispatch")
DisableTorchFunction = _find("_C.DisableTorchFunction")
allows_numbers = _find("_C._should_allow_numbers_as_tensors", lambda name: True)
data_address = _find("_C._data_address", torch.Tensor.data_ptr)  # It leaves copy-on-write memory shared.
disable_current_modes = _find("utils._python_dispatch._disable_current_modes")
disabled_torch_dispatch = _find("_C._disabled_torch_dispatch_impl")
disabled_torch_function = _find("_C._disabled_torch_function_impl")
dispatch_mode_count = _find("_C._len_torch_dispatch_stack", lambda: 0)
enter_autocast = _find("amp._enter_autocast")
exit_autocast = _find("amp._exit_autocast")
GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_forward_{kind}", {}) for kind in ("pre_hooks", "hooks")
]
IncompatibleKeys = _find("nn.modules.module._IncompatibleKeys")
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled")
is_cow_tensor = _find("_C._is_cow_tensor")
lazy_clone = _find("_lazy_clone")
set_grad_enabled = _find("_C._set_grad_enabled")
storage_use_count = _find("_C._storage_Use_Count")
SYM_MATH = {
    name: _find(f"_sym_{name}")
    for name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "log2")
}
sym_sqrt = SYM_MATH["sqrt"]

# Every call on a GPU uses these, so they skip torch's wrappers and dispatcher where they can.
current_device = _find("_C._cuda_getDevice", torch.cuda.current_device)
is_capturing = _find("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
raw_stream = _find("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
empty_strided_cuda = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# Every call asks these.
in_function_mode = _find("_C._is_torch_function_mode_enabled", lambda: True)
in_functorch_transform = _find("_C._are_functorch_transforms_active", lambda: False)
is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's one test, in C++, of as many distinct tensors: all but their data must be as in these.

    A nested tensor would make it abort the process.
    """
    try:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (PorosError, TypeError):
        return lambda *tensors: False


def is_proxy_tracing() -> bool:
    """Whether this thread runs under `make_fx`, on which `torch.export` and ONNX export are built."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def size_oblivious() -> AbstractContextManager[Any]:
    """Outside, a dynamic size whose example is 1 is taken to broadcast."""
    return _find("fx.experimental._config.patch")(backed_size_oblivious=True)
