"""The model and the inputs that a command line names."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import io
from collections.abc import Sequence
from typing import Any

import torch

from porosx.calls.inputs import Input
from porosx.capture import files
from porosx.cli.shapes import InputFlag
from porosx.compare.exported import with_declared_types
from porosx.errors import FileError, InputError, summary, warn
from porosx.process import preserved_generators

_TORCHVISION = "torchvision:"


def resolve(model: str, given: Sequence[InputFlag] | None, has_config: bool = False) -> tuple[Any, Any]:
    """`model` and `inputs` for the compiler. None for `inputs` leaves them to an ONNX file or a config."""
    inputs = _inputs(given) if given else None
    needs_default = inputs is None and not has_config
    if model.lower().startswith(_TORCHVISION):
        return _torchvision(model[len(_TORCHVISION) :]), Input((1, 3, 224, 224)) if needs_default else inputs
    kind = files.file_kind(model)
    if kind == "exported" and needs_default:
        args, kwargs = files.load_exported(model).example_inputs or ((), {})
        inputs = None if bool(args) == bool(kwargs) else tuple(args) or dict(kwargs)
    if kind != "onnx" and inputs is None and not has_config:
        raise InputError(f"{model} does not say what it takes; give each input, as in --input 1x3x224x224")
    return model, with_declared_types(model, inputs) if given and inputs else inputs


def _inputs(given: Sequence[InputFlag]) -> Any:
    names = [name for name, _ in given if name is not None]
    if not names:
        return tuple(spec for _, spec in given)
    if len(set(names)) != len(given):
        raise InputError("give every --input a name of its own, or none of them a name")
    return dict(given)


def _torchvision(text: str) -> torch.nn.Module:
    try:
        from torchvision import models
    except ImportError:
        raise FileError("torchvision is not installed; run: pip install torchvision") from None
    name, _, weights = text.partition(":")
    name = name.lower()
    if name not in models.list_models():
        close = difflib.get_close_matches(name, models.list_models(), n=1)
        raise FileError(
            f"torchvision has no model {name!r}" + (f"; did you mean {close[0]}?" if close else "")
        )
    if weights:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return models.get_model(name, weights=weights.upper()).eval()
        except (KeyError, OSError, RuntimeError) as error:
            raise FileError(
                f"torchvision cannot get the weights {weights} of {name}: {summary(error)}"
            ) from None
    warn(f"{name} has random weights; torchvision:{name}:DEFAULT downloads trained ones")
    takes_backbone = "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters
    with preserved_generators():
        torch.manual_seed(0)
        return models.get_model(
            name, weights=None, **({"weights_backbone": None} if takes_backbone else {})
        ).eval()
