"""The calls on which a compiled model is checked once `compile` has returned."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from porosx.calls.assumptions import Assumptions
from porosx.calls.inputs import generate, statistics
from porosx.calls.inputs.domain_check import DomainCheck
from porosx.calls.signature import Call, Examples, Signature
from porosx.runtime.compiled import Compiled


def examples_of(compiled: Compiled, run: Callable[[Call], Any]) -> list[Examples]:
    """Those that it was compiled with. A file has none, so there they are made up, as `run` accepts them."""
    if compiled.examples:
        return [
            one._replace(calls=[_placed(call, one.signature) for call in one.calls])
            for one in compiled.examples
        ]
    groups = [_generated(signature, compiled.statistics, run) for signature in compiled.signatures]
    return [group for group in groups if group.calls]


def _placed(call: Call, signature: Signature) -> Call:
    tensors = call.flatten()[0]
    devices = {id(tensor): spec.device for tensor, spec in zip(tensors, signature.tensors, strict=True)}
    return call.map(lambda tensor: tensor.to(devices[id(tensor)]))


def _generated(signature: Signature, known: statistics.Statistics, run: Callable[[Call], Any]) -> Examples:
    """At the ends of the range, and twice at the optimum."""
    generator, same, calls = torch.Generator().manual_seed(0), signature.assumptions.same, []
    low, opt, high = (
        tuple(signature.shape_range(spec)[end] for spec in signature.tensors) for end in range(3)
    )
    for shapes in [*dict.fromkeys(one for one in (low, high) if one != opt), opt, opt]:
        for limit in generate.INDEX_LIMITS:
            tensors = [
                generate.fresh(shape, spec.dtype, generator, limit)
                for shape, spec in zip(shapes, signature.tensors, strict=True)
            ]
            tensors = [
                statistics.imitate(tensor, known.get(spec.name)).to(spec.device)
                for tensor, spec in zip(tensors, signature.tensors, strict=True)
            ]
            tensors = [tensors[first] for first in same] if same else tensors
            call = Call.unflatten(tensors, signature.structure)
            if signature.mismatch(tensors, signature.structure):
                break
            if DomainCheck().passes(functools.partial(run, call.clone())):
                calls.append(call)
                break
    return Examples(signature.replace(assumptions=Assumptions()), calls, (same,) if same else ())
