"""A dry run that stops a made-up call before it reaches a kernel that may not be defined for its values."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch import nn

from porosx.calls.inputs import domains
from porosx.calls.signature import Call
from porosx.errors import summary
from porosx.process import force_eager, with_tensors
from porosx.utils.compat import TorchDispatchMode

_CONTROL_FLOW = ("cond", "while_loop")


class DomainError(IndexError, RuntimeError):
    """It is both of the errors that PyTorch raises for such values on a CPU, which a model may catch."""


class Trust(enum.Enum):
    """What an op of unknown domain may be given, besides what it has been given before."""

    NOTHING = enum.auto()
    FLOATS = enum.auto()
    """Any floats and booleans, and zeros as integers."""
    ALL = enum.auto()


class DomainCheck:
    """For the calls of one model. It remembers what trusted calls gave the ops of unknown domain."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self.refused = False
        """Whether the last call was stopped, whatever the model or TorchScript then made of the error."""
        self._failure = ""

    def reason(self, error: Exception) -> str:
        """Why the last call failed. TorchScript drops the text of an error from a dispatch mode."""
        text = summary(error)
        return (self._failure or text) if text == "RuntimeError:" else text

    @contextlib.contextmanager
    def checking(self, trust: Trust = Trust.NOTHING) -> Iterator[None]:
        # Dynamo, met under a dispatch mode, would give up on that code for the rest of the process.
        self.refused, self._failure = False, ""
        with force_eager(), torch.jit.optimized_execution(False), _Mode(self, trust):
            yield
        if self.refused and trust is not Trust.ALL:
            raise DomainError("an op was given values outside its domain")

    def passes(self, run: Callable[[], Any], trust: Trust = Trust.NOTHING) -> bool:
        """Whether `run` comes to its end under the check."""
        try:
            with self.checking(trust):
                run()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Each model has its own way of refusing a call.
            return False
        return True

    def _objection(self, op: Any, args: Any, kwargs: dict[str, Any], trust: Trust) -> str | None:
        if rule := domains.rule_for(op):
            return next((wrong for holds, wrong in rule(*args, **kwargs) if not holds.all()), None)
        doubtful = domains.without_known_domain(op, args, kwargs)
        if not doubtful:
            return None
        digest = _digest(op, domains.tensors_in((args, kwargs)), doubtful)
        if digest not in self._seen and trust is not Trust.ALL:
            integers = filter(domains.is_integer, doubtful)
            if trust is Trust.NOTHING or any(tensor.any() for tensor in integers):
                return "it is not known which values it accepts"
        self._seen.add(digest)
        return None


def room_for(function: Callable[..., Any], calls: Sequence[Call]) -> int:
    """How many valid calls a model takes in a row. Its state may run out, as a key-value cache does.

    The caller restores the state.
    """
    for count, call in enumerate(calls):
        if not DomainCheck().passes(functools.partial(call.clone().run, function), Trust.ALL):
            return count or len(calls)  # The first is valid, so the model does not run under a dispatch mode.
    return len(calls)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, check: DomainCheck, trust: Trust) -> None:
        super().__init__()
        self._check, self._trust = check, trust

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off already, and torch's wrapper would take a second to import it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_tensors(func, args), kwargs or {}
        if domains.op_name(func) in _CONTROL_FLOW:
            return func(*(self._inside(arg) if callable(arg) else arg for arg in args), **kwargs)
        if _arrives_whole(func, args):
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if objection := self._check._objection(func, args, kwargs, self._trust):
            self._check.refused = True
            self._check._failure = f"{domains.op_name(func).removeprefix('aten::')}: {objection}"
            raise DomainError(self._check._failure)
        try:
            return func(*args, **kwargs)
        except Exception as error:
            self._check._failure = summary(error)
            raise

    def _inside(self, branch: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> Any:
            with self:
                return branch(*args)

        return checked


def _arrives_whole(op: Any, args: Any) -> bool:
    """In inference mode an op such as `one_hot` is not split into the ops that have rules."""
    return (
        torch.is_inference_mode_enabled()
        and hasattr(op, "decompose")
        and any(map(domains.is_integer, domains.tensors_in(args)))
    )


def _digest(op: Any, tensors: list[torch.Tensor], by_value: list[torch.Tensor]) -> bytes:
    shapes = [None if tensor.is_nested else (tensor.dtype, tensor.shape) for tensor in tensors]
    digest = xxhash.xxh3_128(repr((str(op), shapes)).encode())
    for tensor in by_value:
        if isinstance(tensor, nn.Parameter) or tensor.is_nested:
            continue
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = dense.resolve_conj().resolve_neg().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.digest()
