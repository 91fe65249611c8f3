"""Run float32 work in the type that `use_fp16` or `use_bf16` asks for, by explicit casts.

Products take the low type, and most other ops follow their arguments (`precision_rules`). Inputs, outputs,
written memory and unknown ops keep their types, and so does every op whose values would not fit.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.fake_tensors import TensorMetadata
from porosx.passes import overflow
from porosx.passes import precision_rules as rules
from porosx.passes.attention_masks import masked_scores, prepare_masks
from porosx.passes.editing import aten, drop_constants, judge_peaks, operands, source
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory
from porosx.utils.compat import tree_map_only

HEADROOM = 4
"""A value within this factor of the largest number of the low type counts as overflowing it."""


class Need(enum.IntEnum):
    """What a float32 value of the model asks of the ops that read it."""

    NOTHING = enum.auto()
    LOW = enum.auto()
    """It comes from work in the low type, which its readers should carry on."""
    DIGITS = enum.auto()
    """Arithmetic on it is done in float32, until it meets a value of the low type or a product."""
    RANGE = enum.auto()
    """It may hold numbers too large for the low type, as a mask does."""


def lower_precision(graph: fx.GraphModule, context: PassContext) -> None:
    dtype = context.options.compute_dtype
    if dtype is None:
        return
    factors = prepare_masks(graph)
    memory = Memory(graph)
    measured = overflow.exceeding(graph, context.samples, _largest(dtype)) if dtype == torch.float16 else {}
    planner = _PrecisionPlanner(graph, dtype, memory, measured)
    planner.settled |= dict.fromkeys(factors, Need.NOTHING)
    lowered = {node for node in graph.graph.nodes if planner.runs_low(node)}
    for node in reversed(graph.graph.nodes):
        if node not in lowered and planner.may_cast_first(node, lowered):
            lowered.add(node)
    _Caster(graph, dtype, memory, planner.needs).apply(lowered)


def needing_float32(graph: fx.GraphModule, dtype: torch.dtype) -> set[fx.Node]:
    """The ops that need more digits or range than `dtype` has, whatever their inputs."""
    planner = _PrecisionPlanner(graph, dtype, Memory(graph), {})
    stay = [node for node in graph.graph.nodes if not planner.runs_low(node)]
    return {node for node in stay if planner.needs[node] in (Need.DIGITS, Need.RANGE)}


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max / HEADROOM


def _need_of(smallest: float, largest: float, magnitude: float) -> Need:
    if largest < magnitude < math.inf:
        return Need.RANGE
    return Need.DIGITS if 0 < magnitude < smallest else Need.NOTHING


def _floats(node: fx.Node) -> list[fx.Node]:
    """An op's float32 arguments."""
    return [used for used in node.all_input_nodes if any(t.dtype == torch.float32 for t in ir.tensors(used))]


def _positions(graph: fx.GraphModule) -> set[fx.Node]:
    """The arithmetic that leads to an angle, a coordinate or an index, back to the nearest layer."""
    found: set[fx.Node] = set()
    for node in reversed(graph.graph.nodes):
        name = ir.op_name(node)
        if name in rules.NEEDS_DIGITS:
            found.update(arg for arg in node.args[rules.NEEDS_DIGITS[name] :][:1] if isinstance(arg, fx.Node))
        elif name in ("aten::to", "aten::_to_copy") and not node.meta["val"].is_floating_point():
            found.update(_floats(node))
        if name in rules.LAYERS:
            found.discard(node)
        elif node in found:
            found.update(_floats(node))
    return found


class _PrecisionPlanner:
    """Decides, in graph order, which ops run in the low type."""

    def __init__(
        self, graph: fx.GraphModule, dtype: torch.dtype, memory: Memory, measured: dict[fx.Node, bool]
    ) -> None:
        self.memory, self.measured = memory, measured
        self._need_of = functools.partial(_need_of, torch.finfo(dtype).tiny, _largest(dtype))
        self.positions = _positions(graph)
        self.needs: dict[fx.Node, Need] = {}
        self.settled = dict.fromkeys(masked_scores(graph), Need.RANGE)
        """Ops that run in float32 whatever the rules say, and what their results need."""
        self.too_large = {node for node, exceeds in measured.items() if exceeds}
        self.low: set[fx.Node] = set()
        weights = {
            node: ir.attribute(node)
            for node in graph.graph.find_nodes(op="get_attr")
            if ir.is_constant(node) and node.meta["val"].dtype == torch.float32
        }
        dense = {node: tensor for node, tensor in weights.items() if tensor.layout == torch.strided}
        self.constant_needs = dict(zip(dense, judge_peaks(self._need_of, list(dense.values())), strict=True))

    def runs_low(self, node: fx.Node) -> bool:
        low, need = False, Need.NOTHING
        if node in self.constant_needs:
            need = self.constant_needs[node]
            if need is Need.RANGE:
                self.too_large.add(node)
        elif node in self.settled:
            need = self.settled[node]
        elif ir.is_getitem(node):
            low, need = source(node) in self.low, self.needs[source(node)]
        elif aliasing.is_aten(node) and ir.tensors(node):
            low, need = self._decide(node)
        self.needs[node] = Need.RANGE if node in self.too_large and not low else need
        if low:
            self.low.add(node)
        return low

    def may_cast_first(self, node: fx.Node, lowered: set[fx.Node]) -> bool:
        """Whether an op only moves values that are then cast anyway, and so can move half the bytes."""
        name = ir.op_name(node)
        if name not in rules.MOVES or self.needs[node] is not Need.NOTHING or not _floats(node):
            return False
        if not all(user in lowered and not _is_mask(node, user) for user in node.users):
            return False
        return not node.meta.get("overflow") and aliasing.is_aten(node) and self._can_retype(node, name)

    def _decide(self, node: fx.Node) -> tuple[bool, Need]:
        """Whether an op runs in the low type, and what its result needs."""
        name, floats = ir.op_name(node), _floats(node)
        given = {self.needs[used] for used in floats}
        low, need = self._by_rule(node, name, given)
        # A mask is saturated instead: all that matters is that it is very negative.
        mask = ir.arguments(node)["attn_mask"] if name == rules.ATTENTION else None
        if any(one in self.too_large for one in (node, *floats) if one is not mask):
            if name in rules.FAST or name in rules.NEUTRAL:
                node.meta["overflow"] = True
            return False, need
        if not low:
            return False, need
        vanishes = any(ir.is_constant(used) and self.needs[used] is Need.DIGITS for used in floats[:2])
        return (False, Need.DIGITS) if vanishes else (self._can_retype(node, name), need)

    def _by_rule(self, node: fx.Node, name: str, given: set[Need]) -> tuple[bool, Need]:
        if name in rules.FAST and node not in self.positions:
            return bool(given), Need.LOW
        if name in rules.NORMS:
            return False, Need.DIGITS if node in self.positions else Need.LOW
        if name in rules.AVERAGES:
            return False, self.needs[source(node)]
        numbers = {self._need_of(abs(number)) for number in operands(node)}
        if Need.RANGE in numbers or (Need.RANGE in given and not self._shrinks(node, name)):
            return False, Need.RANGE
        if Need.RANGE in given:
            return False, Need.DIGITS if name in rules.SPREADS else Need.LOW
        is_square = name == "aten::mul" and node.args[0] is node.args[1]
        if name in rules.SPREADS or is_square or node in self.positions or Need.DIGITS in numbers:
            return False, Need.DIGITS
        if name not in rules.NEUTRAL:
            from_integers = (
                not given and bool(node.all_input_nodes) and name in ("aten::to", "aten::_to_copy")
            )
            return False, Need.DIGITS if from_integers else max(given, default=Need.NOTHING)
        if Need.DIGITS in given:
            return False, Need.LOW if Need.LOW in given or name in rules.SQUASHES else Need.DIGITS
        return (True, Need.LOW) if Need.LOW in given else (False, Need.NOTHING)

    def _shrinks(self, node: fx.Node, name: str) -> bool:
        """Whether the large values that an op is given are gone from its result.

        The samples cannot tell that of a mask, which may mask nothing in them.
        """
        return name in rules.SQUASHES or (node in self.measured and name not in rules.CARRY_MASKS)

    def _can_retype(self, node: fx.Node, name: str) -> bool:
        if aliasing.has_effect(node) or not self.memory.is_plain(node):
            return False
        if node.meta.get("keep") and name not in rules.NEUTRAL:
            return False
        given = ir.arguments(node)
        if any(given.get(argument) is not None for argument in ("dtype", "out_dtype", "rounding_mode")):
            return False
        tensors = [tensor for one in (node, *node.all_input_nodes) for tensor in ir.tensors(one)]
        return all(
            t.layout == torch.strided
            and (t.dtype == torch.float32 or not (t.is_floating_point() or t.is_complex()))
            for t in tensors
        )


class _Caster:
    """Gives each op its arguments in the type that it runs in, with one cast for each value."""

    def __init__(
        self, graph: fx.GraphModule, dtype: torch.dtype, memory: Memory, needs: dict[fx.Node, Need]
    ) -> None:
        self.graph, self.dtype, self.memory, self.needs = graph, dtype, memory, needs
        self.casts: dict[fx.Node, fx.Node] = {}

    def apply(self, lowered: set[fx.Node]) -> None:
        for node in list(self.graph.graph.nodes):
            if ir.is_getitem(node) or ir.op_name(node) in ("aten::sym_size", "aten::sym_numel"):
                mismatched = []
            elif node in lowered:
                mismatched = [used for used in _floats(node) if used not in lowered]
            else:
                mismatched = [used for used in node.all_input_nodes if used in lowered and self._is_low(used)]
            with self.graph.graph.inserting_before(node):
                for used in mismatched:
                    node.replace_input_with(used, self._cast(used))
            drop_constants(self.graph, mismatched)
            if node in lowered:
                node.meta["val"] = tree_map_only(torch.Tensor, self._retyped, node.meta["val"])

    def _is_low(self, node: fx.Node) -> bool:
        return node.meta["val"].dtype == self.dtype

    def _retyped(self, fake: torch.Tensor) -> Any:
        # Not by running the op again, which would give a data-dependent size a new symbol.
        mode, dtype = ir.fake_mode(self.graph), self.dtype if fake.dtype == torch.float32 else fake.dtype
        if form := TensorMetadata.of(fake):
            return form._replace(dtype=dtype).fake(mode)
        with mode:
            return torch.empty_strided(fake.shape, fake.stride(), dtype=dtype, device=fake.device)

    def _cast(self, node: fx.Node) -> fx.Node:
        """A value in the other type. Memory that is written is cast anew for each reader."""
        if node not in self.casts or not self.memory.is_plain(node):
            self.casts[node] = self._up(node) if self._is_low(node) else self._down(node)
        return self.casts[node]

    def _up(self, node: fx.Node) -> fx.Node:
        return ir.add_call(self.graph, aten._to_copy.default, node, dtype=torch.float32)

    def _down(self, node: fx.Node) -> fx.Node:
        # Half the range, so that a score can be added to a saturated mask. Infinities stay as they are.
        limit = torch.finfo(self.dtype).max / 2
        saturate = self.needs[node] is Need.RANGE
        if ir.is_constant(node):
            tensor = ir.attribute(node)
            tensor = tensor.where(tensor.isinf(), tensor.clamp(-limit, limit)) if saturate else tensor
            return ir.add_constant(self.graph, tensor.to(self.dtype))
        if saturate or any(_is_mask(node, user) for user in node.users):
            clamped = ir.add_call(self.graph, aten.clamp.default, node, -limit, limit)
            infinite = ir.add_call(self.graph, aten.eq.Scalar, node, -math.inf)
            node = ir.add_call(self.graph, aten.where.self, infinite, node, clamped)
        return ir.add_call(self.graph, aten._to_copy.default, node, dtype=self.dtype)


def _is_mask(node: fx.Node, user: fx.Node) -> bool:
    return ir.op_name(user) == rules.ATTENTION and ir.arguments(user)["attn_mask"] is node
