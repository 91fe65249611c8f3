"""A compiled model as a TorchScript module that also carries all that `load` needs."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

from porosx.calls.signature import argument_paths
from porosx.calls.structure import walk
from porosx.capture.python_shell import PythonShell
from porosx.capture.scripting import Reshaped, ReshapedShell
from porosx.errors import FileError, summary, warn
from porosx.ir import serialization
from porosx.process import quiet
from porosx.report import paths
from porosx.runtime.compiled import Compiled, CompiledRegion
from porosx.runtime.program import Part, with_constants_on
from porosx.storage import checksum, generation, huggingface, programs, script_parameters, weights
from porosx.storage.archive import Archive
from porosx.storage.bundle import Bundle
from porosx.storage.script_module import MISS, ScriptWriter, StoredPart
from porosx.storage.script_types import from_schema
from porosx.utils import VERSION, outputs

LOCAL_OPTIONS = ("device", "device_id", "debug", "dump_dir", "cache_dir")
"""These are about the machine, not the model, and are not saved."""


def save(
    bundle: Bundle, path: str | os.PathLike[str] | BinaryIO, extra_files: Mapping[str, Any] | None = None
) -> None:
    is_path = isinstance(path, str | os.PathLike)
    if not is_path and not hasattr(path, "write"):
        raise FileError(f"path must be a path or a binary file, not {type(path).__name__}")
    if has_script_original(bundle.compiled):
        bundle.compiled.reload()
    writer = _Writer(bundle)
    archive = writer.attempt(Archive)
    if writer.lacks_model:
        warn(
            f"{writer.name} cannot be made again from its config, so to generate, "
            "pass it to porosx.load as model="
        )
    target: Any = path
    with outputs.writing(target) if is_path else contextlib.nullcontext(target) as file:
        archive.write(file, extra_files or {})


def to_script(bundle: Bundle) -> torch.jit.ScriptModule:
    """The module that a file holds. It shares the compiled model's state."""
    bundle.compiled.reload()
    return _Writer(bundle).attempt(lambda root: root)


def has_script_original(compiled: Compiled) -> bool:
    return isinstance(unwrap(compiled.original), torch.jit.ScriptModule)


def unwrap(function: Any) -> Any:
    """The TorchScript behind a function or shell whose results are put in other containers."""
    return (
        function.function
        if isinstance(function, Reshaped)
        else function.shell
        if isinstance(function, ReshapedShell)
        else function
    )


class _Writer:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.compiled = bundle, bundle.compiled
        self.name = bundle.report.model
        original = self.compiled.original
        self.reshaping = original.reshaping if isinstance(original, Reshaped) else None
        self.original = unwrap(original) if has_script_original(self.compiled) else None
        self.shell = unwrap(self.compiled.shell)
        self.table = serialization.TensorTable()
        self.stored = functools.cache(_store)
        self.lacks_model = False

    def attempt(self, finish: Any) -> Any:
        """`finish(root)`. Where TorchScript cannot express the programs, `porosx.load` can still run them."""
        self._refuse_python()
        with quiet(), torch.inference_mode(False), torch.no_grad():
            attributes = self._attributes()
            try:
                return finish(self._root(attributes, None if self.compiled.signatures else "it generates"))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                script_error = paths.shorten_in_text(summary(error))
            try:
                result = finish(self._root(attributes, script_error))
            except RuntimeError as error:
                raise FileError(f"{self.name} cannot be saved: {summary(error)}") from error
        outcome = "it runs without its engines" if self.original else "it cannot be called"
        warn(f"{self.name} needs porosx.load; under torch.jit.load and C++ {outcome}: {script_error}")
        return result

    def _refuse_python(self) -> None:
        if isinstance(self.shell, PythonShell):
            reasons = "; ".join(list(dict.fromkeys(op.reason for op in self.shell.ops))[::-1][:5])
            raise FileError(
                f"{self.name} cannot be saved, because a file holds no Python: {reasons}. "
                "Make that code scriptable or exportable (report.notes has what stopped each), "
                "or compile and save the children on their own"
            )
        for signature in self.compiled.signatures:
            for path, part in argument_paths(signature.structure, self.compiled.binder.names):
                if part[0] == "opaque":
                    raise FileError(f"{self.name} cannot be saved: its argument {path} is a Python object")
        for path, part in walk(self.reshaping.template, "result") if self.reshaping else ():
            if part[0] == "opaque":
                raise FileError(f"{self.name} cannot be saved: its {path} is a Python object")

    def _attributes(self) -> dict[str, Any]:
        try:
            metadata = json.dumps(self._metadata(), separators=(",", ":"))
        except TypeError as error:
            raise FileError(f"{self.name} cannot be saved: {error}") from error
        state = {id(tensor) for program in self.compiled.programs for tensor in program.state}
        fixed = [index for index, tensor in enumerate(self.table.tensors) if id(tensor) not in state]
        return {
            "porosx_metadata": metadata,
            "porosx_tensors": torch.jit.Attribute(self.table.tensors, list[torch.Tensor]),
            "porosx_fixed": torch.jit.Attribute(fixed, list[int]),
            "porosx_digest": checksum.content_digest(
                metadata, (self.table.tensors[index] for index in fixed)
            ),
        }

    def _metadata(self) -> dict[str, Any]:
        compiled, options = self.compiled, self.bundle.options.to_dict()
        is_onnx = any(part.graph is None for program in compiled.programs for part in program.parts)
        onnx: Any = compiled.original if is_onnx else None
        report = copy.deepcopy(self.bundle.report)
        paths.shorten_in_report(report)  # One from an older file still has them.
        return {
            "format": checksum.FORMAT,
            "versions": {"porosx": VERSION, "torch": str(torch.__version__)},
            "device": str(compiled.device),
            "gpu": torch.cuda.get_device_name(compiled.device) if compiled.device.type == "cuda" else None,
            "home": compiled.home and str(compiled.home),
            "options": {name: value for name, value in options.items() if name not in LOCAL_OPTIONS},
            "report": report.to_dict(),
            "parameters": compiled.binder.to_json(),
            "signatures": [signature.to_json() for signature in compiled.signatures],
            "attributes": _attribute_names(compiled),
            "reshaping": self.reshaping,
            "onnx": onnx and {"inputs": compiled.binder.names, "model": self.table.add_bytes(onnx.plan)},
            "regions": [
                {
                    "name": region.name,
                    "programs": [programs.encode(one, self.table, self.stored) for one in region.programs],
                }
                for region in compiled.regions
            ],
            "generation": self._generation(),
            "weights": {} if self.original else weights.encode(compiled, self.table),
            "loading_rule": weights.loading_rule(compiled),
            "statistics": compiled.statistics,
            "huggingface": huggingface.encode(compiled),
        }

    def _generation(self) -> dict[str, Any] | None:
        data = generation.encode(self.compiled, self.table)
        self.lacks_model = data is not None and data["model"] is None
        return data

    def _root(self, attributes: dict[str, Any], script_error: str | None) -> torch.jit.ScriptModule:
        """With a `script_error`, the code calls no program."""
        compiled, original = self.compiled, self.original
        children = {"original": original} if original else {}
        if self.shell is not None:
            children["shell"] = self.shell.to_script(
                [self._region(one, script_error) for one in compiled.regions]
            )
        if original is None and script_error:
            writer = ScriptWriter([], compiled.device, self.stored)
            writer.add_error(f"this file runs only under porosx.load: {script_error}")
            return writer.finish(children, attributes)
        if original is None:
            parameters, result = script_parameters.of_examples(compiled.binder, compiled.signatures), None
        else:
            schema = original._c._get_method("forward").schema
            parameters, result = script_parameters.of_schema(schema), from_schema(schema.returns[0].type)
        item = self.reshaping.item if self.reshaping else None
        select = "" if item is None else f"[{item}]"
        writer = ScriptWriter(parameters, compiled.device, self.stored, None if self.shell else compiled.home)
        strict = self.bundle.options.on_shape_miss == "error" and not script_error
        # A shell is right for any call, unless its regions assume that there are no gradients.
        general = self.shell is not None and not any(one.assumptions.vary for one in compiled.signatures)
        if self.shell is not None and not script_error and (strict or not general):
            writer.add_branch(compiled.signatures, writer.call("shell") + select)
        elif self.shell is None and not script_error:
            writer.add_programs(
                compiled.programs, result if item is None or not result else result.item(item)
            )
        if strict or original is None:
            writer.add_error(
                MISS.format('on_shape_miss is "error"' if strict else "the file has no original model")
            )
        else:
            writer.add_return(writer.call("shell" if general else "original") + select)
        if not script_error:
            writer.add_example_inputs(compiled.signatures[-1])
        return writer.finish(children, attributes)

    def _region(self, region: CompiledRegion, script_error: str | None) -> torch.jit.ScriptModule:
        original: Any = region.original
        schema = original._c._get_method("forward").schema
        writer = ScriptWriter(script_parameters.of_schema(schema), self.compiled.device, self.stored)
        if not script_error:
            writer.add_programs(region.programs, from_schema(schema.returns[0].type))
        writer.add_return(writer.call("original"))
        return writer.finish({"original": original}, {})


def _attribute_names(compiled: Compiled) -> list[str]:
    if compiled.source is None:
        return list(compiled.attributes)
    return sorted(set(dir(compiled.source.module)) - set(dir(torch.nn.Module())))


def _store(part: Part) -> StoredPart:
    graph = part.graph and with_constants_on(part.graph, lambda node: node.meta["val"].device)
    return StoredPart(serialization.bytes_tensor(part.plan), graph)
