"""The arguments of Poros and of Torch-TensorRT, as porosx's. `options.py` translates their settings."""

from __future__ import annotations

import contextlib
import difflib
import re
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from porosx.calls.binding import Binder
from porosx.calls.signature import Call
from porosx.capture.adapters import parameters_of
from porosx.errors import InputError, OptionError
from porosx.options import FIELDS, TORCH_TENSORRT_SETTINGS, UNSAVED, PorosOptions, checked_options, instead_of

_FRONT_ENDS = ("default", "dynamo", "torch_compile", "ts", "torchscript", "fx")
_KEYWORDS = ("module", "inputs", "options", "prewarm_inputs", "poros_options", "arg_inputs", "kwarg_inputs")

_DTYPES = {
    torch.float32: "f32 float float32",
    torch.float16: "f16 half float16",
    torch.float64: "f64 double float64",
    torch.bfloat16: "bf16 bfloat16",
    torch.int8: "i8 int8",
    torch.uint8: "u8 uint8",
    torch.int32: "i32 int int32",
    torch.int64: "i64 long int64",
    torch.bool: "b bool",
}
_LOG_LEVELS = ("internal_errors", "errors", "warnings", "info", "debug", "graphs")

# Torch-TensorRT's `dtype.half`, and `with logging.errors():`.
dtype = types.SimpleNamespace(**{name: one for one, names in _DTYPES.items() for name in names.split()})
logging = types.SimpleNamespace(**dict.fromkeys(_LOG_LEVELS, contextlib.nullcontext))


class Device:
    """Torch-TensorRT's `Device("cuda:0")`, `Device("gpu:0")` or `Device(gpu_id=0)`."""

    def __init__(
        self,
        name: str | None = None,
        *,
        gpu_id: int = 0,
        dla_core: int = -1,
        allow_gpu_fallback: bool = False,
    ) -> None:
        self.gpu_id, self.dla_core = gpu_id, dla_core
        if name is not None:
            if not (found := re.fullmatch(r"(cuda|gpu|dla)(?::(\d+))?", str(name).lower())):
                raise OptionError(f'Device takes a name such as "cuda:0", not {name!r}')
            setattr(self, "dla_core" if found[1] == "dla" else "gpu_id", int(found[2] or 0))


class CompileRequest(NamedTuple):
    model: Any
    inputs: Any
    options: PorosOptions
    ir: str
    dryrun: bool | str


def either(function: str, name: str, value: Any, keywords: dict[str, Any], *aliases: str) -> Any:
    """An argument under any of its names. Those are removed from `keywords`."""
    given = {name: value, **{alias: keywords.pop(alias, None) for alias in aliases}}
    names = [key for key, one in given.items() if one is not None]
    if len(names) > 1:
        raise OptionError(f"{function} was given both {names[0]} and {names[1]}, which mean the same")
    return given[names[0]] if names else None


def refuse_others(function: str, keywords: Mapping[str, Any], takes: str) -> None:
    for name in keywords:
        raise OptionError(f"{function} has no argument {name!r}; it takes {takes}")


def compile_request(model: Any, inputs: Any, options: Any, keywords: dict[str, Any]) -> CompileRequest:
    if isinstance(inputs, str) and inputs in _FRONT_ENDS and "ir" not in keywords:
        keywords["ir"], inputs, options = inputs, options, None  # Torch-TensorRT's order.
    if isinstance(examples := keywords.get("prewarm_inputs"), list):  # For Poros, always several calls.
        keywords["prewarm_inputs"] = [(one,) if isinstance(one, torch.Tensor) else one for one in examples]
    arguments, named = keywords.get("arg_inputs"), keywords.pop("kwarg_inputs", None)
    in_poros_form = keywords.get("prewarm_inputs") is not None
    model = either("compile", "model", model, keywords, "module", "exported_program")
    options = either("compile", "options", options, keywords, "poros_options")
    inputs = either("compile", "inputs", inputs, keywords, "prewarm_inputs", "arg_inputs")
    if model is None:
        raise OptionError("compile needs a model")
    if arguments is not None or named is not None:
        inputs = _one_call(inputs, named)
    elif keywords and isinstance(inputs, list) and not in_poros_form and not _are_calls(inputs, model):
        inputs = tuple(inputs)
    ir, dryrun = keywords.pop("ir", "default"), keywords.pop("dryrun", False)
    if ir not in _FRONT_ENDS:
        raise OptionError(f"ir must be one of {', '.join(map(repr, _FRONT_ENDS))}, not {ir!r}")
    if not isinstance(dryrun, bool | str):
        raise OptionError(f"dryrun must be True, False or the path of a file, not {dryrun!r}")
    return CompileRequest(model, inputs, _with_settings(checked_options(options), keywords), ir, dryrun)


def _one_call(arguments: Any, named: Any) -> Any:
    if named is not None and not isinstance(named, Mapping):
        raise InputError(f"kwarg_inputs must be a dict of keyword arguments, not {type(named).__name__}")
    if not isinstance(arguments, list | tuple):
        arguments = () if arguments is None else (arguments,)
    return Call(tuple(arguments), dict(named)) if named else tuple(arguments)


def _are_calls(inputs: list[Any], model: Any) -> bool:
    """For Torch-TensorRT a list is one call's arguments, but porosx's list of calls may meet its keywords."""
    if not all(isinstance(one, tuple | Mapping) for one in inputs):
        return False
    with contextlib.suppress(RuntimeError):  # It has no forward, which compiling reports.
        if isinstance(model, nn.Module):
            binder = Binder(parameters_of(model))
            fit = (binder.accepts(one if isinstance(one, tuple) else (one,), {}) for one in inputs)
            return all(fit) or not binder.accepts(tuple(inputs), {})
    return True


def _with_settings(options: PorosOptions, keywords: dict[str, Any]) -> PorosOptions:
    if "device" in keywords:
        options = options.replace(**_device_fields(keywords.pop("device")))
    known = [*TORCH_TENSORRT_SETTINGS, "require_full_compilation", "debug"]
    for name in (name for name in keywords if name not in known):
        close = difflib.get_close_matches(name, [*_KEYWORDS, *known], n=1, cutoff=0.8)
        if name in FIELDS + UNSAVED:
            advice = f"pass options=porosx.PorosOptions({name}=...)"
        elif name.startswith(("example", "sample")):
            advice = "did you mean 'inputs'?"
        elif close and not instead_of(name):
            advice = f"did you mean {close[0]!r}?"
        else:
            advice = instead_of(name) or "leave it out, or use a field of porosx.PorosOptions"
        raise OptionError(f"compile has no argument {name!r}; {advice}")
    return options.replace(**keywords)


def _device_fields(device: Any) -> dict[str, Any]:
    if device is None:
        return {}
    if getattr(device, "dla_core", -1) >= 0:
        raise OptionError("device names a DLA core; porosx runs on GPUs and CPUs")
    try:
        found = torch.device("cuda", device.gpu_id) if hasattr(device, "gpu_id") else torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise OptionError(f'device must be a device such as "cuda:0" or "cpu", not {device!r}')
    if found.type == "cpu":
        return {"device": "CPU"}
    return {"device": "GPU", "device_id": -1 if found.index is None else found.index}
