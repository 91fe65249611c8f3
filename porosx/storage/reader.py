"""From a saved file back to a compiled model, on the same runtime that `compile` uses."""

from __future__ import annotations

import importlib.util
import io
import json
import os
import sys
import zipfile
from collections.abc import Sequence
from typing import Any, BinaryIO

import torch
from torch import nn

from porosx.calls.binding import Binder
from porosx.calls.structure import from_json
from porosx.capture import Source
from porosx.capture.copying import Move, retarget_script
from porosx.capture.reshaping import Reshaping
from porosx.capture.scripting import Reshaped, ReshapedShell
from porosx.capture.torchscript.shell import ScriptShell
from porosx.engines.selection import choose_device
from porosx.errors import FileError, summary, warn
from porosx.lowering import require_full
from porosx.options import PorosOptions, checked_options
from porosx.process import quiet
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, CompiledRegion
from porosx.runtime.program import Program
from porosx.storage import checksum, generation, huggingface, programs, weights
from porosx.storage.bundle import Bundle
from porosx.storage.engines import PartLoader
from porosx.storage.writer import LOCAL_OPTIONS

_RUNTIME_OPTIONS = (
    "engine",
    "verify",
    "tolerance",
    "use_cuda_graph",
    "on_shape_miss",
    "require_full_compilation",
    "max_workspace_size",
)


def read(file: BinaryIO, options: PorosOptions | None, name: str) -> Bundle:
    """`file` is seekable, and holds the model from its start."""
    given = checked_options(options)
    chosen = (vars(options) if isinstance(options, PorosOptions) else options or {}).keys()
    overrides = {
        field: getattr(given, field) for field in (*LOCAL_OPTIONS, *_RUNTIME_OPTIONS) if field in chosen
    }
    has_checksum = checksum.check(file, name)
    with quiet(), torch.inference_mode(False), torch.no_grad():
        on_cpu = given.device == "CPU" or not torch.cuda.is_available()
        root, mapped = _parse(file, name, torch.device("cpu") if on_cpu else None)
        metadata = _metadata(root, name, has_checksum)
        saved = torch.device(metadata["device"])
        device = choose_device(given, _usable(saved), ())
        if device != (mapped or saved):
            del root
            root, _ = _parse(file, name, device)
        try:
            reader = _Reader(
                root, metadata, PorosOptions(**metadata["options"] | overrides), Move(saved, device)
            )
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                bundle = reader.bundle()
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise FileError(f"{name} is not laid out as porosx.save writes it: {error!r}") from error
    if bundle.options.require_full_compilation:
        require_full(bundle.report.segments)
    if notices := list(filter(None, [reader.parts.warning, *reader.notices])):
        warn(f"{name}: {'. '.join(notices)}")
    return bundle


def _usable(saved: torch.device) -> torch.device:
    """The saved device if this machine has it, else the nearest."""
    if saved.type == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return (
        saved
        if saved.index < torch.cuda.device_count()
        else torch.device("cuda", torch.cuda.current_device())
    )


def _parse(file: BinaryIO, name: str, device: torch.device | None) -> tuple[Any, torch.device | None]:
    """The module, and the device that all its tensors were sent to, if they were."""
    with zipfile.ZipFile(file) as archive:
        is_script = any(record.endswith("/constants.pkl") for record in archive.namelist())
    if not is_script:
        raise FileError(f"{name} is not a file from porosx.save; pass a model to porosx.compile")
    try:
        return torch.jit.load(_source(file), map_location=device), device
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if (
            "torchvision::" in str(error)
            and "torchvision" not in sys.modules
            and importlib.util.find_spec("torchvision")
        ):
            importlib.import_module("torchvision")
            return _parse(file, name, device)
        if "Unknown builtin op" in str(error):
            raise FileError(
                f"{name} needs an operator that is not registered; import the package that defines it "
                f"before loading. {summary(error)}"
            ) from error
        if device is None:  # It may name a GPU that this machine lacks.
            return _parse(file, name, torch.device("cpu"))
        raise FileError(f"torch {torch.__version__} cannot read {name}: {summary(error)}") from error


def _source(file: BinaryIO) -> str | BinaryIO:
    """torch would copy a file object whole, twice. By now the file's name may be that of a newer one."""
    file.seek(0)
    if not isinstance(file, io.BufferedReader):
        return file
    return f"/proc/self/fd/{file.fileno()}" if os.path.isdir("/proc/self/fd") else file.name


def _metadata(root: Any, name: str, has_checksum: bool) -> dict[str, Any]:
    if not hasattr(root, "porosx_metadata"):
        raise FileError(
            f"{name} is a TorchScript model that has not been compiled; pass it to porosx.compile"
        )
    try:
        metadata = json.loads(root.porosx_metadata)
        checksum.check_format(metadata["format"], name)
        tensors = root.porosx_tensors
        fixed = (tensors[index] for index in root.porosx_fixed)
        if has_checksum or checksum.content_digest(root.porosx_metadata, fixed) == root.porosx_digest:
            return metadata
    except (ValueError, KeyError, IndexError, AttributeError):
        pass
    raise checksum.damaged(name)


class _Reader:
    def __init__(self, root: Any, metadata: dict[str, Any], options: PorosOptions, move: Move) -> None:
        self.root, self.metadata, self.options, self.move = root, metadata, options, move
        self.tensors: list[torch.Tensor] = root.porosx_tensors
        self.device = move.device(torch.device(metadata["device"]))
        self.report = Report.from_dict(metadata["report"])
        wanted = None if options.engine in ("auto", metadata["options"]["engine"]) else options.engine
        self.notices: list[str] = []
        self.parts = PartLoader(self.tensors, options, move.device, wanted)

    def bundle(self) -> Bundle:
        metadata, root = self.metadata, self.root
        if self.move.target is not None:
            retarget_script(root, self.move)
        original: Any = getattr(root, "original", None)
        shell: Any = None
        source = original and Source(original, self.report.model)
        binder = Binder.from_json(metadata["parameters"])
        originals: Sequence[Any] = [None] * len(metadata["regions"])
        if hasattr(root, "shell"):
            shell = ScriptShell.from_script(root.shell)
            originals = [region.original for region in shell.regions]
            shell = ScriptShell.from_script(shell.to_script(originals))  # Let go of the file's own engines.
        if metadata["reshaping"]:
            reshaping = Reshaping(*from_json(metadata["reshaping"]))
            original, shell = Reshaped(original, reshaping), shell and ReshapedShell(shell, reshaping)
        signatures = [programs.decode_signature(one, self.move.device) for one in metadata["signatures"]]
        if metadata["onnx"]:
            original = self.parts.onnx_original(metadata["onnx"], self.device)
            binder = original.binder
        regions = [
            CompiledRegion(region["name"], list(map(self._program, region["programs"])), fallback)
            for region, fallback in zip(metadata["regions"], originals, strict=True)
        ]
        compiled = Compiled(self.device, binder, signatures, regions, original, shell, source, self._home())
        compiled.attributes = metadata.get("attributes", ())
        compiled.weights = weights.decode(metadata.get("weights", {}), self.tensors)
        compiled.loading_rule = metadata.get("loading_rule")
        compiled.statistics = metadata.get("statistics", {})
        if described := metadata.get("huggingface"):
            compiled.info = huggingface.ModelInfo(described, compiled.home or self.device)
        huggingface.import_output_classes(program.outputs for program in compiled.programs)
        if described := metadata.get("generation"):
            self._add_generation(compiled, described)
        compiled.offload()
        self.report.device = str(self.device)
        self.parts.update(self.report, compiled.programs)
        return Bundle(compiled, self.report, self.options)

    def _add_generation(self, compiled: Compiled, data: dict[str, Any]) -> None:
        """Programs that do not fit this machine are left out, and `generate` builds them from the model."""
        if data["model"] is not None:
            try:
                model = generation.decode_model(data["model"], compiled.info, self.tensors)
            except FileError as error:
                self.notices.append(f"{error}. To generate, pass the model to porosx.load as model=")
            else:
                nn.Module.to(model, compiled.device)  # It was saved from wherever it waited.
                compiled.original, compiled.source = model, Source(model, self.report.model)
                compiled.weights, compiled.attributes, compiled.loading_rule = {}, (), None
        parts = [part for some in data["programs"].values() for one in some for part in one["parts"]]
        if all(map(self.parts.fits, parts)):
            compiled.generation = {
                name: list(map(self._program, some)) for name, some in data["programs"].items()
            }
        else:
            self.notices.append(
                "its engines for generate() were built for another machine, and will be rebuilt"
            )

    def _home(self) -> torch.device | None:
        """Callers go on passing tensors from where they did, if this machine has that device."""
        home = _usable(torch.device(self.metadata["home"] or self.metadata["device"]))
        return home if home != self.device else None

    def _program(self, data: dict[str, Any]) -> Program:
        place, replay = self.move.device, self.options.use_cuda_graph
        return programs.decode(data, self.tensors, place, self.parts.load, self.device, replay)
