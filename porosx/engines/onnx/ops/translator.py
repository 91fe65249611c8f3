"""Translate FX nodes into an ONNX graph, one at a time, with torch.onnx's functions and recorder.

`torch.onnx.export` would trace the graph again, which takes seconds and may turn a dynamic size static. Our
graphs already carry every shape and type, so this does only its last step.
"""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir
import onnxscript
import onnxscript.optimizer
import torch
from onnx_ir import DataType, Value
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor
from onnxscript.function_libs.torch_lib import ops as _ops  # noqa: F401  (fills the registry)
from onnxscript.function_libs.torch_lib.registration import default_registry
from torch import fx
from torch.onnx._internal.exporter._building import OpRecorder
from torch.onnx._internal.exporter._tensors import SymbolicTensor
from torch.onnx._internal.fx.passes.type_promotion import TypePromotionTable

from porosx import ir
from porosx.engines.onnx import plans
from porosx.engines.onnx.ops import arithmetic, planar, quantized, spatial, tensors, vectorised  # noqa: F401 (for their translations)
from porosx.engines.onnx.ops.limits import bare_name
from porosx.engines.onnx.ops.repairs import FUSED_WITH_CONVOLUTIONS, repair_of
from porosx.engines.onnx.ops.values import (
    TRANSLATIONS,
    Unsupported,
    cast,
    computed_type,
    op,
    sizes,
    stored_type,
)
from porosx.process import muted

aten = torch.ops.aten
OPSET = 18
_IR_VERSION = 10
_CASTS = (aten.to, aten._to_copy, aten.type_as, aten.detach_, aten.lift_fresh)
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format")
_TYPED_BY_RESULT = (aten.sum, aten.mean, aten.prod, aten.cumsum, aten.softmax, aten.log_softmax)
_JOINS = (aten.cat, aten.concat, aten.concatenate, aten.stack)
_PROMOTED_AS = {
    aten.square: aten.mul,
    aten.multiply: aten.mul,
    aten.subtract: aten.sub,
    aten.__and__: aten.bitwise_and,
    aten.__or__: aten.bitwise_or,
    aten.__xor__: aten.bitwise_xor,
}
_OF_TRUTH = (aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor, aten.any, aten.all)
_FROM_FRONT = {
    aten.embedding: "indices",
    **dict.fromkeys(
        (aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce), "index"
    ),
}
"""The indices that PyTorch does not count from the end, as ONNX would."""
_PLANAR: dict[Any, dict[str, Any]] = {
    spatial.conv: {"form": planar.conv},
    spatial.conv_transpose: {"form": planar.conv_transpose},
    spatial.convolution: {"forms": (planar.conv, planar.conv_transpose)},
}
_ATTRIBUTE_LOG = logging.getLogger("onnx_ir._convenience")  # It warns of each empty list.
_promotions = functools.cache(TypePromotionTable)


class Translator:
    """One ONNX model under construction. Its methods are called inside `recording`."""

    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        graph = onnx_ir.Graph([], [], nodes=[], name="segment", opset_imports={"": OPSET})
        self.model = onnx_ir.Model(graph, ir_version=_IR_VERSION, producer_name="porosx")
        self.values: dict[fx.Node, Any] = {}
        self._weights = 0
        self.convolved: set[fx.Node] = set()
        """The nodes that come from a convolution, with no other product between."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        recorder = OpRecorder(op, {})  # type: ignore[abstract]
        with onnxscript.evaluator.default_as(recorder), muted([_ATTRIBUTE_LOG]):
            yield
        self.model.graph.extend(recorder.nodes)
        self.model.opset_imports.update(
            {node.domain: 1 for node in recorder.nodes if node.domain == "com.microsoft"}
        )
        for identifier, function in recorder.functions.items():
            if not isinstance(function, onnx_ir.Function):
                function = onnx_ir.serde.deserialize_function(function.to_function_proto())
            self.model.functions[identifier] = function
        if self.model.functions:
            InlinePass()(self.model)
        RemoveUnusedNodesPass()(self.model)

    def simplify(self) -> None:
        """Fold the casts and size arithmetic of constants, which hide the patterns that runtimes fuse."""
        logger = logging.getLogger("onnxscript.optimizer._constant_folding")
        was_disabled, logger.disabled = logger.disabled, True  # It warns of each op that it leaves alone.
        try:
            onnxscript.optimizer.fold_constants(self.model, onnx_shape_inference=True)
        finally:
            logger.disabled = was_disabled
        RemoveUnusedNodesPass()(self.model)

    def add_input(self, node: fx.Node) -> None:
        fake = node.meta["val"]
        value = SymbolicTensor(op, name=f"input_{len(self.model.graph.inputs)}")
        self.model.graph.inputs.append(_described(value, fake, stored_type))
        self.values[node] = cast(value, _type(fake, computed_type))

    def add_weight(self, node: fx.Node) -> None:
        tensor = ir.attribute(node).detach()
        value = _described(SymbolicTensor(op, name=f"{plans.WEIGHT}{self._weights}"), tensor, stored_type)
        self._weights += 1
        if plans.is_external(tensor):
            self.model.graph.inputs.append(value)
        else:
            value.const_value = TorchTensor(tensor, name=value.name)
            self.model.graph.register_initializer(value)
        self.values[node] = cast(value, computed_type(tensor.dtype))

    def add_output(self, value: Value, fake: torch.Tensor) -> Value:
        # A node of its own, since the value may be an input, a weight or another output as well.
        result = op.Identity(cast(value, stored_type(fake.dtype)))
        result.name = f"output_{len(self.model.graph.outputs)}"
        self.model.graph.outputs.append(_described(result, fake, stored_type))
        return result

    def add_call(self, node: fx.Node) -> None:
        fake = node.meta["val"]
        if "conv" in bare_name(node) if ir.is_product(node) else self.convolved & {*node.all_input_nodes}:
            self.convolved.add(node)
        if ir.is_scalar(node) and (number := fixed_number(fake)) is not None:
            self.values[node] = number
        elif ir.is_getitem(node):
            self.values[node] = operator.getitem(*self._convert(node.args))
        elif ir.is_scalar(node):
            self.values[node] = _described(self._number(node), fake, computed_type)
        elif isinstance(fake, torch.Tensor):
            self.values[node] = _described(self._call(node), fake, computed_type)
        else:
            results = self._call(node)
            if isinstance(results, Value):  # An ONNX sequence.
                results = [op.SequenceAt(results, index) for index in range(len(fake))]
            pairs = zip(results, fake, strict=True)
            self.values[node] = [_described(result, one, computed_type) for result, one in pairs]

    def _number(self, node: fx.Node) -> Value:
        args = self._convert(node.args)
        if node.target is aten.sym_size.int:
            return op.Gather(op.Shape(args[0]), args[1])
        if node.target is aten.sym_numel.default:
            return op.Size(args[0])
        return arithmetic.on_numbers(node.target, args, _type(node.meta["val"], computed_type))

    def _call(self, node: fx.Node) -> Any:
        target: Any = node.target
        packet = target.overloadpacket
        if packet in _CASTS:
            dtype = node.meta["val"].dtype
            return cast(cast(self._convert(node.args[0]), stored_type(dtype)), computed_type(dtype))
        arguments = self._promoted(node)
        if name := _FROM_FRONT.get(packet):
            arguments[name] = tensors.never_negative(arguments[name])
        if packet in tensors.VARYING_SPLITS and sizes(arguments["self"])[arguments["dim"]] is None:
            x, size, dim = arguments.values()
            return tensors.VARYING_SPLITS[packet](x, size, dim, len(node.meta["val"]))
        plain = TRANSLATIONS.get(target) or TRANSLATIONS.get(packet) or _from_torch_onnx(target)
        if self.runtime == "onnxruntime" and plain in _PLANAR:
            plain = functools.partial(plain, **_PLANAR[plain])
        elif self.runtime == "onnxruntime":
            plain = vectorised.form(packet, plain, next(iter(arguments.values()), None))
        fused = node in self.convolved and bare_name(node) in FUSED_WITH_CONVOLUTIONS
        if not fused and (repair := repair_of(node, self.runtime)):
            return repair(plain, *arguments.values())
        return plain(*arguments.values())

    def _promoted(self, node: fx.Node) -> dict[str, Any]:
        """An op's arguments by name, after the casts that PyTorch makes by itself and ONNX does not."""
        packet = node.target.overloadpacket  # type: ignore[union-attr]
        given, result = ir.arguments(node), ir.tensors(node)[0].dtype
        arguments = {name: self._convert(argument) for name, argument in given.items()}
        names = list(arguments)
        if "sampling_ratio" in arguments:  # RoI pooling adapts at 0 as at -1, of which torch.onnx warns.
            arguments["sampling_ratio"] = max(arguments["sampling_ratio"], 0)
        if packet in _OF_TRUTH:
            return {
                name: cast(x, DataType.BOOL) if isinstance(x, Value) else x for name, x in arguments.items()
            }
        if packet in _TYPED_BY_RESULT:
            arguments.update({names[0]: cast(arguments[names[0]], computed_type(result)), "dtype": None})
        elif packet in _JOINS:
            arguments["tensors"] = [cast(part, computed_type(result)) for part in arguments["tensors"]]
        elif "dtype" in arguments:
            arguments["dtype"] = computed_type(result)
        rule = _promotions().get_rule(_PROMOTED_AS.get(packet, packet))
        if rule is not None and packet not in (*_TYPED_BY_RESULT, *_JOINS):
            fakes = ir.value(given)
            preview = rule.preview_type_promotion(tuple(fakes.values()), dict(fakes))
            for index, dtype in preview.args_dtypes.items():
                arguments[names[index]] = cast(arguments[names[index]], computed_type(dtype))
        return arguments

    def _convert(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self.values[argument]
        if isinstance(argument, list | tuple):
            return [self._convert(item) for item in argument]
        return argument


def _from_torch_onnx(target: Any) -> Callable[..., Any]:
    """torch.onnx's function, taking every schema argument in order, as our own do."""
    if target.name() not in default_registry or not default_registry[target.name()].overloads:
        raise Unsupported(f"ONNX has no form of {target.name()}")

    def translate(*arguments: Any) -> Any:
        names = (argument.name for argument in target._schema.arguments)
        args, kwargs = _without_defaults(target._schema, dict(zip(names, arguments, strict=True)))
        return default_registry[target.name()].overloads[0](*args, **kwargs)

    return translate


def _without_defaults(schema: Any, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call as `torch.export` writes it, since the functions do not all take the later arguments."""

    def matters(argument: Any) -> bool:
        given = arguments[argument.name]
        return isinstance(given, Value) or not argument.has_default_value() or given != argument.default_value

    positional = [argument for argument in schema.arguments if not argument.kwarg_only]
    while positional and not matters(positional[-1]):
        positional.pop()
    keywords = [one.name for one in schema.arguments if one.kwarg_only and matters(one)]
    kwargs = {name: arguments[name] for name in keywords if name not in _PLACEMENT}
    return [arguments[argument.name] for argument in positional], kwargs


def fixed_number(fake: Any) -> int | float | bool | None:
    """The value of a number that is the same in every call."""
    if not isinstance(fake, ir.SYMBOLIC):
        return fake
    expression = fake.node.expr
    return None if expression.free_symbols else fake.node.pytype(expression)


def _type(fake: Any, of_dtype: Callable[[torch.dtype], DataType]) -> DataType:
    if isinstance(fake, torch.Tensor):
        return of_dtype(fake.dtype)
    if isinstance(fake, torch.SymBool):
        return DataType.BOOL
    return DataType.DOUBLE if isinstance(fake, torch.SymFloat) else DataType.INT64


def _described(value: Value, fake: Any, of_dtype: Callable[[torch.dtype], DataType]) -> Value:
    """The value, with the type and shape that PyTorch gives it."""
    shape: Sequence[Any] = fake.shape if isinstance(fake, torch.Tensor) else ()
    value.dtype = _type(fake, of_dtype)
    value.shape = onnx_ir.Shape([str(size) if (n := fixed_number(size)) is None else n for size in shape])
    return value
