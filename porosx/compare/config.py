"""The YAML file that gives a comparison its device and shapes, in Auto-Acceleration's format."""

from __future__ import annotations

import difflib
import os
import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from porosx.calls.inputs import Input
from porosx.calls.inputs.spec import why_too_large
from porosx.compare.tensor_files import parse_dtype, parse_values
from porosx.compare.yaml_file import read_documents
from porosx.errors import FileError, InputError

_SHAPE_KEYS = ("min_shape", "max_shape", "use_shape")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Config:
    path: str
    device: dict[str, Any] = field(default_factory=dict)
    """The fields of `PorosOptions` that it sets."""
    inputs: dict[str, Input | torch.Tensor] = field(default_factory=dict)
    outputs: dict[str, Shape] = field(default_factory=dict)

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path}: {key[:200]} {problem}")

    def match(self, section: str, given: Collection[str], names: Sequence[str]) -> dict[str, str]:
        """The key in the file for each of the model's names that it mentions."""
        found: dict[str, str] = {}
        for key in given:
            alike = [key] if key in names else [name for name in names if name.casefold() == key.casefold()]
            if len(alike) != 1:
                listed = ", ".join(map(repr, names))
                raise self.error(f"{section}.{key}", f"is not an {section} of the model, which has {listed}")
            if alike[0] in found:
                raise self.error(f"{section}.{key}", f"repeats {section}.{found[alike[0]]}; remove one")
            found[alike[0]] = key
        return found

    def check_outputs(self, outputs: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Compare `output` with what the model returns for each input's `use_shape`."""
        for name, key in self.match("output", self.outputs, [name for name, _ in outputs]).items():
            stated, shape = list(self.outputs[key]), list(dict(outputs)[name].shape)
            if stated != shape:
                raise self.error(f"output.{key}.use_shape", f"is {stated}, but the model returns {shape}")


def read_config(path: str | os.PathLike[str]) -> Config:
    documents = read_documents(path)
    if len(documents) != 1:
        raise FileError(f"{path} must hold one YAML document with `device` and `input`, not {len(documents)}")
    config = Config(os.fspath(path))
    top = _fields(config, "", documents[0], ("device", "input", "output"))
    if "device" in top:
        try:
            config.device.update(parse_device(str(top["device"])))
        except ValueError as error:
            raise config.error("device", str(error)) from None
    for name, entry in _mapping(config, "input", top.get("input", {})).items():
        config.inputs[name] = _input(config, f"input.{name}", entry)
    for name, entry in _mapping(config, "output", top.get("output", {})).items():
        key = f"output.{name}"
        config.outputs[name] = _shapes(config, key, _fields(config, key, entry, _SHAPE_KEYS))["use_shape"]
    return config


def parse_device(text: str) -> dict[str, Any]:
    """`cpu`, `gpu`, `cuda:1` or a GPU's index, as fields of `PorosOptions`. Raises `ValueError`."""
    text = text.strip()
    if text.lower() == "cpu":
        return {"device": "CPU"}
    match = re.fullmatch(r"(?:gpu|cuda)|(?:(?:gpu|cuda):?)?(\d{1,9})", text, re.IGNORECASE)
    if match is None:
        raise ValueError(f"must be cpu, gpu or a GPU's index, not {reprlib.repr(text)}")
    return {"device": "GPU", "device_id": int(match[1] or -1)}


def parse_shape(given: Any) -> Shape:
    """A list of sizes, or text such as `1x3x224x224` or `(1, 3, 224, 224)`. Raises `ValueError`."""
    parts = given if isinstance(given, list) else re.findall(r"[^,xX×\s]+", str(given).strip().strip("[]()"))
    sizes = [re.fullmatch(r"\+?(\d{1,99})(?:\.0{1,2})?", str(part).strip()) for part in parts]
    if not all(sizes):
        raise ValueError(f"must be sizes of 0 or more, such as [1, 3, 224, 224], not {reprlib.repr(given)}")
    shape = tuple(int(size[1]) for size in sizes if size)
    if problem := why_too_large(shape):
        raise ValueError(problem)
    return shape


def _mapping(config: Config, key: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise config.error(key or "the file", f"must hold `name: value` entries, not {reprlib.repr(given)}")
    return {str(name).strip(): entry for name, entry in given.items()}


def _fields(config: Config, key: str, given: Any, known: Sequence[str]) -> dict[str, Any]:
    """The entries that have a value, by their names in `known`."""
    found = {}
    for written, entry in _mapping(config, key, given).items():
        name, where = re.sub(r"[-\s]", "_", written.lower()), f"{key}.{written}".lstrip(".")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            raise config.error(where, f"is not a known key; {hint}")
        if name in found:
            raise config.error(where, "is given twice")
        found[name] = entry
    return {name: entry for name, entry in found.items() if entry not in ("", "~", "null", None)}


def _shapes(config: Config, key: str, fields: dict[str, Any]) -> dict[str, Shape]:
    shapes = {}
    for name, given in fields.items():
        try:
            shapes[name] = parse_shape(given)
        except ValueError as error:
            raise config.error(f"{key}.{name}", str(error)) from None
    if "use_shape" not in shapes:
        raise config.error(f"{key}.use_shape", "is missing; it is the shape to measure at")
    return shapes


def _input(config: Config, key: str, entry: Any) -> Input | torch.Tensor:
    fields, dtype, values = _fields(config, key, entry, (*_SHAPE_KEYS, "dtype", "values")), None, None
    try:
        if (name := "dtype") in fields:
            dtype = parse_dtype(str(fields.pop(name)))
        if (name := "values") in fields:
            values = parse_values(fields.pop(name), dtype, os.path.dirname(config.path))
            fields.setdefault("use_shape", list(values.shape))
    except ValueError as error:
        raise config.error(f"{key}.{name}", f"is wrong: {error}") from None
    shapes = _shapes(config, key, fields)
    low, high, use = (shapes.get(name, shapes["use_shape"]) for name in _SHAPE_KEYS)
    for name, shape in shapes.items():
        if len(shape) != len(use):
            raise config.error(f"{key}.{name}", f"has {len(shape)} axes, and use_shape has {len(use)}")
    for axis, (least, size, most) in enumerate(zip(low, use, high, strict=True)):
        if least > most and len(shapes) == len(_SHAPE_KEYS):
            raise config.error(f"{key}.min_shape", f"is above max_shape on axis {axis}: {least} > {most}")
        if not least <= size <= most:
            problem = f"is outside its range on axis {axis}: {list(use)} against {list(low)} to {list(high)}"
            raise config.error(f"{key}.use_shape", problem)
    if values is None:
        return Input(min_shape=low, opt_shape=use, max_shape=high, dtype=dtype)
    if low != high:
        raise config.error(f"{key}.values", "have one shape; leave out min_shape and max_shape")
    if values.numel() != 1 and [n for n in values.shape if n != 1] != [n for n in use if n != 1]:
        raise config.error(
            f"{key}.values", f"have the shape {list(values.shape)}, and use_shape is {list(use)}"
        )
    return values.reshape(()).expand(use) if values.numel() == 1 else values.reshape(use)
