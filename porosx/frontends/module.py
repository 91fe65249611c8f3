"""`PorosModule`: what `compile` and `load` return."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from porosx import storage
from porosx.calls.inputs import concrete_calls, ladder, made_up
from porosx.calls.signature import Call
from porosx.capture import Source
from porosx.capture.premises import Premises
from porosx.errors import PorosError
from porosx.frontends.generation import is_pretrained
from porosx.frontends.serving import WARM_UP_CALLS, Serving, serving_of, warm_up
from porosx.frontends.state.access import ModelAccess
from porosx.options import PorosOptions
from porosx.process import compile_lock, reentrant_lock
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled
from porosx.runtime.profile import profile
from porosx.runtime.program import plain_inference
from porosx.runtime.standby import waiting
from porosx.runtime.stats import Stats
from porosx.utils.compat import IncompatibleKeys

_reaching = reentrant_lock()
_RUNGS_PER_OCTAVE = 2
_ADAPTER_METHODS = frozenset(
    {"set_adapter", "disable_adapter", "enable_adapters", "disable_adapters"}
    | {"enable_adapter_layers", "disable_adapter_layers"}
)


@dataclass
class _Adapters:
    blocks: int = 0
    """How many `disable_adapter()` blocks are open."""
    other: Serving | None = None
    """The model without its adapters, or inside a block the one with them."""
    held: Any = None
    """PEFT's own block on that model, which must not end."""
    lasting: bool = False
    """Whether the model without its adapters can serve the next block too."""


class _OwnChildren(dict[str, Any]):
    """Tools that swap layers write straight to `_modules`, where the model would never see the new one."""

    taken: frozenset[str] = frozenset()

    def __setitem__(self, name: str, child: Any) -> None:
        if name in self.taken:
            raise _refusal(f"{name} cannot be replaced through _modules", "change your own model")
        super().__setitem__(name, child)


class PorosModule(nn.Module):
    """The model's `forward`, compiled. Its other methods and attributes are those of a private copy."""

    report: Report
    _compiled: Compiled
    _access: ModelAccess | None
    _premises: Premises | None
    _served: Callable[..., Any]
    _forward: Callable[..., Any]

    def __init__(self, compiled: Compiled, report: Report, options: PorosOptions) -> None:
        super().__init__()
        self.training = False
        self._modules = children = _OwnChildren()
        children.taken = frozenset(compiled.source.module._modules.keys() if compiled.source else ())
        self.options = options
        self.stats = Stats()
        self._adapters = _Adapters()
        vars(self).update(serving_of(storage.Bundle(compiled, report, options), self.stats))
        if compiled.info is not None or is_pretrained(compiled.source and compiled.source.module):
            self.__class__ = _named(report.model)

    def _get_name(self) -> str:
        return "PorosModule"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # A graph break, so that `torch.compile` calls the engines.
            return torch.compiler.disable(self._outside_dynamo)(*args, **kwargs)
        if (premises := self._premises) is not None and not premises.holds():
            self._reach()  # Its calls find out what has changed.
        return self._forward(*args, **kwargs)

    def _outside_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._premises is not None and not self._premises.holds():
            self._reach()
        return self._forward(*args, **kwargs)

    def warmup(self, inputs: Any = None) -> None:
        """Do on the current stream all that first calls with `inputs` would do, changing no state.

        `inputs` takes the forms that `compile` takes. Without it, every compiled shape or range is prepared.
        """
        compiled = self._compiled
        binder, device = compiled.binder, compiled.device
        with self._unchanged("warmed up"):
            if inputs is not None:
                return self._warm_up(
                    concrete_calls(inputs, binder, compiled.signatures, device, self._dry_run)
                )
            for signature in compiled.signatures:
                for rung, call in enumerate(ladder(signature, _RUNGS_PER_OCTAVE * (device.type == "cuda"))):
                    # Only the optimum is called often enough to get a CUDA graph to itself.
                    made = made_up(call, signature, binder, device, self._dry_run)
                    warm_up(compiled, self._served, [made], 1 if rung else WARM_UP_CALLS)
        gc.collect()  # Compiling has put a full collection off, and it would stall a request.

    def _dry_run(self, call: Call) -> Any:
        """A call outside any CUDA graph, so that the ops that PyTorch runs can be watched."""
        compiled, (tensors, structure) = self._compiled, call.flatten()
        for program in compiled.programs if compiled.shell is None else ():
            if program.signature.mismatch(tensors, structure) is None:
                with plain_inference(compiled.device), compiled.graphs_preserved():
                    return program.bind(lambda part: part.session())(tensors)
        with plain_inference(compiled.device), compiled.preserved():
            compiled.reload()
            return None if compiled.original is None else call.run(compiled.original)

    def _warm_up(self, calls: Sequence[Call]) -> None:
        warm_up(self._compiled, self._served, calls)

    def profile(self, *args: Any, **kwargs: Any) -> Report:
        """Time each segment on one call's arguments. Returns `report`, with `milliseconds` filled in."""
        with self._unchanged("profiled"), waiting():
            profile(self._compiled, self.report, args, kwargs)
        return self.report

    @property
    def supported_engine(self) -> list[str]:
        """Poros's name for the engine in use."""
        return [self.report.engine]

    @property
    def _bundle(self) -> storage.Bundle:
        with self._unchanged("saved or copied"):
            return storage.Bundle(self._compiled, self.report, self.options)

    def save(
        self, path: str | os.PathLike[str] | BinaryIO, _extra_files: Mapping[str, Any] | None = None
    ) -> None:
        """As `porosx.save`. `torch.jit.save` calls this for a path, and `save_to_buffer` for a file."""
        with compile_lock, self._staying_offloaded():
            storage.save(self._bundle, path, _extra_files)
            if self._access:
                self._access.watch.accept_users()

    @contextlib.contextmanager
    def _staying_offloaded(self) -> Iterator[None]:
        compiled, misses = self._compiled, self.stats.misses
        offloaded = compiled.offloaded
        try:
            yield
        finally:
            if (
                offloaded
                and compiled is self._compiled
                and not compiled.offloaded
                and self.stats.misses == misses
            ):
                compiled.offload()

    def save_to_buffer(self, _extra_files: Mapping[str, Any] | None = None) -> bytes:
        file = io.BytesIO()
        self.save(file, _extra_files)
        return file.getvalue()

    def export_engines(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each engine's raw plan into `folder`, with a manifest. Returns the plans' paths."""
        return storage.export_engines(self._bundle, folder)

    def __prepare_scriptable__(self) -> torch.jit.ScriptModule:
        if self._forward_hooks or self._forward_pre_hooks:
            raise PorosError("a compiled module with forward hooks cannot be scripted; remove them first")
        with compile_lock:
            return storage.to_script(self._bundle)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self.save_to_buffer(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> PorosModule:
        if storage.has_script_original(self._compiled):  # Its state is TorchScript's to copy.
            copied = from_bytes(self.save_to_buffer(), self.options)
        else:
            with compile_lock:
                copied = PorosModule(*storage.duplicate(self._bundle))
        memo[id(self)] = copied
        hooks = {name: table for name, table in vars(self).items() if name.startswith("_forward_")}
        vars(copied).update(copy.deepcopy(hooks, memo))
        return copied

    def _uncompiled(self) -> nn.Module | None:
        """The original model, if calling it is all that a call of this module comes to."""
        compiled = self._compiled
        if compiled.source is None or compiled.home or self._forward_hooks or self._forward_pre_hooks:
            return None
        twin = copy.deepcopy(self)._compiled
        twin.reload()
        return twin.source.module if twin.source else None

    def __copy__(self) -> PorosModule:
        copied = PorosModule(self._compiled, self.report, self.options)
        if self._compiled.source is not None:  # A change through either shows in both.
            copied._premises = self._premises
            copied._share(self._reach())
        return copied

    def extra_repr(self) -> str:
        report = self.report
        return f"{report.model}, {report.engine} on {report.device}, coverage {report.coverage:.0%}"

    # The model's attributes and methods are those of the private copy, and so are changes to them.

    def _reach(self) -> ModelAccess:
        """From here on each call first checks what has been handed out."""
        if (access := self._access) is None:
            with _reaching:
                if (access := self._access) is None:
                    source = cast(Source, self._compiled.source)
                    self._share(access := ModelAccess(self._compiled, source, self._premises))
        return access

    def _change(self) -> str | None:
        """The path of something in the model that is no longer as it was compiled."""
        is_doubted = self._premises is not None and not self._premises.holds()
        return self._reach().change() if self._access or is_doubted else None

    def _share(self, access: ModelAccess) -> None:
        self._forward = access.guarded(self._served, self.stats, self.options.on_shape_miss)
        self._access = access

    def _is_models(self, name: str) -> bool:
        """Whether an attribute of this name would be the model's, and not this module's own."""
        compiled = vars(self).get("_compiled")
        if not (compiled and compiled.source) or name in vars(self) or hasattr(type(self), name):
            return False
        model = compiled.source.module
        if name.startswith("_") and isinstance(model, torch.jit.ScriptModule):
            return bool(model._c.hasattr(name))
        return not name.startswith("__")

    def _is_lost(self, name: str) -> bool:
        """Whether a loaded model had this attribute, and `forward` may have read it."""
        compiled = vars(self).get("_compiled")
        is_own = name in vars(self) or hasattr(type(self), name)
        return compiled is not None and name in compiled.attributes and not is_own

    def __getattr__(self, name: str) -> Any:
        if self._is_models(name) and hasattr(self._model(), name):
            if name in _ADAPTER_METHODS and hasattr(self._model(), "peft_config"):
                from porosx.frontends.refit import adapters

                return adapters.method(self, name)
            return self._reach().get(name, self)
        info = getattr(vars(self).get("_compiled"), "info", None)
        if info is not None and name in info.NAMES and hasattr(info, name):
            return getattr(info, name)
        if self._is_lost(name):
            raise AttributeError(f"the file does not hold {name}; give porosx.load the original as model=")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" and value:
            raise _refusal("training mode is refused", "train the original model")
        if self._is_models(name):
            self._reach().assign(name, lambda: setattr(self._model(), name, value))
        elif self._is_lost(name):
            raise _refusal(f"{name} cannot be set, as the file holds no model", "change your own model")
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_models(name):
            self._reach().assign(name, lambda: delattr(self._model(), name))
        else:
            super().__delattr__(name)

    def _register(self, method: str, name: str, *args: Any, **kwargs: Any) -> None:
        if self._is_models(name):
            self._reach().assign(name, lambda: getattr(self._model(), method)(name, *args, **kwargs))
        else:
            getattr(super(), method)(name, *args, **kwargs)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        self._register("register_buffer", name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._register("register_parameter", name, param)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._register("add_module", name, module)

    def _model(self) -> nn.Module:
        return self._compiled.source.module if self._compiled.source else nn.Module()

    def _exposing(self, method: str, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        if self._compiled.source is not None:
            self._compiled.reload()
            for name, value in getattr(self._model(), method)(*args, **kwargs):
                if value is not self._model():
                    self._reach().watch.expose(value)
                    yield name, value

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self._exposing("named_parameters", *args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self._exposing("named_buffers", *args, **kwargs)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_children()
        yield from self._exposing("named_children")

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """To a parent, which passes `memo`, this is a leaf, so its weights stay offloaded."""
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if memo is None:
            yield from self._exposing("named_modules", None, prefix, remove_duplicate)

    @contextlib.contextmanager
    def _unchanged(self, action: str) -> Iterator[None]:
        """For what works on the engines, and so needs the model to be as it was compiled."""
        if path := self._change():
            raise _refusal(f"{path} has changed, so the module cannot be {action}", "change your own model")
        with self._access.redirect.suspended() if self._access else contextlib.nullcontext():
            yield

    # The engines hold a snapshot of the weights, which only `load_state_dict` replaces.

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Put new weights into the engines, and check the result. On any error the old ones go on serving."""
        from porosx.frontends.refit.swapping import load_state  # It compiles, and so makes these modules.

        return IncompatibleKeys(*load_state(self, state_dict, strict))

    def _exchange(self, serving: Serving) -> Serving:
        """A call reads only `_forward`, so it has all of the old model or all of the new."""
        with _reaching:
            old = {name: vars(self)[name] for name in serving}
            vars(self).update(serving)
        return old

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        device = self._compiled.home or self._compiled.device
        if self._compiled.shell is not None and self._compiled.source is not None:
            self._reach()  # It shows what a TorchScript shell has assigned.
        if keep_vars and self._compiled.source is not None:  # The caller asks for the tensors themselves.
            self._compiled.reload()
            for name, value in self._model().state_dict(keep_vars=True).items():
                self._reach().watch.expose(value)
                destination[prefix + name] = value
            return
        for name, value in self._model().state_dict().items():
            destination[prefix + name] = (
                value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
            )

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """For a parent's `load_state_dict`. A loaded module shows it no keys, so none counts as missing."""
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if own:
            unexpected_keys = args[3]
            unexpected_keys += [
                prefix + key for key in self.load_state_dict(own, strict=False).unexpected_keys
            ]

    def train(self, mode: bool = True) -> PorosModule:
        if mode:
            raise _refusal("train() is refused", "train the original model")
        for child in self._model().modules() if self._access else ():
            if getattr(child, "training", False):  # It was reached for, and put in training mode.
                with self._reach().watch.running_method(), contextlib.suppress(NotImplementedError):
                    child.eval()
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> PorosModule:
        """What `.to`, `.half`, `.cuda` and the like come down to."""
        compiled, model = self._compiled, self._model()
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
    with compile_lock:
        return PorosModule(*storage.read(io.BytesIO(data), options, name))


@functools.cache
def _named(name: str) -> type[PorosModule]:
    """transformers' pipelines tell by the name of a model's class what it can do."""
    return type(name, (PorosModule,), {})


def _refusal(what: str, instead: str) -> PorosError:
    return PorosError(
        f"{what}: a compiled module holds a snapshot of the weights; {instead}, then compile again"
    )
