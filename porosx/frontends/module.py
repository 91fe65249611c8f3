"""`PorosModule`: what `compile` and `load` return."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from porosx import storage
from porosx.calls.inputs import concrete_calls
from porosx.calls.signature import Call
from porosx.errors import PorosError
from porosx.options import PorosOptions
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, serve
from porosx.runtime.profile import profile
from porosx.runtime.stats import Stats

_WARM_UP_CALLS = (
    3  # A shape is recorded as a CUDA graph once it recurs, and TorchScript optimises after two runs.
)


class PorosModule(nn.Module):
    """The model's `forward`, compiled. Its other methods and attributes are those of a private copy."""

    def __init__(self, compiled: Compiled, report: Report, options: PorosOptions) -> None:
        super().__init__()
        self.training = False
        self.report = report
        self.options = options
        self.stats = Stats()
        self._compiled = compiled
        self._forward = serve(compiled, self.stats, options.on_shape_miss)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def warmup(self, inputs: Any) -> None:
        """Do on the current stream all that first calls with `inputs` would do, changing no state.

        `inputs` takes the forms that `compile` takes.
        """
        compiled = self._compiled
        self._warm_up(concrete_calls(inputs, compiled.binder, compiled.signatures, compiled.device))

    def _warm_up(self, calls: Sequence[Call]) -> None:
        compiled = self._compiled
        graphs_only = compiled.shell is None and all(map(compiled.accepts, calls))
        with torch.no_grad(), compiled.graphs_preserved() if graphs_only else compiled.preserved():
            for call in calls:
                for _ in range(_WARM_UP_CALLS):
                    call.clone().run(self._forward)

    def profile(self, *args: Any, **kwargs: Any) -> Report:
        """Time each segment on one call's arguments. Returns `report`, with `milliseconds` filled in."""
        profile(self._compiled, self.report, args, kwargs)
        return self.report

    @property
    def _bundle(self) -> storage.Bundle:
        return storage.Bundle(self._compiled, self.report, self.options)

    def save(self, path: str | os.PathLike[str], _extra_files: Mapping[str, Any] | None = None) -> None:
        """As `porosx.save`. `torch.jit.save` calls this for a path, and `save_to_buffer` for a file."""
        storage.write(self.save_to_buffer(_extra_files), path)

    def save_to_buffer(self, _extra_files: Mapping[str, Any] | None = None) -> bytes:
        compiled, misses = self._compiled, self.stats.misses
        offloaded = compiled._offloaded
        try:
            return storage.to_bytes(self._bundle, _extra_files)
        finally:
            if offloaded and not compiled._offloaded and self.stats.misses == misses:
                compiled.offload()

    def export_engines(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each engine's raw plan into `folder`, with a manifest. Returns the plans' paths."""
        return storage.export_engines(self._bundle, folder)

    def __prepare_scriptable__(self) -> torch.jit.ScriptModule:
        return storage.to_script(self._bundle)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self.save_to_buffer(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> PorosModule:
        if storage.has_script_original(self._compiled):  # Its state is TorchScript's to copy.
            return from_bytes(self.save_to_buffer(), self.options)
        return PorosModule(*storage.duplicate(self._bundle))

    def __copy__(self) -> PorosModule:
        return PorosModule(self._compiled, self.report, self.options)

    def extra_repr(self) -> str:
        report = self.report
        return f"{report.model}, {report.engine} on {report.device}, coverage {report.coverage:.0%}"

    def __getattr__(self, name: str) -> Any:
        compiled = self.__dict__.get("_compiled")
        model = compiled.source.module if compiled and compiled.source else None
        if name.startswith("_") or not hasattr(model, name):
            return super().__getattr__(name)
        assert compiled is not None
        found = getattr(model, name)
        if callable(found) or isinstance(found, torch.Tensor | torch.device):
            compiled.reload()
        return getattr(model, name)

    # The weights are a snapshot: they can be read, and whatever would change them is refused.

    def _model(self, *, on_device: bool) -> nn.Module:
        if on_device:
            self._compiled.reload()
        return self._compiled.source.module if self._compiled.source else nn.Module()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self._model(on_device=True).named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self._model(on_device=True).named_buffers(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        device = self._compiled.home or self._compiled.device
        for name, value in self._model(on_device=False).state_dict().items():
            destination[prefix + name] = (
                value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
            )

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        own = self._model(on_device=False).state_dict()
        for key, value in state_dict.items():
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and not (name in own and _same(own[name], value)):
                raise _refusal(f"load_state_dict would change {name}", "load the weights into the model")

    def train(self, mode: bool = True) -> PorosModule:
        if mode:
            raise _refusal("train() is refused", "train the original model")
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> PorosModule:
        """What `.to`, `.half`, `.cuda` and the like come down to."""
        compiled, model = self._compiled, self._model(on_device=False)
        places = [compiled.device, *([compiled.home] if compiled.home else [])]
        dtypes = {tensor.dtype for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor)}
        for dtype in dtypes or {
            spec.dtype for signature in compiled.signatures for spec in signature.tensors
        }:
            try:
                changed = fn(torch.empty(0, dtype=dtype, device=compiled.device))
            except (RuntimeError, AssertionError) as error:
                raise _refusal(f"the module cannot be moved ({error})", "move the model") from None
            if changed.dtype != dtype:
                raise _refusal(f"{dtype} cannot become {changed.dtype}", "convert the model or set use_fp16")
            if changed.device not in places:
                raise _refusal(f"the module cannot move to {changed.device}", "move the model")
        return self


def from_bytes(
    data: bytes, options: PorosOptions | None = None, name: str = "the saved model"
) -> PorosModule:
    """Pickles name this function."""
    return PorosModule(*storage.from_bytes(data, options, name))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and torch.allclose(a.cpu(), b.to("cpu", a.dtype), 0, 0, equal_nan=True)
    return bool(a == b)


def _refusal(what: str, instead: str) -> PorosError:
    return PorosError(
        f"{what}: a compiled module holds a snapshot of the weights; {instead}, then compile again"
    )
