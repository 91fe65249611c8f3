"""Skip the padding of a batch of sequences, where the graph shows that no output depends on it.

Between attention layers, ops treat each token alone. If all that leaves such a run of ops is weighted by a
mask, or is the first token, then a token matters only where that mask or attention's is open. The run then
works on the sequences packed end to end, each cut after the last such token. How many tokens that leaves is
known only to the GPU.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.expressions import expression_of, reduced_axis
from porosx.engines.triton.kernels.common import FusedOp
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.kernels.packing import MAX_LENGTH, MAX_SEQUENCES, Axes, Repack, Starts
from porosx.engines.triton.patterns import (
    LINEARS,
    add_fused,
    constant_weights,
    fake,
    has_attention_kernel,
    is_float,
)
from porosx.engines.triton.symbolic import Int, RangeEnv, largest, varies
from porosx.ir.quantization import LINEAR
from porosx.passes.editing import PERMUTES, RESHAPES, aten, names, source

_ATTENTION = aten.scaled_dot_product_attention.default
_ALONG_AXES = names("slice narrow select roll flip cat")
_CARRIERS = RESHAPES | PERMUTES | names("expand to _to_copy type_as")


def skip_padding(graph: fx.GraphModule, sizes: RangeEnv) -> None:
    layers = graph.graph.find_nodes(op="call_function", target=_ATTENTION)
    if shape := next((fake(node).shape for node in layers if has_attention_kernel(node)), None):
        batch, _, length, _ = shape
        small = largest(batch) < MAX_SEQUENCES and largest(length) <= MAX_LENGTH
        if varies(batch) and varies(length) and batch != length and small:
            _Packer(graph, sizes, batch, length).run()


class _Packer:
    def __init__(self, graph: fx.GraphModule, sizes: RangeEnv, batch: Int, length: Int) -> None:
        self._graph, self._sizes, self._batch, self._length = graph, sizes, batch, length

    def _layout(self, node: fx.Node) -> list[Int] | None:
        """A shape with the two token axes apart, if it has one of each and its other sizes are fixed."""
        tokens, shape = [self._batch, self._length], list[Int]()
        for size in fake(node).shape:
            shape += tokens if size == self._batch * self._length else [size]
        return shape if [size for size in shape if varies(size)] in (tokens, tokens[::-1]) else None

    def _axes(self, shape: Iterable[Int]) -> Axes:
        sizes = list(shape)
        return sizes.index(self._batch), sizes.index(self._length)

    def _runs(self, node: fx.Node) -> list[Int] | None:
        """The token axes, and the products of the sizes around them: what a reshape must keep."""
        found: list[Int] = [1]
        for size in self._layout(node) or ():
            found[-1:] = [found[-1], size, 1] if varies(size) else [found[-1] * size]
        return found if len(found) > 1 else None

    def _is_by_token(self, node: fx.Node) -> bool:
        if not is_float(node) or not isinstance(node.target, ir.OpOverload) or not self._layout(node):
            return False
        name, given, inputs = ir.op_name(node), ir.arguments(node), node.all_input_nodes
        if node.target is _ATTENTION:
            mask, wanted = given["attn_mask"], [self._batch, self._length]
            hides = given["is_causal"] if mask is None else fake(mask).dtype == torch.bool
            alike = all(list(fake(one).shape[::2]) == wanted for one in (given["query"], given["key"]))
            return hides and alike and has_attention_kernel(node)
        if expression := expression_of(node):
            axis, moved = reduced_axis(expression), [one for one in inputs if varies(*fake(one).shape)]
            return all(map(is_float, moved)) and (axis is None or not varies(fake(inputs[0]).shape[axis]))
        if not inputs or not all(
            is_float(one) and self._layout(one) for one in inputs if not ir.is_constant(one)
        ):
            return False
        if name in RESHAPES:
            return self._runs(node) == self._runs(inputs[0])
        if name in _ALONG_AXES:
            axes = given["dims"] if "dims" in given else [given["dim"]]
            fixed = not varies(*(fake(inputs[0]).shape[axis] for axis in axes), *ir.value(node.args[2:]))
            return bool(axes) and fixed
        is_layer = node.target is LINEAR or (node.target in LINEARS and constant_weights(given) is not None)
        return is_layer or name in PERMUTES or (name == "aten::expand" and not ir.is_constant(inputs[0]))

    def _ignores_padding(self, user: fx.Node, x: fx.Node) -> bool:
        if list(fake(x).shape) != self._layout(x):
            return False
        if user.target is aten.select.int:
            _, axis, index = ir.arguments(user).values()
            return axis % fake(x).ndim == self._axes(fake(x).shape)[1] and index == 0
        return self._mask_of(user, x) is not None

    def _mask_of(self, user: fx.Node, x: fx.Node) -> fx.Node | None:
        """The integers or booleans that `user` multiplies `x` by, or fills it by."""
        if user.target not in (aten.mul.Tensor, aten.masked_fill.Scalar) or fake(user).shape != fake(x).shape:
            return None
        mask = origin = next((one for one in user.all_input_nodes if one is not x), x)
        while fake(origin).is_floating_point() and ir.op_name(origin) in _CARRIERS and origin.all_input_nodes:
            origin = source(origin)
        by_token = self._length in list(fake(mask).shape)
        readable = is_float(mask) or fake(mask).dtype in (torch.bool, torch.int32, torch.int64)
        return mask if by_token and readable and not fake(origin).is_floating_point() else None

    def _region(self) -> list[fx.Node]:
        """The ops from the first linear layers on, less all that something reads whole."""
        region: dict[fx.Node, None] = {}
        for node in ir.calls(self._graph):
            follows = node.target in LINEARS or any(one in region for one in node.all_input_nodes)
            if follows and self._is_by_token(node):
                region[node] = None
        for node in list(reversed(region)):
            if not all(user in region or self._ignores_padding(user, node) for user in node.users):
                del region[node]
        return list(region)

    def run(self) -> None:
        region, graph = dict.fromkeys(self._region()), self._graph.graph
        layers = [node for node in region if node.target is _ATTENTION]
        exits = [(user, x) for x in region for user in x.users if user not in region]
        masks = [mask for node in layers if (mask := ir.arguments(node)["attn_mask"]) is not None]
        weights = {(user, x): mask for user, x in exits if (mask := self._mask_of(user, x)) is not None}
        before = _ancestors([*masks, *weights.values()])
        if not layers or not (masks or weights) or not before.isdisjoint(region):
            return
        first = next(iter(region))
        for node in sorted(one for one in before if one > first):
            first.prepend(node)
        with graph.inserting_before(first):
            marks = {self._ranked(mask, 4): (0, 3) for mask in dict.fromkeys(masks)}
            for (user, x), mask in weights.items():
                if user.target is aten.masked_fill.Scalar:
                    mask = ir.add_call(self._graph, aten.logical_not.default, mask)
                marks[self._ranked(mask, fake(x).ndim)] = self._axes(fake(x).shape)
            op = Starts(Epilogue(torch.int32), self._batch, self._length, list(marks.values()))
            self._starts = self._add(op, list(marks), [self._batch + 1], first, torch.int32)
        self._total = self._sizes.packed(self._batch, self._length)
        packed: dict[Any, fx.Node] = {}
        for node in region:
            with graph.inserting_before(node):
                packed[node] = self._packed(node, packed)
        for user, x in exits:
            with graph.inserting_before(user):
                user.replace_input_with(x, self._repack(packed[x], fake(x).shape, packs=False))
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    def _ranked(self, node: fx.Node, rank: int) -> fx.Node:
        return self._reshaped(node, [*[1] * (rank - fake(node).ndim), *fake(node).shape], always=True)

    def _reshaped(self, node: fx.Node, shape: list[Int], always: bool = False) -> fx.Node:
        same = list(fake(node).shape) == shape and not always
        return node if same else ir.add_call(self._graph, aten.reshape.default, node, shape)

    def _add(
        self, op: FusedOp, operands: list[fx.Node], shape: Any, like: fx.Node, dtype: Any = None
    ) -> fx.Node:
        with ir.fake_mode(self._graph):
            return add_fused(self._graph.graph, op, operands, fake(like).new_empty(shape, dtype=dtype))

    def _shape(self, padded: Iterable[Int]) -> list[Int]:
        return [1 if size == self._batch else self._total if varies(size) else size for size in padded]

    def _repack(self, x: fx.Node, padded: Any, *, packs: bool) -> fx.Node:
        shape = self._shape(padded) if packs else list(padded)
        op = Repack(Epilogue(fake(x).dtype), tuple(shape), self._axes(padded), packs)
        return self._add(op, [x, self._starts], shape, x)

    def _packed(self, node: fx.Node, packed: dict[Any, fx.Node]) -> fx.Node:
        """The same op on packed tensors. Those from outside are broadcast over the tokens, and packed."""
        mask = ir.arguments(node).get("attn_mask")

        def operand(used: fx.Node) -> fx.Node:
            if used in packed or used is mask or not varies(*fake(used).shape):
                return packed.get(used, used)
            shape = list(fake(used).shape)
            if not self._layout(used):
                whole = fake(node).shape
                shape = [*[1] * (len(whole) - len(shape)), *shape]
                shape = [full if varies(full) else own for own, full in zip(shape, whole, strict=True)]
            if (key := (used, str(shape))) not in packed:
                x = used if self._layout(used) else ir.add_call(self._graph, aten.expand.default, used, shape)
                apart = self._layout(x) or []
                x = self._repack(self._reshaped(x, apart), apart, packs=True)
                packed[key] = self._reshaped(x, self._shape(shape))
            return packed[key]

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        if node.target is _ATTENTION:
            result = self._graph.graph.call_function(_ATTENTION, args, {**kwargs, "starts": self._starts})
            result.meta.update(val=fake(source(result)), padded=(self._batch, self._length))
            return result
        if ir.op_name(node) in RESHAPES or node.target is aten.expand.default:
            op = aten.expand.default if node.target is aten.expand.default else aten.reshape.default
            return ir.add_call(self._graph, op, args[0], self._shape(fake(node).shape))
        return ir.add_call(self._graph, node.target, *args, **kwargs)  # type: ignore[arg-type]


def _ancestors(nodes: list[fx.Node]) -> set[fx.Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        new = [used for used in pending.pop().all_input_nodes if used not in found]
        found.update(new)
        pending += new
    return found
