"""`load(path, model=...)`: the user's model as the original of a file that has none."""

from __future__ import annotations

import dataclasses
from typing import Any

from porosx.calls.signature import Call
from porosx.calls.structure import flatten
from porosx.capture import Source
from porosx.capture.weights import UNLISTED, named_tensors
from porosx.errors import FileError, summary
from porosx.frontends.generation import generator_of
from porosx.frontends.refit.compiling import working_on
from porosx.frontends.refit.examples import examples_of
from porosx.frontends.refit.state import listing
from porosx.process import quiet
from porosx.report.records import Check
from porosx.runtime.compiled import Compiled, serve
from porosx.runtime.stats import Stats
from porosx.storage import Bundle
from porosx.storage.weights import digest_of
from porosx.verify.measure import FLOORS, MARGIN, Trial, judge


def with_original(bundle: Bundle, model: Any, name: str) -> Bundle:
    """Hits and misses must agree, so the model has to have the file's weights and give its results."""
    compiled = bundle.compiled
    if compiled.original is not None:
        return bundle
    with working_on(compiled):
        source = Source.open(model, compiled.device)
        refusal = f"{source.name} is not the model that {name} was saved from"
        if fault := _share_weights(compiled, source):
            raise FileError(f"{refusal}: {fault}")
        whole = dataclasses.replace(
            compiled, original=source.module, source=source, weights={}, attributes=(), loading_rule=None
        )
        if bundle.options.verify and (check := _compare(whole, source, bundle)).verdict == "mismatch":
            raise FileError(f"{refusal}: {check.detail}")
    whole.offload()
    return bundle._replace(compiled=whole)


def _share_weights(compiled: Compiled, source: Source) -> str | None:
    """The model's state becomes the file's. Returns how its other weights differ from the file's."""
    if not compiled.weights:
        is_stateful = any(program.state for program in compiled.programs)
        return "a file of format 1 cannot share its state; save it again" if is_stateful else None
    named, weights = named_tensors(source.module), compiled.weights
    if odd := [
        key for key in weights.keys() ^ named.keys() if key in weights or not key.startswith(UNLISTED)
    ]:
        return f"only one of them has {listing(sorted(odd))}"
    differing = [
        key
        for key, weight in weights.items()
        if (named[key].dtype, named[key].shape) != (weight.dtype, weight.shape)
        or weight.digest not in (None, digest_of(named[key]))
    ]
    if differing:
        return f"it has other values for {listing(differing)}. Give them to load_state_dict after loading"
    for key, weight in weights.items():
        if weight.digest is None and weight.tensor is not None:
            named[key].data = weight.tensor
    return None


def _compare(compiled: Compiled, source: Source, bundle: Bundle) -> Check:
    def results(function: Any, call: Call) -> list[Any]:
        with quiet(), compiled.preserved():
            return [value.clone() for value in flatten(call.clone().run(function))[0]]

    calls = [group.calls[-1] for group in examples_of(compiled, lambda call: results(source.module, call))]
    forward = serve(compiled, Stats(), "fallback")
    try:
        groups = [[Trial(results(forward, call), results(source.module, call), None) for call in calls]]
        if not compiled.signatures and (generator := generator_of(compiled, *bundle[1:], Stats())):
            with quiet(), compiled.preserved():
                groups += generator.trials()
    except Exception as error:  # Each model has its own way of refusing a call.
        return Check("mismatch", detail=summary(error))
    # Made-up inputs may round worse than the examples did, and another model is far further off.
    floor = MARGIN * max(bundle.report.check.bound or 0.0, FLOORS["fp16"])
    checks = [judge(trials, floor) for trials in groups]
    return next((check for check in checks if check.verdict == "mismatch"), checks[0])
