"""`Source`: the private copy of a model that porosx captures, checks against and falls back to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from porosx.capture import files
from porosx.capture.adapters import FunctionModule, ProgramModule, parameters_of
from porosx.capture.copying import Move, private_copy, retarget_script
from porosx.capture.objects import reachable, references
from porosx.capture.reads import ReadSet
from porosx.capture.state import Snapshot, is_dense
from porosx.capture.torchscript.building import module_of
from porosx.capture.training import leave_training_mode
from porosx.errors import CaptureError, FileError, PorosError, summary, warn
from porosx.ir.aliasing import storage
from porosx.process import preserved_generators, quiet


class Source:
    """A model in eval mode, with gradients off, that nobody else holds."""

    def __init__(self, module: nn.Module, name: str, device: torch.device | None = None) -> None:
        self.module = module
        self.name = name
        self.device = device or model_device(module)
        self.parameters = parameters_of(module)
        self.reads = ReadSet()
        self.host_copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Weights, each with a copy that the next `offload` need not make."""
        self._variants: list[nn.Module] = []
        self._written: dict[int, torch.Tensor] = {}
        self._repeating = False
        self._offloaded: list[tuple[Callable[[Any], None], torch.Tensor, torch.device]] = []

    @staticmethod
    def open(model: Any, device: torch.device | None = None) -> Source:
        """Copy or load `model` onto `device`; None leaves it where it is."""
        if device is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        name = _name(model)
        with quiet(), torch.inference_mode(False), torch.no_grad(), preserved_generators():
            try:
                module = (
                    _load(model, device) if isinstance(model, str | os.PathLike) else _copy(model, device)
                )
            except (PorosError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise CaptureError(f"{name} cannot be copied for compiling: {summary(error)}") from error
            if isinstance(module, torch.jit.ScriptModule) and not module._c._has_method("forward"):
                raise CaptureError(f"{name} has no forward method, and only forward is compiled")
            warning = leave_training_mode(module, name)
        if warning:
            warn(warning)
        return Source(module, name)

    @property
    def is_graph(self) -> bool:
        """Whether the model is a graph already, so that there is nothing to script."""
        return isinstance(self.module, ProgramModule | torch.fx.GraphModule)

    def track(self, variant: nn.Module) -> None:
        """Have `preserved` and `offload` cover another form of the model, such as its scripted one."""
        self._variants.append(variant)

    def snapshot(self, part: nn.Module | None = None) -> Snapshot:
        """The state now, of the whole model or of one submodule."""
        roots = [self.module, *self._variants] if part is None else [part]
        return Snapshot(roots, self._written, self._repeating)

    @contextlib.contextmanager
    def preserved(self, part: nn.Module | None = None) -> Iterator[Snapshot]:
        """After this block the state, of the model or one part, and every random generator are as before."""
        snapshot = self.snapshot(part)
        try:
            with preserved_generators():
                yield snapshot
        finally:
            self._written.update({id(tensor): tensor for tensor in snapshot.restore()})

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """For calls that have run under `preserved` before, which has shown what weights they write."""
        self._repeating = True
        try:
            yield
        finally:
            self._repeating = False

    def offload(self, keep: Iterable[torch.Tensor] = ()) -> None:
        """Give the model host copies of its weights, except those in `keep`. No tensor is changed."""
        kept = {storage(tensor) for tensor in [*keep, *self._written.values()] if is_dense(tensor)}
        move = Move(None, torch.device("cpu"))
        made, self.host_copies = self.host_copies, []
        for tensor, copy in made:
            move.reuse(tensor, copy)
        hosted: dict[int, torch.Tensor] = {}
        with torch.inference_mode(False):
            for assign, tensor in list(self._tensor_references()):
                if is_dense(tensor) and not tensor.is_cpu and storage(tensor) not in kept:
                    if id(tensor) not in hosted:
                        hosted[id(tensor)] = move.tensor(tensor)
                    assign(hosted[id(tensor)])
                    self._offloaded.append((assign, hosted[id(tensor)], tensor.device))

    def reload(self) -> None:
        """Undo `offload`."""
        moves = {device: Move(None, device) for _, _, device in self._offloaded}
        with torch.inference_mode(False):
            unique = {id(tensor): (tensor, device) for _, tensor, device in self._offloaded}
            back = {key: moves[device].tensor(tensor) for key, (tensor, device) in unique.items()}
        for assign, tensor, _ in self._offloaded:
            assign(back[id(tensor)])
        self._offloaded = []

    def _tensor_references(self) -> Iterator[tuple[Callable[[Any], None], torch.Tensor]]:
        for _, holder in reachable([self.module, *self._variants], shared=False):
            for _, value, assign in references(holder, shared=False):
                if assign and isinstance(value, torch.Tensor):
                    yield assign, value


def model_device(model: Any) -> torch.device | None:
    """Where a model's tensors are: the GPU if any is on one. None if it has none, or is a path."""
    if isinstance(model, str | os.PathLike):
        return None
    devices = [tensor.device for tensor in _tensors(model)]
    return next((device for device in devices if device.type != "cpu"), devices[0] if devices else None)


def _tensors(model: Any) -> Iterator[torch.Tensor]:
    if isinstance(model, ExportedProgram):
        model = [model.state_dict, model.constants]
    elif callable(model) and not isinstance(model, nn.Module | torch.jit.ScriptFunction):
        model = FunctionModule(model)
    for _, found in reachable(model, shared=False):
        if isinstance(found, torch.Tensor):
            yield found
        elif isinstance(found, torch.jit.ScriptFunction):
            yield from code_constants(found.graph)
        elif isinstance(found, torch.jit.ScriptModule) and found._c._has_method("forward"):
            yield from code_constants(found._c._get_method("forward").graph)


def code_constants(graph: Any) -> Iterator[torch.Tensor]:
    """The weights of a frozen module. A number in a trace is a 0-d tensor on the CPU, whatever the device."""
    for node in graph.findAllNodes("prim::Constant"):
        if node.hasAttribute("value") and node.kindOf("value") == "t" and node.t("value").ndim:
            yield node.t("value")


def _name(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    if isinstance(model, torch.jit.ScriptModule):
        return getattr(model, "original_name", type(model).__name__)
    if isinstance(model, torch.jit.ScriptFunction):
        return str(model.name)
    kind = type(model).__name__
    return kind if isinstance(model, nn.Module) else getattr(model, "__name__", kind)


def _copy(model: Any, device: torch.device | None) -> nn.Module:
    move = Move(model_device(model), device)
    if move.home is not None and move.home.type == "meta":
        raise CaptureError(f"{_name(model)} has tensors on the meta device; load its weights first")
    if any(map(nn.parameter.is_lazy, _tensors(model))):
        raise CaptureError(f"{_name(model)} has lazy parameters; call it once before compiling")
    if isinstance(model, torch.jit.ScriptFunction):
        model = module_of(model)
    elif isinstance(model, ExportedProgram):
        model = ProgramModule(model)
    elif isinstance(model, nn.Module):
        model = getattr(model, "_orig_mod", model)  # What torch.compile has wrapped.
    elif callable(model) and not isinstance(model, type):
        model = FunctionModule(model)
    else:
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise CaptureError(
            "model must be an nn.Module, a ScriptModule, an fx.GraphModule, an ExportedProgram, a function, "
            f"or the path of a .pt, .pt2 or .onnx file, not {given}"
        )
    return private_copy(model, move)


def _load(path: files.Path, device: torch.device | None) -> nn.Module:
    kind = files.file_kind(path)
    if kind == "exported":
        return _copy(files.load_exported(path), device)
    if kind != "torchscript":
        raise FileError(f"{path} is an ONNX model; this takes a PyTorch one")
    if torch.cuda.is_available():
        return _copy(files.load_torchscript(path, None), device)
    module = files.load_torchscript(path, torch.device("cpu"))
    retarget_script(module, Move(torch.device("cuda"), torch.device("cpu")))
    return _copy(module, None)
