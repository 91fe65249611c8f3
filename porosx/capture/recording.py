"""The torch function mode between a model's Python and the tracer, which makes the graph obey `porosx.ir`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.amp import autocast_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode

from porosx import ir
from porosx.calls.assumptions import overrides_functions
from porosx.capture import prequantized
from porosx.capture.location import Locator
from porosx.capture.observing import (
    MEMORY_READS,
    TensorReads,
    asks_identity,
    called_by_user,
    caller_of,
    is_tried,
    name_of,
)
from porosx.capture.plain_types import inside_op
from porosx.capture.text import is_used, specialising_on_text
from porosx.capture.tracing import Tracer
from porosx.errors import CaptureError
from porosx.ir.aliasing import storage
from porosx.ir.shape_functions import original_name
from porosx.utils.compat import (
    DisableAutocast,
    FakeTensor,
    HigherOrderOperator,
    is_any_autocast_enabled,
    set_grad_enabled,
    tree_map_only,
)

aten = torch.ops.aten
Tensor = torch.Tensor

_RECURRENT: dict[Any, ir.OpOverload] = {
    torch.lstm: aten.lstm.input,
    torch.gru: aten.gru.input,
    torch.rnn_tanh: aten.rnn_tanh.input,
    torch.rnn_relu: aten.rnn_relu.input,
    **{op: op for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)},
}
_SAMPLERS = (torch.grid_sampler, aten.grid_sampler, aten.grid_sampler.default)
_LAYERS = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.batch_norm, F.layer_norm, F.group_norm, F.gelu}
_ARITHMETIC = {
    *(Tensor.add, Tensor.sub, Tensor.mul, Tensor.div, Tensor.neg, Tensor.pow, Tensor.mean, Tensor.to),
    *(Tensor.float, Tensor.contiguous, Tensor.view, Tensor.reshape, Tensor.transpose, Tensor.permute),
    *(Tensor.unsqueeze, Tensor.expand, Tensor.__getitem__, torch.rsqrt, torch.cat, torch.addmm, F.silu),
    *(Tensor.index_copy_, F.scaled_dot_product_attention, F.dropout),
}
"""The rest of a transformer's layer. Only on symbolic sizes is tracing these slower than the cache."""
_LEAVES = (type(None), bool, int, float, torch.dtype, torch.SymInt)
_READS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
_FLAG_TESTS = {Tensor.__getitem__, Tensor.__eq__, Tensor.eq}
_CONVERSIONS = {"numpy", "__array__", "__dlpack__", "__format__", "__complex__"}
# These leave no node: gradients are never needed, and casts take the place of autocast.
_SWITCHES = {set_grad_enabled, autocast_mode._enter_autocast, autocast_mode._exit_autocast}
# Code that tries one form of a call and then another meets these in eager too.
_MISUSES = (TypeError, AttributeError, IndexError)
_NOISE = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range", "profiler::")


class RecordingMode(TorchFunctionMode):
    """Lifts the model's own tensors, notes where each op comes from, and inlines autocast."""

    def __init__(self, tracer: Tracer, root: nn.Module, state: Collection[Tensor], prefix: str) -> None:
        super().__init__()
        self._tracer = tracer
        self._recorder: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self._graph: fx.Graph = self._recorder.graph
        self._locator = Locator(root, prefix)
        self._state = set(map(storage, state))
        self._in_python = True
        self._reads = TensorReads()
        self._failure: Exception | None = None
        """The first error that the model was given. If it catches that, it goes where eager may not."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Record, and hold the graph to every decision that the model's Python takes on a size."""
        env, sizes = self._tracer.sizes.env, self._tracer.sizes
        evaluate = env.evaluate_sym_node
        decisions: list[tuple[SymNode, Any]] = []

        def decide(node: SymNode, *args: Any, **kwargs: Any) -> Any:
            try:
                result = evaluate(node, *args, **kwargs)
            except Exception as error:
                self._failure = self._failure or (error if self._in_python else None)
                raise
            if self._in_python and node.expr.free_symbols <= sizes.ranges.keys():
                decisions.append((node, result))
            return result

        env.evaluate_sym_node = decide  # type: ignore[method-assign, assignment]
        try:
            with self._reads.noting_attributes(self._tracer.given), specialising_on_text(), self:
                yield
        finally:
            del env.evaluate_sym_node
        if self._failure is not None:
            raise self._failure
        with self._tracer.suspended():
            self._tracer.assumptions = self._reads.assumptions(self._graph)
            for node, result in decisions:
                if node.is_bool():
                    sizes.require(torch.SymBool(node if result else node.sym_not()))
                else:
                    number: Any = (torch.SymInt if node.is_int() else torch.SymFloat)(node)
                    sizes.require(number == (int(result) if node.is_int() else float(result)))
        self._drop_noise()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        try:
            for kind in filter(overrides_functions, types):
                raise CaptureError(f"it uses a {kind.__name__}, a subclass with its own __torch_function__")
            if (name in MEMORY_READS or TensorReads.covers(name)) and called_by_user(sys._getframe(1)):
                if not any(isinstance(arg, FakeTensor) for arg in args) and name in MEMORY_READS:
                    with self._tracer.suspended():
                        return func(*args, **kwargs or {})
                self._observe(name, args, kwargs or {})
            if name in ("view", "view_as") and is_tried(sys._getframe(1)):  # It fails on other strides.
                self._observe("stride", args[:1], {})
            if name in ("__repr__", "__format__") and is_used(caller_of(sys._getframe(1))):
                raise CaptureError("it uses the text of a tensor, which depends on its values")
            result = self._record(func, args, kwargs or {})
            if func is Tensor.contiguous and result is args[0] and (node := self._node(result)):
                self._tracer.left_dense.append(node)
                if asks_identity(sys._getframe(1)):
                    self._observe("is_contiguous", args, kwargs or {})
            return result
        except Exception as error:
            if not isinstance(error, _MISUSES) or func in _READS or name in _CONVERSIONS:
                # `view` fails in eager for the strides that it fails for here, and `reshape` comes next.
                self._failure = self._failure or (None if func is Tensor.view else error)
            raise

    def _observe(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> None:
        if name in MEMORY_READS:
            raise CaptureError(f"it reads a tensor's {name}, which differs from call to call")
        if node := self._node(args[0]):
            self._reads.add(name, node, len(args) > 1 or bool(kwargs))

    def _node(self, tensor: Tensor) -> fx.Node | None:
        slot = get_proxy_slot(tensor, self._recorder, None) if isinstance(tensor, FakeTensor) else None
        return slot.proxy.node if slot else None

    def _record(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if func in _SWITCHES:
            return None
        if isinstance(func, HigherOrderOperator):
            return self._inline(func, args, kwargs)
        if func is aten._assert_scalar.default:
            return torch._check(args[0])
        if func in _READS and self._is_constant(args[0]):
            with self._tracer.suspended():
                self._tracer.read.add(storage(args[0]))
                return func(*args)
        if func in _FLAG_TESTS and type(args[-1]) is int and self._is_flag(args[0]):
            with self._tracer.suspended():
                self._tracer.read.add(storage(args[0]))
                return func(*args)
        last = next(iter(reversed(self._graph.nodes)), None)
        self._in_python = False
        try:
            with inside_op():
                result = self._call(func, self._lift(args), self._lift(kwargs) if kwargs else {})
                self._annotate(last)
        finally:
            self._in_python = True
        return result

    def _lift(self, value: Any) -> Any:
        """With fakes for the model's own tensors. The usual arguments are spared a slow `tree_map`."""
        if isinstance(value, Tensor):
            return self._tracer.constant(value)
        if type(value) in (tuple, list):
            return type(value)(map(self._lift, value))
        return value if type(value) in _LEAVES else tree_map_only(Tensor, self._tracer.constant, value)

    def _is_constant(self, tensor: Tensor) -> bool:
        with self._tracer.suspended():
            is_fake = isinstance(tensor, FakeTensor)
            return not is_fake and storage(tensor) not in self._state

    def _is_flag(self, tensor: Tensor) -> bool:
        """One byte that no call writes, as in a fake quantiser's `if self.enabled[0] == 1`."""
        with self._tracer.suspended():
            is_byte = tensor.dtype == torch.uint8 and tensor.is_cpu
            return is_byte and self._is_constant(tensor) and tensor.numel() == 1

    def _call(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if (name := name_of(func).removesuffix(".default")) in prequantized.NAMES:
            result = prequantized.rewrite(name, args, kwargs, self._tracer, self._state)
            if result is not NotImplemented:
                return result
        if func in _RECURRENT and isinstance(args[3], bool):  # Otherwise it is a packed sequence.
            op = _RECURRENT[func]
            return self._tracer.call(op, [list(a) if isinstance(a, tuple) else a for a in args], kwargs)
        if func is F.grid_sample:
            return self._tracer.call(aten.grid_sampler.default, _sampling(*args, **kwargs), {})
        if func in _SAMPLERS:
            return self._tracer.call(aten.grid_sampler.default, args, kwargs)
        if getattr(func, "__self__", None) is Tensor.data:
            if func.__name__ != "__get__":
                raise CaptureError("it assigns to a tensor's .data")
            return args[0].detach()
        cache = self._tracer.cache
        if (is_plain := cache.symbolic and func in _ARITHMETIC) or func in _LAYERS:
            return cache.call(func, args, kwargs, lambda: func(*args, **kwargs), views=is_plain)
        return func(*args, **kwargs)

    def _inline(self, op: HigherOrderOperator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        with self:
            if op.name() == "wrap_with_set_grad_enabled":
                return args[1](*args[2:], **kwargs)
            if op.name() == "wrap_with_autocast":
                with torch.autocast(*args[:4]):
                    return args[4](*args[5:], **kwargs)
        raise CaptureError(f"it uses {op.name()}, which no straight-line graph can hold")

    def _annotate(self, last: fx.Node | None) -> None:
        """Give an origin to each op recorded since `last`."""
        ops = []
        for node in reversed(self._graph.nodes):
            if node is last:
                break
            if isinstance(node.target, ir.OpOverload) and not ir.is_scalar(node):
                ops.append(node)
        place = self._locator.here() if ops else ("", "")
        for node in ops:
            node.meta["origin"] = ir.Origin(original_name(node), *place)
            if is_any_autocast_enabled():
                self._cast_arguments(node)

    def _cast_arguments(self, node: fx.Node) -> None:
        """Autocast works below the level that is recorded. Its casts show in the op's result."""
        results = [tensor for tensor in ir.tensors(node) if tensor.is_floating_point()]
        if not results or not torch.is_autocast_enabled(results[0].device.type):
            return
        dtype = results[0].dtype

        def cast(arg: fx.Node) -> fx.Node:
            tensor: Any = arg.meta.get("val")
            eligible = isinstance(tensor, Tensor) and tensor.is_floating_point()
            if not eligible or tensor.dtype in (dtype, torch.float64):
                return arg
            added = self._graph.call_function(aten.to.dtype, (arg, dtype))
            added.meta.update(val=tensor.to(dtype), origin=node.meta["origin"])
            return added

        with self._tracer.suspended(), self._tracer.mode, DisableAutocast():
            if _is_autocast(node, results[0]):
                with self._graph.inserting_before(node):
                    node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), cast)

    def _drop_noise(self) -> None:
        for node in reversed(self._graph.nodes):
            if node.op != "call_function":
                continue
            if isinstance(node.target, ir.OpOverload):
                if ir.op_name(node).startswith(_NOISE):
                    self._graph.erase_node(node)
            elif node.target in _SWITCHES:
                self._graph.erase_node(node)
            elif not ir.is_getitem(node) and not ir.is_scalar(node):
                raise CaptureError(f"it uses {ir.op_name(node)}, which is not an operator")


def _sampling(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool | None) -> list[Any]:
    """The arguments of `F.grid_sample` as its op takes them."""
    interpolation = ("bilinear", "nearest", "bicubic").index(mode)
    padding = ("zeros", "border", "reflection").index(padding_mode)
    return [x, grid, interpolation, padding, bool(align_corners)]


def _is_autocast(node: fx.Node, result: Tensor) -> bool:
    """Whether autocast has a rule for the op, or for one that it is made of."""
    assert isinstance(node.target, ir.OpOverload)
    key = f"Autocast{result.device.type.upper()}"
    if torch._C._dispatch_has_kernel_for_dispatch_key(node.target.name(), key):
        return True
    try:
        plain = node.target(*ir.value(node.args), **ir.value(node.kwargs))
    except RuntimeError:
        return True
    return (plain if isinstance(plain, Tensor) else plain[0]).dtype != result.dtype
