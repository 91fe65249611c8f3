"""One region as plain TorchScript: guards, then a program's engines and ops, else the original."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from porosx import ir
from porosx.calls.assumptions import Assumptions
from porosx.calls.signature import Signature
from porosx.calls.structure import walk
from porosx.capture.emitter import SCOPE, Emitter, literal
from porosx.engines import engine_class
from porosx.ir import engine_call
from porosx.ir.arithmetic import number_type
from porosx.ir.serialization import TensorTable
from porosx.runtime.program import Part, Program
from porosx.storage.script_parameters import ScriptParameter, given_for
from porosx.storage.script_types import NAMED_TUPLES, TENSOR, Type, from_structure, unify
from porosx.storage.script_values import SourceValue, emit_flatten, emit_unflatten

_SHARES_MEMORY = """
def _shares_memory(self, a: Tensor, b: Tensor) -> bool:
    if a.numel() == 0 or b.numel() == 0:
        return False
    return a.as_strided([1], [1], 0).is_set_to(b.as_strided([1], [1], 0))

def _apart(self, inputs: List[Tensor], written: List[int], state: List[Tensor]) -> bool:
    apart = True
    for index, tensor in enumerate(inputs):
        for other in written:
            apart = apart and (other == index or not self._shares_memory(tensor, inputs[other]))
        for held in state:
            apart = apart and not self._shares_memory(tensor, held)
    return apart
"""
_HAS_DENSE_STRIDES = """
def _has_dense_strides(self, tensor: Tensor) -> bool:
    dense, step = True, 1
    for axis in range(tensor.dim() - 1, -1, -1):
        dense = dense and tensor.stride(axis) == step
        step *= max(tensor.size(axis), 1)
    return dense
"""
# TorchScript gives an undefined tensor, which has no elements, where there is no gradient.
_IS_DETACHED = """
def _is_detached(self, tensor: Tensor) -> bool:
    grad = tensor.grad
    return not tensor.requires_grad and (grad is None or grad.numel() == 0)
"""
# A dict tells tensors apart by identity.
_ARE_DISTINCT = """
def _are_distinct(self, tensors: List[Tensor]) -> bool:
    return len({tensor: 0 for tensor in tensors}) == len(tensors)
"""
MISS = "this call differs from what was compiled, and {}. Compile with such an example"


@dataclass(frozen=True)
class StoredPart:
    """A part as the file holds it: its plan as a tensor, and its graph with the constants on their device."""

    plan: torch.Tensor
    graph: fx.GraphModule | None


class ScriptWriter:
    """Collects the methods of one module, and the tensors that they read."""

    def __init__(
        self,
        parameters: Sequence[ScriptParameter],
        device: torch.device,
        stored: Callable[[Part], StoredPart],
        home: torch.device | None = None,
    ) -> None:
        self.parameters, self.device, self.home = parameters, device, home
        self._stored = stored
        self._table = TensorTable()
        self._weights: list[list[torch.Tensor]] = []
        self._methods: list[str] = []
        self._forward: list[str] = []
        self._returns = ""

    def call(self, child: str) -> str:
        return f"self.{child}.forward({', '.join(one.argument() for one in self.parameters)})"

    def add_programs(self, programs: Sequence[Program], result: Type | None) -> None:
        """Run the first that fits. Without a `result` type, the programs' outputs give it."""
        of = result or unify(from_structure(p.outputs, iter(_output_types(p))) for p in programs)
        for program in programs:
            tensors, fits = self._guard(program.signature, self._memory_checks(program))
            run = self._program(program, of)
            self._forward += [f"if {fits}:", f"    return self.{run}({_tensor_list(tensors)})"]
        self._returns = f" -> {of}"

    def add_branch(self, signatures: Sequence[Signature], expression: str) -> None:
        fits = " or ".join(self._guard(signature)[1] for signature in signatures)
        self._forward += [f"if {fits}:", f"    return {expression}"]

    def add_return(self, expression: str) -> None:
        self._forward.append(f"return {expression}")

    def add_error(self, message: str) -> None:
        self._forward.append(f"raise RuntimeError({message!r})")

    def add_example_inputs(self, signature: Signature) -> None:
        made = iter(
            f"torch.{'randn' if spec.dtype.is_floating_point else 'ones'}("
            f"torch.jit.annotate(List[int], {list(signature.shape_range(spec).opt)}), "
            f"dtype={literal(spec.dtype)}, device={self._device(spec.device)})"
            for spec in signature.tensors
        )
        values = {}
        for parameter, structure in self._in_call_order(signature):
            leaves = [SourceValue(next(made), TENSOR) for _, part in walk(structure) if part[0] == "leaf"]
            values[parameter] = emit_unflatten(leaves, parameter.type, structure)
        items = "".join(f"{values[parameter]}, " for parameter in self.parameters)
        self._methods.append(_method("example_inputs(self)", [f"return ({items})"]))

    def finish(
        self, children: Mapping[str, nn.Module], attributes: Mapping[str, Any]
    ) -> torch.jit.ScriptModule:
        holder = nn.Module()
        holder.training = False
        holder.anchor = torch.empty(0, device=self.device)
        holder.tensors = torch.jit.Attribute(self._table.tensors, list[torch.Tensor])  # type: ignore[assignment]
        holder.weights = torch.jit.Attribute(self._weights, list[list[torch.Tensor]])  # type: ignore[assignment]
        for name, value in {**children, **attributes}.items():
            setattr(holder, name, value)
        module = torch.jit._recursive.create_script_module(holder, lambda _: (), share_types=False)
        declared = "".join(f", {parameter.declaration()}" for parameter in self.parameters)
        forward = _method(f"forward(self{declared}){self._returns}", self._forward)
        module._c._define(
            module._concrete_type, "\n".join([*self._methods, forward]), (SCOPE | NAMED_TUPLES).get
        )
        return module

    def _define(self, kind: str, declaration: str, lines: Sequence[str]) -> str:
        name = f"_{kind}_{len(self._methods)}"
        self._methods.append(_method(f"{name}(self{declaration}", lines))
        return name

    def _tensor(self, tensor: torch.Tensor) -> str:
        return f"self.tensors[{self._table.add(tensor)}]"

    def _device(self, device: torch.device) -> str:
        """The model's own device is that of a tensor, so that it follows `map_location`."""
        return "self.anchor.device" if device == self.device else literal(device)

    def _in_call_order(self, signature: Signature) -> list[tuple[ScriptParameter, Any]]:
        """Each parameter and what it is given, in the order of the signature's tensors."""
        (_, positional), (_, keywords, _) = signature.structure[1]
        rank = {name: len(positional) + index for index, name in enumerate(keywords)}
        numbered = sorted(enumerate(self.parameters), key=lambda one: rank.get(one[1].keyword, one[0]))
        return [(one, given_for(signature, index, one.keyword) or one.default) for index, one in numbered]

    def _guard(self, signature: Signature, further: Sequence[str] = ()) -> tuple[list[str], str]:
        """The expressions for a call's tensors, and for whether the call is inside the signature."""
        checks: list[str] = []
        tensors = [
            tensor
            for parameter, structure in self._in_call_order(signature)
            for tensor in emit_flatten(parameter.name, parameter.type, structure, checks)
        ]
        fits: list[str] = []
        sizes: dict[str, str] = {}
        for index, spec in enumerate(signature.tensors):
            tensor = f"inputs[{index}]"
            places = [spec.device, *([self.home] if self.home and spec.device == self.device else [])]
            fits.append(" or ".join(f"{tensor}.device == {self._device(place)}" for place in places))
            kind = {"dtype": spec.dtype, "layout": torch.strided, "dim()": len(spec.shape)}
            fits += [f"{tensor}.{name} == {literal(value)}" for name, value in kind.items()]
            for axis, wanted in enumerate(spec.shape):
                size = f"{tensor}.size({axis})"
                if isinstance(wanted, str) and sizes.setdefault(wanted, size) == size:
                    low, _, high = signature.symbols[wanted]
                    fits.append(f"{low} <= {size} and {size} <= {high}")
                else:
                    fits.append(f"{size} == {sizes.get(str(wanted), wanted)}")
        fits += [
            re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), one) for one in signature.conditions
        ]
        fits += [*self._assumption_checks(signature.assumptions), *further]
        lines = ["fits = True", *(f"fits = fits and ({one})" for one in fits), "return fits"]
        name = self._define("fits", ", inputs: List[Tensor]) -> bool", lines)
        return tensors, "(" + " and ".join([*checks, f"self.{name}({_tensor_list(tensors)})"]) + ")"

    def _memory_checks(self, program: Program) -> list[str]:
        """The graph was traced on dense inputs that share no memory."""
        checks = self._assumption_checks(program.dense)
        if program.written or program.state:
            self._include(_SHARES_MEMORY)
            written = f"torch.jit.annotate(List[int], {sorted(program.written)})"
            checks.append(f"self._apart(inputs, {written}, {_tensor_list(map(self._tensor, program.state))})")
        return checks

    def _assumption_checks(self, assumed: Assumptions) -> list[str]:
        """All but the order of keywords, attributes and classes, which TorchScript does not pass on."""
        checks = [
            *(f"inputs[{index}].is_contiguous()" for index in assumed.contiguous),
            *(f"self._has_dense_strides(inputs[{index}])" for index in assumed.strides),
            *(f"inputs[{index}].storage_offset() == 0" for index in assumed.offset),
            *(f"self._is_detached(inputs[{index}])" for index in assumed.detached),
            *["not torch.is_grad_enabled()"] * assumed.no_grad,
        ]
        if assumed.no_inference:
            checks.append(
                "not any([torch.ops.aten.is_inference(one) for one in inputs + [torch.empty([0])]])"
            )
        if assumed.same:
            checks += [
                f"inputs[{at}] is inputs[{first}]" for at, first in enumerate(assumed.same) if at != first
            ]
            assumed = assumed._replace(distinct=tuple(sorted(set(assumed.same))))
        if assumed.detached:
            self._include(_IS_DETACHED)
        if assumed.strides:
            self._include(_HAS_DENSE_STRIDES)
        if assumed.distinct:
            self._include(_ARE_DISTINCT)
            checks.append(f"self._are_distinct({_tensor_list(f'inputs[{i}]' for i in assumed.distinct)})")
        return checks

    def _include(self, methods: str) -> None:
        if methods not in self._methods:
            self._methods.append(methods)

    def _program(self, program: Program, result: Type) -> str:
        parts = [self._part(part) for part in program.parts]
        emitter = Emitter(
            self._tensor,
            self._device,
            {engine_call: lambda index, tensors: f"self.{parts[int(index)]}({tensors})"},
        )
        specs = program.signature.tensors
        inputs = [f"input_{index}" for index in range(len(specs))]
        lines = []
        for index, (spec, node) in enumerate(zip(specs, ir.placeholders(program.graph), strict=True)):
            has_no_grad = not (spec.dtype.is_floating_point or spec.dtype.is_complex)
            as_given = has_no_grad and all(user.target is engine_call for user in node.users)
            lines.append(
                f"{inputs[index]} = inputs[{index}]"
                + ".detach()" * (not as_given)
                + f".to({self._device(spec.device)})" * bool(self.home)
            )
        body, outputs = emitter.emit(program.graph, inputs)
        if program.views is not None:
            names = [f"output_{index}" for index in range(len(outputs))]
            body += [f"{name} = {one}" for name, one in zip(names, outputs, strict=True)]
            replayed, outputs = emitter.emit(program.views, [*inputs, *names], "view_")
            body += replayed
        types = _output_types(program)[: len(outputs)]
        if self.home and specs:
            body += [f"inputs[{index}].detach().copy_({inputs[index]})" for index in program.props.written]
            outputs = [
                f"{one}.to(inputs[0].device)" if of == TENSOR else one
                for one, of in zip(outputs, types, strict=True)
            ]
        value = emit_unflatten(list(map(SourceValue, outputs, types)), result, program.outputs)
        return self._define(
            "program", f", inputs: List[Tensor]) -> {result}", [*lines, *body, f"return {value}"]
        )

    def _part(self, part: Part) -> str:
        stored = self._stored(part)
        arguments = [repr(part.engine), self._tensor(stored.plan), "inputs"]
        if stored.graph is not None and engine_class(part.engine).external_weights:
            arguments.append(f"self.weights[{len(self._weights)}]")
            self._weights.append(ir.constants(stored.graph))
        lines = [
            f"results = torch.ops.porosx.run({', '.join(arguments)})",
            "if len(results) > 0:",
            "    return results",
        ]
        if stored.graph is None:
            lines.append(
                f"raise RuntimeError({f'this ONNX model needs {part.engine}, which cannot run it here'!r})"
            )
        else:
            inputs = [f"inputs[{index}]" for index in range(len(ir.placeholders(stored.graph)))]
            body, outputs = Emitter(self._tensor, self._device).emit(stored.graph, inputs)
            owned = [f"{one}.clone(memory_format={literal(torch.contiguous_format)})" for one in outputs]
            lines += [*body, f"return {_tensor_list(owned)}"]
        return self._define("segment", ", inputs: List[Tensor]) -> List[Tensor]", lines)


def _output_types(program: Program) -> list[Type]:
    numbers = map(number_type, ir.outputs(program.graph))
    return [Type(number.__name__) if number else TENSOR for number in numbers]


def _tensor_list(tensors: Iterable[str]) -> str:
    return f"[{', '.join(tensors)}]"


def _method(head: str, lines: Sequence[str]) -> str:
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n"
