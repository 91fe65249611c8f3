"""What libraries read of a Hugging Face model besides its `forward`, as JSON."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from porosx.calls.signature import Signature, argument_paths, dtype_name
from porosx.calls.structure import Structure, walk
from porosx.errors import FileError, summary
from porosx.runtime.compiled import Compiled

_PLAIN = ("main_input_name", "input_modalities", "base_model_prefix")
_FLAGS = ("return_dict", "use_cache", "output_attentions", "output_hidden_states")
"""transformers takes each from the config where a call leaves it out."""
_OUTPUT_MODULES = re.compile(r"transformers\.(modeling_outputs|cache_utils|models\.\w+\.modeling_\w+)")


class ModelInfo:
    """The attributes that a loaded module has in place of the model's."""

    NAMES = ("config", "device", "dtype", "name_or_path", "can_generate", *_PLAIN)

    def __init__(self, data: dict[str, Any], device: torch.device) -> None:
        self._data, self.device = data, device
        self.dtype: torch.dtype = getattr(torch, data["dtype"])
        self.flags: dict[str, bool] = data["flags"]
        vars(self).update({name: data[name] for name in _PLAIN if name in data})

    @functools.cached_property
    def config(self) -> Any:
        """Of a class that transformers itself has. Code that came with the model is never run."""
        try:
            import transformers
        except ImportError as error:
            raise FileError(
                f"config needs transformers ({summary(error)}): pip install transformers"
            ) from None
        settings = copy.deepcopy(self._data["config"])
        try:
            return transformers.CONFIG_MAPPING[settings.get("model_type")].from_dict(settings)
        except KeyError:
            return transformers.PretrainedConfig.from_dict(settings)

    @property
    def name_or_path(self) -> str:
        return self.config.name_or_path

    def can_generate(self) -> bool:
        return False

    def retrace(
        self, names: Sequence[str], signature: Signature, structure: Structure, places: Sequence[int], _: Any
    ) -> Signature | None:
        """With no model to trace, only a flag that repeats the config's is known to change nothing."""
        old, new = (dict(argument_paths(one, names)) for one in (signature.structure, structure))
        if any(len(part) > 3 for one in (signature.structure, structure) for _, part in walk(one)):
            return None  # A NumPy scalar, which those paths do not tell from a Python number.
        if signature.assumptions.keyword_order and [p for p in old if p in new] != [
            p for p in new if p in old
        ]:
            return None
        for path in (path for path in old.keys() | new.keys() if old.get(path) != new.get(path)):
            given = {one[path][2] for one in (old, new) if path in one}
            if path not in self.flags or not given <= {None, self.flags[path]}:
                return None
        return signature

    def to_json(self) -> dict[str, Any]:
        return self._data | ({"config": _settings(self.config)} if "config" in vars(self) else {})


def encode(compiled: Compiled) -> dict[str, Any] | None:
    model = compiled.source.module if compiled.source else None
    config, transformers = getattr(model, "config", None), sys.modules.get("transformers")
    if model is None or transformers is None or not isinstance(config, transformers.PretrainedConfig):
        return compiled.info and compiled.info.to_json()
    floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    is_theirs = type(model).__module__.startswith(("transformers.", "peft."))
    flags = {name: getattr(config, name, None) for name in _FLAGS if is_theirs}
    return {
        "config": _settings(config),
        "dtype": dtype_name(next(floats, torch.float32)),
        "flags": {name: value for name, value in flags.items() if isinstance(value, bool)},
        **{
            name: value
            for name in _PLAIN
            if isinstance(value := getattr(model, name, None), str | tuple | list)
        },
    }


def _settings(config: Any) -> dict[str, Any]:
    def without_folder(fields: dict[str, Any]) -> dict[str, Any]:
        if os.path.isabs(name := fields.get("_name_or_path") or ""):
            fields["_name_or_path"] = os.path.basename(name)
        return fields

    return json.loads(json.dumps(config.to_dict(), default=str), object_hook=without_folder)


def import_output_classes(structures: Iterable[Structure]) -> None:
    """Those of transformers, if it is installed. A name in a file causes no other import."""
    for module in {name.partition(":")[0] for one in structures for name in _class_names(one)}:
        if _OUTPUT_MODULES.fullmatch(module) and importlib.util.find_spec("transformers"):
            try:
                importlib.import_module(module)
            except ImportError:  # This release lacks the model, and its results are dicts.
                continue


def _class_names(structure: Structure) -> Iterator[str]:
    if structure[0] == "object":
        yield structure[1]
    for child in () if structure[0] in ("leaf", "value", "opaque") else structure[-1]:
        yield from _class_names(child)
