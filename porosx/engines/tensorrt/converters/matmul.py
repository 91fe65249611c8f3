"""Matrix products."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    not_floating,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.value import Operand, Value

aten = torch.ops.aten

product_converter = functools.partial(converter, unless=not_floating, tf32=True)


@product_converter(aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot)
def matmul(net: Network, a: Value, b: Value) -> Value:
    return a @ b


@product_converter(aten.linear)
def linear(net: Network, x: Value, weight: Value, bias: Value | None) -> Value:
    result = net.matmul(x, weight, transpose_b=True)
    return result if bias is None else result + bias


@product_converter(aten.addmm, aten.baddbmm, aten.addmv)
def addmm(net: Network, x: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    result = (a @ b) * alpha
    return result if beta == 0 else result + x * beta  # With beta 0, a NaN in x does not count.


@converter(aten.outer, aten.ger)
def outer(net: Network, a: Value, b: Value) -> Value:
    return net.unsqueeze(a, 1) * b


Term = tuple[Value, list[str]]
"""An operand of einsum, and the label of each of its dimensions."""


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis becomes digits, counted from its end."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")

    def labels(term: str, hidden: int) -> list[str]:
        return list(term.replace(".", string.digits[:hidden][::-1]))

    terms = list(zip(left.split(","), ranks, strict=True))
    hidden = [rank - len(term) + 1 if "." in term else 0 for term, rank in terms]
    if not arrow:
        right = "." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return [labels(term, n) for (term, _), n in zip(terms, hidden, strict=True)], labels(right, max(hidden))


def _arranged(net: Network, term: Term, order: Sequence[str]) -> Value:
    """With its dimensions in `order`, and a size of 1 for each label that it lacks."""
    x, labels = term
    x = net.permute(x, [labels.index(label) for label in order if label in labels])
    return net.unsqueeze(x, *(axis for axis, label in enumerate(order) if label not in labels))


def _summed(net: Network, term: Term, needed: Sequence[str]) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    total = net.reduce("SUM", x.widened(), axes).to(x.dtype) if axes else x
    return total, [label for label in labels if label in needed]


def _diagonal(net: Network, term: Term) -> Term:
    """With each repeated label once."""
    x, labels = term
    for label in labels:
        if labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            others = [axis for axis in range(x.ndim) if axis not in (first, second)]
            square = net.flatten(net.permute(x, [*others, first, second]), -2)
            diagonal = net.narrow(square, -1, 0, x.size(first), x.size(first) + 1)
            return _diagonal(net, (diagonal, [*(labels[axis] for axis in others), label]))
    return term


def _contracted(net: Network, one: Term, other: Term, needed: Sequence[str]) -> Term:
    """The product of two terms, summed over the labels that are not needed later."""
    one, other = _summed(net, one, [*needed, *other[1]]), _summed(net, other, [*needed, *one[1]])
    shared = [label for label in one[1] if label in other[1]]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in term[1] if label not in shared] for term in (one, other))
    labels = batch + rows + columns
    if not inner:
        return _arranged(net, one, labels) * _arranged(net, other, labels), labels

    a, b = _arranged(net, one, batch + rows + inner), _arranged(net, other, batch + columns + inner)
    pairs = zip(a.shape[-len(inner) :], b.shape[-len(inner) :], strict=True)
    depth = [right if left == 1 else left for left, right in pairs]

    def as_matrices(x: Value) -> Value:
        outer = x.shape[: -len(inner)]
        full = net.expand(x, [*outer, *depth])
        return net.reshape(full, [*outer[: len(batch)], product(outer[len(batch) :]), product(depth)])

    result = net.matmul(as_matrices(a), as_matrices(b), transpose_b=True)
    sizes = [*a.shape[len(batch) : -len(inner)], *b.shape[len(batch) : -len(inner)]]
    return net.reshape(result, [*result.shape[:-2], *sizes]), labels


@product_converter(aten.einsum)
def einsum(net: Network, equation: str, tensors: list[Value], path: list[int] | None) -> Value:
    inputs, output = _parse(equation, [x.ndim for x in tensors])
    terms = [
        _diagonal(net, (x.to(net.result.dtype), labels)) for x, labels in zip(tensors, inputs, strict=True)
    ]
    # A path says which two terms to multiply next; their product goes to the end of the list.
    steps = iter(path or [])
    while len(terms) > 1:
        first, second = sorted((next(steps, 0), next(steps, 1)))
        other, one = terms.pop(second), terms.pop(first)
        needed = output + [label for _, labels in terms for label in labels]
        terms.insert(len(terms) if path else 0, _contracted(net, one, other, needed))
    return _arranged(net, _summed(net, terms[0], output), output)
