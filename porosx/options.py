"""`PorosOptions`: every setting of the compiler, checked when it is passed or assigned."""

from __future__ import annotations

import copy
import difflib
import enum
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import torch

from porosx.errors import OptionError
from porosx.utils.compat import OpOverload, OpOverloadPacket

ENGINES = ("auto", "tensorrt", "onnxruntime", "openvino", "inductor", "triton")
FORMATS = ("int8", "int8_weights", "fp8")


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _integer(least: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(f"an integer of at least {least}")
        return int(value)

    return check


def _choice(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        for choice in choices:
            if isinstance(value, str) and value.lower() == choice.lower():
                return choice
        raise ValueError("one of " + ", ".join(map(repr, choices)))

    return check


def _optional(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def optional(value: Any) -> Any:
        try:
            return None if value is None else check(value)
        except ValueError as error:
            raise ValueError(f"None or {error}") from None

    return optional


def _preprocess_mode(value: Any) -> int:
    if type(value) is not int or value not in (0, 1):
        raise ValueError("0 (script) or 1 (trace)")
    return value


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError("a finite number above 0")
    return float(value)


def _share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError("a share from 0 to 1, such as 0.01")
    return float(value)


def is_data(value: Any) -> bool:
    return not isinstance(value, str | bytes) and (
        isinstance(value, Iterable) or hasattr(value, "__getitem__")
    )


def _calls(value: Any) -> Any:
    if not is_data(value):
        raise ValueError("an iterable of calls, such as a list or a DataLoader")
    return value


def _metric(value: Any) -> Any:
    if not callable(value):
        raise ValueError("a function from a module to a number, where higher is better")
    return value


def _folder(value: Any) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("the path of a folder")
    return value


def _ops(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError('a list of ops, such as ["aten::relu"]')
    for op in value:
        parse_op(op)
    return list(value)


def parse_op(op: Any) -> tuple[str, str | None]:
    """An entry of `unsupport_op_list` as its name and, if it singles one out, its overload."""
    if isinstance(op, OpOverload):
        return op._schema.name, op._schema.overload_name
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name, None
    pattern = r"\s*(?:torch\.ops\.)?(?:(\w+)(?:::|\.))?(\w+)(?:\.(\w+))?\s*(\(.*)?"
    match = re.fullmatch(pattern, op, re.DOTALL) if isinstance(op, str) else None
    if match is None:
        raise OptionError(
            f'unsupport_op_list: {op!r} is not an op; write "aten::relu", a schema or torch.ops.aten.relu'
        )
    namespace, name, overload, schema = match.groups()
    namespace = namespace or "aten"
    if namespace != "prim" and not hasattr(getattr(torch.ops, namespace), name):
        known = {full.split(".")[0] for full in torch._C._dispatch_get_all_op_names()}
        hint = _nearest(f"{namespace}::{name}", sorted(known))
        raise OptionError(f"unsupport_op_list: there is no op {namespace}::{name}{hint}")
    if overload is None:
        return f"{namespace}::{name}", "" if schema else None
    return f"{namespace}::{name}", "" if overload == "default" else overload


def _nearest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.3)
    return f"; did you mean {close[0]!r}?" if close else ""


def default_cache_dir() -> str:
    """`$POROSX_CACHE_DIR`, else `porosx` in the user's cache folder."""
    if chosen := os.environ.get("POROSX_CACHE_DIR"):
        return chosen
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return os.path.expanduser(Path(base) / "porosx")


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "device": _optional(_choice("GPU", "CPU")),
    "device_id": _integer(-1),
    "debug": _flag,
    "use_fp16": _flag,
    "use_bf16": _flag,
    "use_nvidia_tf32": _flag,
    "max_workspace_size": _integer(0),
    "is_dynamic": _flag,
    "long_to_int": _flag,
    "unconst_ops_thres": _integer(-1),
    "preprocess_mode": _optional(_preprocess_mode),
    "unsupport_op_list": _ops,
    "engine": _choice(*ENGINES),
    "autotune": _flag,
    "static_optimum": _flag,
    "use_cuda_graph": _flag,
    "verify": _flag,
    "tolerance": _optional(_positive),
    "require_full_compilation": _flag,
    "on_shape_miss": _choice("fallback", "error"),
    "dump_dir": _optional(_folder),
    "cache_dir": _optional(_folder),
    "quantize": _optional(_choice(*FORMATS)),
    "max_metric_drop": _share,
    "calibration": _optional(_calls),
    "metric": _optional(_metric),
}
UNSAVED = ("calibration", "metric")
"""The fields that hold the user's own objects, which are neither copied nor saved."""
FIELDS = tuple(name for name in _CHECKS if name not in UNSAVED)


def _precisions(value: Any) -> dict[str, Any]:
    given = value if isinstance(value, set | frozenset | list | tuple) else [] if value is None else [value]
    # Torch-TensorRT has an enumeration of its own.
    dtypes = {cast(Any, one).to(torch.dtype) if isinstance(one, enum.Enum) else one for one in given}
    if not dtypes <= {torch.float32, torch.float16, torch.bfloat16}:
        raise ValueError("a set of torch.float32, torch.float16 and torch.bfloat16 (quantize has 8 bits)")
    half = torch.float16 in dtypes
    return {"use_fp16": half, "use_bf16": torch.bfloat16 in dtypes and not half}


def _caching(value: Any) -> dict[str, Any]:
    return {} if _flag(value) else {"cache_dir": None}


TORCH_TENSORRT_SETTINGS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "enabled_precisions": _precisions,
    "disable_tf32": lambda value: {"use_nvidia_tf32": not _flag(value)},
    "truncate_long_and_double": lambda value: {"long_to_int": _flag(value)},
    "min_block_size": lambda value: {"unconst_ops_thres": max(_integer(0)(value) - 1, 0)},
    "torch_executed_ops": lambda value: {"unsupport_op_list": [] if value is None else _ops(value)},
    "workspace_size": lambda value: {"max_workspace_size": value} if _integer(0)(value) else {},
    "cache_built_engines": _caching,
    "reuse_cached_engines": _caching,
    "truncate_double": lambda value: {},  # float64 ops stay in PyTorch either way.
}
"""The fields that each stands for."""

_INSTEAD = {
    r"engine_cache_dir|timing_cache_path|custom_engine_cache": "set PorosOptions.cache_dir",
    r"engine_cache_size": "set $POROSX_CACHE_BYTES",
    r"torch_executed_modules|autocast_excluded_\w+": "list their ops in torch_executed_ops",
    r"optimization_level|tiling_\w+|num_avg_timing_iters": "leave it out, or set PorosOptions.autotune",
    r"use_explicit_typing|use_fp32_acc|\w*autocast\w*": "leave it out, and set enabled_precisions alone",
    r"pass_through_build_failures": "set require_full_compilation",
    r"input_signature": "pass the nested inputs as arg_inputs",
    r"assume_dynamic_shape_support": "leave it out, and give a range with porosx.Input",
    r"\w*refit\w*|immutable_weights|strip_engine_weights": "leave it out, and compile again for new weights",
    r"calibrator": "set PorosOptions.quantize, and give the data as PorosOptions.calibration",
    r"dla_\w+|sparse_weights|enable_weight_streaming|\w*capability": "porosx has no such mode",
    r"(version|hardware)_compatible": "leave it out: porosx.load rebuilds what does not fit a machine",
    r"use_python_runtime|offload_module_to_cpu|max_aux_streams": "leave it out: porosx decides that",
}


def instead_of(name: str) -> str | None:
    """What to use for a setting of Torch-TensorRT that porosx does not take."""
    return next((advice for pattern, advice in _INSTEAD.items() if re.fullmatch(pattern, name)), None)


class PorosOptions:
    """The compiler's settings. Pass them as keywords or assign them; docs/api.md explains each."""

    device: str | None = None
    device_id: int = -1
    debug: bool = False
    use_fp16: bool = False
    use_bf16: bool = False
    use_nvidia_tf32: bool = True
    max_workspace_size: int = 1 << 30
    is_dynamic: bool = False
    long_to_int: bool = False
    unconst_ops_thres: int = -1
    preprocess_mode: int | None = None
    unsupport_op_list: list[Any]
    engine: str = "auto"
    autotune: bool = False
    static_optimum: bool = False
    use_cuda_graph: bool = True
    verify: bool = True
    tolerance: float | None = None
    require_full_compilation: bool = False
    on_shape_miss: str = "fallback"
    dump_dir: str | os.PathLike[str] | None = None
    cache_dir: str | os.PathLike[str] | None
    quantize: str | None = None
    calibration: Any = None
    metric: Callable[[Any], float] | None = None
    max_metric_drop: float = 0.01

    def __init__(self, **fields: Any) -> None:
        for name, value in {"unsupport_op_list": [], "cache_dir": default_cache_dir(), **fields}.items():
            setattr(self, name, value)
        self._check_together()

    def __setattr__(self, name: str, value: Any) -> None:
        translate = TORCH_TENSORRT_SETTINGS.get(name)
        if name not in _CHECKS and translate is None:
            advice = f"; {instead}" if (instead := instead_of(name)) else _nearest(name, list(_CHECKS))
            raise OptionError(f"PorosOptions has no field {name!r}{advice}")
        try:
            vars(self).update(translate(value) if translate else {name: _CHECKS[name](value)})
        except OptionError:
            raise
        except ValueError as error:
            raise OptionError(f"{name} must be {error}, not {value!r}") from None

    def set_device(self, device: str) -> None:
        self.device = device

    def set_debug(self, debug: bool = True) -> None:
        self.debug = debug

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The type that float32 work is done in, if it is not float32."""
        return torch.float16 if self.use_fp16 else torch.bfloat16 if self.use_bf16 else None

    def replace(self, **changes: Any) -> PorosOptions:
        """A checked copy with some fields changed."""
        fields = {name: copy.copy(getattr(self, name)) for name in FIELDS}
        return PorosOptions(**fields | {name: getattr(self, name) for name in UNSAVED} | changes)

    def to_dict(self) -> dict[str, Any]:
        """Every field but `UNSAVED`, as JSON can hold it; `PorosOptions(**fields)` reads it back."""
        fields = {name: getattr(self, name) for name in FIELDS}
        fields["unsupport_op_list"] = [str(op) for op in self.unsupport_op_list]
        return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in fields.items()}

    def _check_together(self) -> None:
        if self.use_fp16 and self.use_bf16:
            raise OptionError("use_fp16 and use_bf16 are both set; choose one")

    def __reduce__(self) -> tuple[Any, ...]:
        return checked_options, (self.to_dict(),)  # torch's op objects cannot be pickled.

    def __copy__(self) -> PorosOptions:
        return self.replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> PorosOptions:
        return self.replace()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PorosOptions) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        defaults = PorosOptions().to_dict()
        changed = [f"{name}={value!r}" for name, value in self.to_dict().items() if value != defaults[name]]
        return f"PorosOptions({', '.join(changed)})"


def checked_options(options: Any) -> PorosOptions:
    """A private, checked copy of what the user passed as `options`."""
    if options is None:
        return PorosOptions()
    if isinstance(options, dict):
        return PorosOptions(**options)
    if not isinstance(options, PorosOptions):
        raise OptionError(f"options must be a PorosOptions, not {type(options).__name__}")
    return options.replace()
