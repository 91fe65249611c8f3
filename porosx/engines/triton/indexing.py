"""Views, gathers, factories and integer ops as source for one element, by substituting indices.

They make a graph's masks and positions. With dynamic shapes each would be a launch from the host.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.index_map import Element, unravelled
from porosx.engines.triton.patterns import COMPARISONS, FLOATS, HALVES, fake, fits_kernels, is_float
from porosx.engines.triton.symbolic import Int, always, source_of
from porosx.passes.editing import PERMUTES, RESHAPES, names, permutation, source

_TYPES = {torch.int64: "tl.int64", torch.int32: "tl.int32", torch.bool: "tl.int1"}
_MAX_OPS, _MAX_SOURCES, _MAX_STACKED = 48, 8, 4
Index = Sequence[str]


class Writer:
    """Floats are held as float32. `mask` is where an element is wanted, and so its index is in range."""

    def __init__(self, tensors: dict[fx.Node, torch.Tensor]) -> None:
        self.tensors = tensors
        self.lines: dict[str, str] = {}
        self.least: dict[str, int] = {}
        """Lower bounds, where they are known."""

    def let(self, text: str) -> str:
        return text if re.fullmatch(r"\w+", text) else self.lines.setdefault(text, f"v{len(self.lines)}")

    def number(self, value: Any, dtype: torch.dtype) -> str:
        if isinstance(value, torch.SymInt):
            return self.cast(f"(tl.zeros((), tl.int32) + {source_of(value)})", dtype)
        exact = torch.tensor(value, dtype=torch.float64 if type(value) is float else None).to(dtype).item()
        literal = f'float("{exact!r}")' if dtype in FLOATS else int(exact)
        return self.let(f"tl.full((), {literal}, {_TYPES.get(dtype, 'tl.float32')})")

    def cast(self, text: str, dtype: torch.dtype) -> str:
        if dtype == torch.bool:
            return self.let(f"{text} != 0")
        rounding = f".to({str(dtype).replace('torch', 'tl')}).to(tl.float32)" * (dtype in HALVES)
        return self.let(f"{text}.to({_TYPES.get(dtype, 'tl.float32')}){rounding}")

    def read(self, node: fx.Node, index: Index, mask: str) -> str:
        index = [self.let(one) for one in index]
        if node not in self.tensors:
            return self.let(_RULES[ir.op_name(node)](self, node, index, mask, *ir.arguments(node).values()))
        x = self.tensors[node]
        axes = zip(index, x.shape, x.stride(), strict=True)
        terms = [f"{i} * {source_of(step)}" for i, size, step in axes if size != 1 and step != 0]
        loaded = self.let(self.load(f"operands[{list(self.tensors).index(node)}]", terms, mask))
        return self.cast(loaded, torch.float32 if x.dtype in FLOATS else x.dtype)

    def load(self, pointer: str, terms: Sequence[str], mask: str) -> str:
        return f"tl.load({pointer} + ({' + '.join(['column * 0', *terms])}), {mask}, 0)"

    def operand(self, value: Any, dtype: torch.dtype, index: Index, mask: str) -> str:
        """A number, or a tensor that broadcasts to the index, as `dtype`."""
        if not isinstance(value, fx.Node):
            return self.number(value, dtype)
        own = zip(index[len(index) - fake(value).ndim :], fake(value).shape, strict=True)
        found = self.read(value, ["0" if size == 1 else one for one, size in own], mask)
        return found if fake(value).dtype == dtype else self.cast(found, dtype)


def _replaced(index: Index, axis: int, text: str) -> list[str]:
    return [text if at == axis % len(index) else one for at, one in enumerate(index)]


def _reshape(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, *_: Any) -> str:
    """Runs of axes with equal products map to each other, so that the other axes keep their indices."""
    wanted = [(one, size) for one, size in zip(index, fake(node).shape, strict=True) if size != 1]
    sizes, found = list(fake(x).shape), list[str]()
    while sizes:
        run = [sizes.pop(0)]
        flat, taken = wanted.pop(0) if run[0] != 1 else ("0", 1)
        while taken != math.prod(run):
            if wanted and (not sizes or always(taken <= math.prod(run))):
                one, size = wanted.pop(0)
                flat, taken = f"({flat} * {source_of(size)} + {one})", taken * size
            else:
                run.append(sizes.pop(0))
        found += unravelled(out.let(flat), run)
    return out.read(x, found, mask)


def _permute(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, *_: Any) -> str:
    return out.read(x, [index[permutation(node).index(axis)] for axis in range(len(index))], mask)


def _start(start: Int, size: Int) -> str:
    return source_of(0 if start is None else start if start >= 0 else torch.sym_max(start + size, 0))


def _slice(
    out: Writer,
    node: fx.Node,
    index: Index,
    mask: str,
    x: fx.Node,
    axis: int,
    start: Int,
    _: Int,
    step: Int = 1,
) -> str:
    moved = f"{index[axis]} * {source_of(step)} + {_start(start, fake(x).shape[axis])}"
    return out.read(x, _replaced(index, axis, moved), mask)


def _select(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, axis: int, at: Int) -> str:
    axis %= fake(x).ndim
    return out.read(x, [*index[:axis], _start(at, fake(x).shape[axis]), *index[axis:]], mask)


def _roll(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, shifts: Any, axes: Any) -> str:
    for shift, axis in zip(shifts, axes, strict=True):
        size = fake(x).shape[axis]
        index = _replaced(index, axis, f"({index[axis]} + {source_of(-shift % size)}) % {source_of(size)}")
    return out.read(x, index, mask)


def _flip(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, axes: Any) -> str:
    for axis in axes:
        index = _replaced(index, axis, f"{source_of(fake(x).shape[axis] - 1)} - {index[axis]}")
    return out.read(x, index, mask)


def _pad(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, pad: Any, *rest: Any) -> str:
    inside = []
    for axis, before, after in zip(range(-1, -len(index) - 1, -1), pad[::2], pad[1::2], strict=False):
        if before != 0 or after != 0:
            moved = out.let(f"{index[axis]} - {source_of(before)}")
            inside.append(f"({moved} >= 0) & ({moved} < {source_of(fake(x).shape[axis])})")
            index = _replaced(index, axis, moved)
    mask = out.let(" & ".join([mask, *inside]))
    return f"tl.where({mask}, {out.read(x, index, mask)}, {out.number(rest[-1] or 0, fake(x).dtype)})"


def _cat(out: Writer, node: fx.Node, index: Index, mask: str, parts: Sequence[fx.Node], axis: int) -> str:
    found, start = "", 0
    for part in parts:
        size, moved = fake(part).shape[axis], out.let(f"{index[axis]} - {source_of(start)}")
        inside = out.let(f"{mask} & ({moved} >= 0) & ({moved} < {source_of(size)})")
        value = out.operand(part, fake(node).dtype, _replaced(index, axis, moved), inside)
        found, start = out.let(f"tl.where({inside}, {value}, {found})") if found else value, start + size
    return found


def _stack(out: Writer, node: fx.Node, index: Index, mask: str, parts: Sequence[fx.Node], axis: int) -> str:
    found, others = "", list(index)
    which = others.pop(axis)
    for place, part in enumerate(parts):
        value = out.operand(part, fake(node).dtype, others, mask)
        found = out.let(f"tl.where({which} == {place}, {value}, {found})") if found else value
    return found


def _repeat(
    out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, repeats: Int, axis: int, *_: Any
) -> str:
    return out.read(x, _replaced(index, axis, f"{index[axis]} // {source_of(repeats)}"), mask)


def _nearest(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, size: Any, *scales: Any) -> str:
    """In float32, as ATen finds the source of a pixel."""
    for axis, given in enumerate((scales[0] or [None] * 2) if len(scales) == 1 else scales, 2):
        old, new = (out.number(one.shape[axis], torch.float32) for one in (fake(x), fake(node)))
        scale = out.number(1 / given, torch.float32) if given else f"tl.div_rn({old}, {new})"
        pixel = f"tl.minimum({index[axis]} * {scale}, {old} - 1).to(tl.int32)"
        index = _replaced(index, axis, pixel)
    return out.read(x, index, mask)


def _take(
    out: Writer, x: fx.Node, index: Index, mask: str, picked: dict[int, str], from_end: bool = False
) -> str:
    """As in TensorRT, an index out of range reads NaN, the least integer, or the nearest boolean."""
    valid, dtype = [], fake(x).dtype
    for axis, at in picked.items():
        size = source_of(fake(x).shape[axis])
        at = out.let(f"tl.where({at} < 0, {at} + {size}, {at})") if from_end else at
        inside = out.let(f"tl.minimum(tl.maximum({at}, 0), {size} - 1)")
        valid.append(f"({inside} == {at})")
        index = _replaced(index, axis, f"{inside}.to(tl.int32)")
    found = out.read(x, index, mask)
    if dtype == torch.bool:
        return found
    mark = out.number(math.nan if dtype in FLOATS else torch.iinfo(dtype).min, dtype)
    return f"tl.where({' & '.join(valid)}, {found}, {mark})"


def _embedding(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, at: fx.Node, *_: Any) -> str:
    return _take(out, x, ["0", index[-1]], mask, {0: out.read(at, index[:-1], mask)})


def _gather(
    out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, axis: int, at: fx.Node, *_: Any
) -> str:
    return _take(
        out,
        x,
        index,
        mask,
        {axis: out.operand(at, torch.int64, index if fake(at).ndim > 1 else [index[axis]], mask)},
    )


def _index(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, indices: Any) -> str:
    given = {axis: at for axis, at in enumerate(indices) if at is not None}
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    end = first + len(index) - (fake(x).ndim - len(given))
    others = iter([*index[:first], *index[end:]])
    picked = {axis: out.operand(at, torch.int64, index[first:end], mask) for axis, at in given.items()}
    whole = ["0" if axis in given else next(others) for axis in range(fake(x).ndim)]
    return _take(out, x, whole, mask, picked, from_end=True)


def _arange(out: Writer, node: fx.Node, index: Index, mask: str, *_: Any) -> str:
    given = ir.arguments(node)
    start, step = given.get("start", 0), given.get("step", 1)
    first, apart = (out.number(one, torch.int64) for one in (start, step))
    found = out.cast(f"({first} + {apart} * {index[0]})", fake(node).dtype)
    if type(start) is type(step) is int and step > 0:
        out.least[found] = start
    return found


def _filled(value: Any = None) -> Callable[..., str]:
    def rule(out: Writer, node: fx.Node, *_: Any) -> str:
        given = ir.arguments(node)
        return out.number(given.get("fill_value", given.get("s", value)), fake(node).dtype)

    return rule


def _broadcast(out: Writer, node: fx.Node, index: Index, mask: str, x: fx.Node, *_: Any) -> str:
    return out.operand(x, fake(node).dtype, index, mask)


def _where(out: Writer, node: fx.Node, index: Index, mask: str, condition: Any, *choices: Any) -> str:
    a, b = (out.operand(one, fake(node).dtype, index, mask) for one in choices)
    return f"tl.where({out.operand(condition, torch.bool, index, mask)}, {a}, {b})"


def _exact(template: str, *, compares: bool = False) -> Callable[..., str]:
    """An op on integers or booleans."""

    def rule(out: Writer, node: fx.Node, index: Index, mask: str, *args: Any) -> str:
        args = args[: template.count("{}")]
        dtype = fake(node).dtype
        if compares:
            dtype = torch.result_type(fake(args[0]), fake(args[1]) if isinstance(args[1], fx.Node) else 0)
            dtype = torch.int32 if dtype == torch.bool else dtype
        operands = [out.operand(one, dtype, index, mask) for one in args]
        least = out.least.get(operands[0]) if type(args[-1]) is int else None
        if least is not None and template == "{} >= {}" and least >= args[-1]:
            return out.number(True, torch.bool)
        found = out.let(template.format(*operands))
        if least is not None and template == "{} + {}" and abs(args[-1]) < 2**30:
            out.least[found] = least + args[-1]
        return found

    return rule


def _rules(text: str, rule: Callable[..., str]) -> dict[str, Callable[..., str]]:
    return dict.fromkeys(names(text), rule)


_ARITHMETIC = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}"}
_NUMERIC = names("add sub mul neg min minimum max maximum abs")
_EXACT = {
    **{f"aten::{name}": _exact(f"{{}} {sign} {{}}", compares=True) for name, sign in COMPARISONS.items()},
    **{f"aten::{name}": _exact(template) for name, template in _ARITHMETIC.items()},
    **_rules("min minimum", _exact("tl.minimum({}, {})")),
    **_rules("max maximum", _exact("tl.maximum({}, {})")),
    **_rules("abs", _exact("tl.abs({})")),
    **_rules("__and__ bitwise_and logical_and", _exact("{} & {}")),
    **_rules("__or__ bitwise_or logical_or", _exact("{} | {}")),
    **_rules("__invert__ bitwise_not logical_not", _exact("~{}")),
}
VIEWS = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(PERMUTES, _permute),
    **_rules("expand expand_as broadcast_to", _broadcast),
    **_rules("slice narrow", _slice),
    **_rules("select", _select),
}
_CASTS = names("to _to_copy type_as")
_RULES = {
    **_EXACT,
    **VIEWS,
    **dict.fromkeys(_CASTS, _broadcast),
    **_rules("roll", _roll),
    **_rules("cat", _cat),
    **_rules("stack", _stack),
    **_rules("repeat_interleave", _repeat),
    **_rules("flip", _flip),
    **_rules("pad constant_pad_nd", _pad),
    **_rules("upsample_nearest2d", _nearest),
    **_rules("embedding", _embedding),
    **_rules("gather index_select", _gather),
    **_rules("index", _index),
    **_rules("arange", _arange),
    **_rules("full full_like new_full scalar_tensor", _filled()),
    **_rules("zeros zeros_like new_zeros", _filled(0)),
    **_rules("ones ones_like new_ones", _filled(1)),
    **_rules("where", _where),
    **_rules(
        "masked_fill", lambda out, node, i, mask, x, hide, fill: _where(out, node, i, mask, hide, fill, x)
    ),
}


def has_rule(node: fx.Node) -> bool:
    name = ir.op_name(node)
    if name not in _RULES or not all(map(_is_plain, (node, *node.all_input_nodes))):
        return False
    given, dtype = ir.arguments(node), fake(node).dtype
    numbers = [one for one in given.values() if isinstance(one, float | complex | torch.SymFloat)]
    if name in _EXACT:
        inexact = numbers or any(map(is_float, (node, *node.all_input_nodes)))
        too_wide = any(type(one) is int and abs(one) >= 2**31 for one in given.values())
        wraps = dtype == torch.bool and name in _NUMERIC
        reduces = name in ("aten::min", "aten::max") and "other" not in given
        return not (inexact or too_wide or wraps or reduces) and given.get("alpha", 1) == 1
    if name in _CASTS:  # A float that no integer holds is converted differently by each device.
        return dtype in (*FLOATS, torch.bool) or not is_float(source(node))
    if name == "aten::index":
        return all(at is None or fake(at).dtype != torch.bool for at in given["indices"])
    if name == "aten::repeat_interleave":
        return isinstance(given["repeats"], int) and given["dim"] is not None
    if name == "aten::stack" and len(given["tensors"]) > _MAX_STACKED:
        return False
    if name == "aten::roll":
        return bool(given["dims"])
    if name in ("aten::gather", "aten::index_select"):
        return fake(node).ndim == fake(source(node)).ndim > 0
    if name == "aten::arange":
        return not numbers
    sized_by_data = name in VIEWS and len(node.all_input_nodes) > 1 + name.endswith("_as")
    reinterprets = name in VIEWS and dtype != fake(source(node)).dtype
    plain = all(type(one) is float for one in numbers) and given.get("mode", "constant") == "constant"
    return plain and not (sized_by_data or reinterprets)


def _is_plain(node: fx.Node) -> bool:
    return is_float(node) or (fits_kernels(node) and fake(node).dtype in _TYPES)


def group_ending_at(last: fx.Node) -> list[fx.Node]:
    """`last` with the integer and boolean ops before it, unless it is only a view.

    They are cheap, and so are computed again for each kernel that needs them.
    """
    if (
        not has_rule(last)
        or ir.op_name(last) in VIEWS
        or (ir.op_name(last) == "aten::cat" and is_float(last))
    ):
        return []
    nodes, sources = [last], set(last.all_input_nodes)

    def can_join(node: fx.Node) -> bool:
        few = len(sources.union(node.all_input_nodes)) <= _MAX_SOURCES
        return few and has_rule(node) and not (is_float(node) and any(map(is_float, node.all_input_nodes)))

    while len(nodes) < _MAX_OPS and (node := max(filter(can_join, sources), default=None)) is not None:
        nodes.append(node)
        sources = sources.union(node.all_input_nodes) - {node}
    return sorted(nodes)


def may_be_out_of_range(nodes: Sequence[fx.Node]) -> bool:
    """Whether one of them looks up indices that depend on the input."""

    def is_fixed(node: fx.Node) -> bool:
        return ir.is_constant(node) or (ir.op_name(node) in VIEWS and is_fixed(source(node)))

    lookups = (one for one in nodes if ir.op_name(one) in names("embedding gather index_select index"))
    return not all(is_fixed(at) for one in lookups for at in one.all_input_nodes[1:] or [one])


def element_of(nodes: Sequence[fx.Node]) -> tuple[Callable[[Sequence[torch.Tensor]], Element], list[fx.Node]]:
    """How the last of some ops computes an element, and the tensors that they read."""
    sources = list(
        dict.fromkeys(used for node in nodes for used in node.all_input_nodes if used not in nodes)
    )
    copies = copies_of(nodes, sources)
    return functools.partial(_element, [copies[one] for one in sources], copies[nodes[-1]]), sources


def copies_of(nodes: Sequence[fx.Node], sources: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
    """In a graph of their own, since fusion goes on to erase the nodes."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in sources:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = fake(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return copies


def _element(sources: list[fx.Node], last: fx.Node, tensors: Sequence[torch.Tensor]) -> Element:
    out = Writer(dict(zip(sources, tensors, strict=True)))
    result = out.read(last, [f"i{axis}" for axis in range(fake(last).ndim)], "column_ok")
    needed, lines = {result}, list[str]()
    for text, name in reversed(out.lines.items()):
        if name in needed:
            lines.append(f"{name} = {text}")
            needed.update(re.findall(r"\b[iv]\d+", text))
    return Element(lines[::-1], result, {int(name[1:]) for name in needed if name[0] == "i"})
