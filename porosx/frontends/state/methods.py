"""Sends the calls that a model's other methods make of the model to its compiled module."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn

from porosx.calls.structure import flatten
from porosx.capture.copying import outer_modules
from porosx.errors import warn

_REPLACED = "_porosx_forward"
_redirects: weakref.WeakValueDictionary[int, Redirect] = weakref.WeakValueDictionary()
"""By the model's id, so that neither the model nor a copy of it holds the engines."""


class _Thread(threading.local):
    suspended = False


class Redirect:
    """Once installed, `model(...)` and `model.forward(...)` call the compiled module, except inside it."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.thread = model, _Thread()
        self.target: Callable[[], nn.Module | None] = lambda: None
        self._warned: set[str] = set()

    @property
    def is_installed(self) -> bool:
        return _redirects.get(id(self.model)) is self

    def install(self) -> None:
        model, attributes = self.model, vars(self.model)
        _redirects[id(model)] = self
        if isinstance(model, torch.jit.ScriptModule):
            return
        weakref.finalize(self, uninstall, weakref.ref(model))
        attributes["_compiled_call_impl"] = types.MethodType(_call, model)
        own = attributes.get("forward")
        if not hasattr(own, "redirects"):  # A copy of a model has it already.
            attributes[_REPLACED] = own
            attributes["forward"] = types.MethodType(_forward_like(model.forward), model)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.thread.suspended = self.thread.suspended, True
        try:
            yield
        finally:
            self.thread.suspended = before

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def run(self, plain: Callable[..., Any], with_hooks: bool, args: Any, kwargs: Any) -> Any:
        module, model = self.target(), self.model
        if module is None or self.thread.suspended:
            return plain(*args, **kwargs)
        if type(model).__call__ is not nn.Module.__call__:
            why = "its class has a __call__ of its own, which was compiled with forward"
        elif not with_hooks and (model._forward_hooks or model._forward_pre_hooks):
            why = "self.forward(...) skips the model's hooks, which were compiled with it"
        elif torch.is_grad_enabled() and any(one.requires_grad for one in flatten((args, kwargs))[0]):
            why = "its arguments require gradients"
        else:
            return (module if with_hooks else module.forward)(*args, **kwargs)
        self.warn_once(f"a method's call of the model is not accelerated: {why}")
        with self.suspended():
            return plain(*args, **kwargs)


def uninstall(reference: weakref.ref[nn.Module]) -> None:
    """Its bound methods make a cycle, in which the weights would wait for the garbage collector."""
    if (model := reference()) is not None:
        attributes = vars(model)
        attributes.pop("_compiled_call_impl", None)
        if hasattr(attributes.get("forward"), "redirects"):
            del attributes["forward"]
        if (own := attributes.pop(_REPLACED, None)) is not None:
            attributes.setdefault("forward", own)


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    redirect = _redirects.get(id(model))
    return (
        redirect.run(model._call_impl, True, args, kwargs) if redirect else model._call_impl(*args, **kwargs)
    )


def _forward_like(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        plain = vars(model)[_REPLACED] or functools.partial(type(model).forward, model)
        redirect = _redirects.get(id(model))
        return redirect.run(plain, False, args, kwargs) if redirect else plain(*args, **kwargs)

    with contextlib.suppress(ValueError, TypeError):  # Libraries choose the arguments by the signature.
        signature = inspect.signature(original)
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    vars(forward)["redirects"] = True
    return forward


def is_method(value: Any) -> bool:
    """Whether calling it may run the model or change it."""
    if isinstance(value, types.FunctionType | functools.partial):
        return bool(outer_modules(value))
    if isinstance(value, types.MethodType):
        return not isinstance(value.__self__, type)
    return isinstance(value, torch.ScriptMethod)


def why_not_accelerated(model: Any, name: str, method: Any) -> str | None:
    """For a method whose calls of the model cannot reach the engines."""
    if name == "generate" and hasattr(model, "generation_config"):
        return "that takes a model of transformers 5 or later, and not a wrapper around one"
    if isinstance(method, torch.ScriptMethod):
        calls = cast(Any, method.graph).findAllNodes("prim::CallMethod")
        own = {call.s("name") for call in calls if call.inputsAt(0).node().kind() == "prim::Param"} - {name}
        if "forward" in own or any(why_not_accelerated(model, one, model._c._get_method(one)) for one in own):
            return "TorchScript calls forward itself"
    return None
