"""A cache of whole compiled ScriptModules, so that compiling one again skips capture and the passes too.

Only a ScriptModule can be recognised without being captured. Any other model reuses its engines alone.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from porosx.calls.binding import Binder
from porosx.calls.inputs import Input
from porosx.calls.inputs.forms import LEAF_TYPES, adopt_foreign_inputs
from porosx.calls.structure import flatten, walk
from porosx.capture import Source
from porosx.capture.torchscript.cache_key import script_cache_key
from porosx.engines import Engine
from porosx.ir import packing, serialization
from porosx.lowering.cache import EngineCache, key_for, plan_digest
from porosx.passes import user_passes
from porosx.report.records import TORCH
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, CompiledRegion
from porosx.runtime.program import Part
from porosx.storage import programs
from porosx.storage.bundle import Bundle
from porosx.storage.engines import PartLoader
from porosx.storage.script_module import StoredPart


class ModelCache:
    """The place in the cache of one model, with its inputs and options."""

    def __init__(self, cache: EngineCache, key: str, source: Source, engine: Engine, examples: str) -> None:
        """`examples` is a digest of their values. It is not in the key, or each would leave a copy behind."""
        self._cache, self._key, self._source, self._engine = cache, key, source, engine
        self._examples = examples

    @staticmethod
    def of(cache: EngineCache, source: Source, inputs: Any, engine: Engine) -> ModelCache | None:
        options = engine.options
        if not isinstance(source.module, torch.jit.ScriptModule) or options.dump_dir or user_passes():
            return None
        model = script_cache_key(source.module)
        leaves, structure = flatten(adopt_foreign_inputs(inputs), LEAF_TYPES)
        if model is None or any(part[0] == "opaque" for _, part in walk(structure)):
            return None
        examples = [_describe(leaf, by_magnitude=options.use_fp16) for leaf in leaves]
        settings = options.replace(debug=False, cache_dir=None).to_dict()
        call = repr((structure, examples, settings, engine.device, torch.get_default_dtype()))
        values = key_for(engine, [one for one in leaves if _has_values(one)]) if options.verify else ""
        return ModelCache(cache, key_for(engine, [call, *model]), source, engine, values)

    def put(self, bundle: Bundle) -> None:
        """A model with state or control flow shares tensors with its original, which a copy would not."""
        compiled, table = bundle.compiled, serialization.TensorTable()
        if compiled.shell is not None or any(program.state for program in compiled.programs):
            return
        elsewhere: list[tuple[int, str, str]] = []

        def store(part: Part) -> StoredPart:
            """A plan that has an entry of its own is only referred to."""
            digest = plan_digest(part.plan)
            key = self._cache.key_holding(digest)
            plan = serialization.bytes_tensor(b"" if key else part.plan)
            if key:
                elsewhere.append((table.add(plan), key, digest))
            return StoredPart(plan, part.graph)

        encoded = [programs.encode(program, table, store) for program in compiled.programs]
        data: dict[str, Any] = {"programs": encoded, "plans": elsewhere, "report": bundle.report.to_dict()}
        data["examples"] = self._examples
        self._cache.put_pieces(self._key, packing.pack(data, table.tensors), None, bundle.report.check)

    def get(self, binder: Binder, home: torch.device | None) -> Bundle | None:
        entry = self._cache.get(self._key)
        if entry is None:
            return None
        options, device, original = self._engine.options, self._engine.device, self._source.module
        data, tensors = packing.unpack(entry.plan)
        if data["examples"] != self._examples:  # Its verdict says nothing of these.
            return None
        for position, key, digest in data["plans"]:
            holder = self._cache.get(key)
            if holder is None or plan_digest(holder.plan) != digest:  # The verdict was about that very plan.
                return None
            tensors[position] = serialization.bytes_tensor(holder.plan)
        parts = PartLoader(tensors, options, torch.device)
        found = [
            programs.decode(one, tensors, torch.device, parts.load, device, options.use_cuda_graph)
            for one in data["programs"]
        ]
        if parts.warning:
            return None
        report = Report.from_dict(data["report"])
        report.model = self._source.name
        for segment in report.segments:
            segment.cached = segment.engine != TORCH
        signatures, region = [p.signature for p in found], CompiledRegion("forward", found, original)
        compiled = Compiled(device, binder, signatures, [region], original, None, self._source, home)
        return Bundle(compiled, report, options)


def _has_values(leaf: Any) -> bool:
    return (
        not isinstance(leaf, Input) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_meta)
    )


def _describe(leaf: torch.Tensor | Input, by_magnitude: bool) -> Any:
    """Which ops stay out of float16 depends on how large the examples are."""
    if isinstance(leaf, Input):
        return leaf
    dense = _has_values(leaf)
    peak = (
        float(leaf.detach().abs().max())
        if dense and by_magnitude and leaf.is_floating_point() and leaf.numel()
        else 0
    )
    return dense and leaf.shape, leaf.dtype, leaf.device, math.frexp(peak)[1]
