"""transformers' `generate`, and calls with a key-value cache, in engines (docs/generation.md).

The other modules here import transformers, so they are imported only once a model of it is at hand.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from porosx.calls.structure import flatten, walk
from porosx.options import PorosOptions
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled
from porosx.runtime.stats import Stats

if TYPE_CHECKING:
    from porosx.frontends.generation.generator import Generator


def is_pretrained(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _has_steps(model: Any) -> bool:
    """Earlier releases have other classes for the cache, so the modules here cannot even be imported."""
    return is_pretrained(model) and int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5


def is_for_steps(model: Any, inputs: Any) -> bool:
    """Whether `compile(model, inputs)` means the model's step: it has no examples, or they hold a cache."""
    if not _has_steps(model):
        return False
    if inputs is None:
        return bool(model.can_generate())
    cache = sys.modules["transformers.cache_utils"].Cache
    return any(
        part[0] == "opaque" and isinstance(part[1].value, cache) for _, part in walk(flatten(inputs)[1])
    )


def generator_of(compiled: Compiled, report: Report, options: PorosOptions, stats: Stats) -> Generator | None:
    model: Any = compiled.source and compiled.source.module
    if not _has_steps(model) or (compiled.signatures and not model.can_generate()):
        return None
    from porosx.frontends.generation.generator import Generator

    return Generator(compiled, report, options, stats)
