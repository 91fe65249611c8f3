"""`Generator`: the model's own `generate`, with each call that it makes of the model sent to the engines."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from transformers.cache_utils import Cache

from porosx.calls.signature import Call
from porosx.errors import warn
from porosx.frontends.generation.building import DECODE, ENCODER, STEP, trials
from porosx.frontends.generation.caches import Miss
from porosx.frontends.generation.decoder import Decoder
from porosx.frontends.generation.handover import calling, has_usual_loop, sample
from porosx.frontends.generation.loop import Loop
from porosx.frontends.generation.programs import Programs
from porosx.frontends.generation.slots import SlotPool
from porosx.options import PorosOptions
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, miss_handler, transferring
from porosx.runtime.stats import Stats
from porosx.verify.measure import Trial


class Generator:
    def __init__(self, compiled: Compiled, report: Report, options: PorosOptions, stats: Stats) -> None:
        self._compiled, self._options, self._stats = compiled, options, stats
        self.programs = Programs(compiled, report, options, stats)
        self._model: Any = self.programs.model
        self._warned: set[str] = set()
        self._slots = SlotPool(compiled.device, stats, options.use_cuda_graph)

    def prepare(self) -> Decoder | str:
        """The decoder, or why there is none."""
        return self.programs.prepare()

    def trials(self) -> list[list[Trial]]:
        """For each part, its results beside the model's, which must be on the device."""
        if STEP not in self._compiled.generation or isinstance(decoder := self.prepare(), str):
            return []
        return trials(decoder, with_encoder=ENCODER in self._compiled.generation)

    def serving(self, served: Callable[..., Any]) -> Callable[..., Any]:
        """`served`, and the step for calls with a cache; for all calls, where there were no examples."""
        compiled = self._compiled
        on_miss = miss_handler(compiled, self._stats, self._options.on_shape_miss)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if compiled.signatures and not (
                STEP in compiled.generation and any(isinstance(v, Cache) for v in (*args, *kwargs.values()))
            ):
                return served(*args, **kwargs)
            try:
                return self._decode(args, kwargs)
            except Miss as miss:
                reason = str(miss)
            return served(*args, **kwargs) if compiled.home else on_miss(Call(args, kwargs), reason)

        return forward

    def _decode(self, args: Any, kwargs: dict[str, Any], on_copy: Callable[[], None] = lambda: None) -> Any:
        decoder = self.prepare()
        if isinstance(decoder, str):
            raise Miss(decoder)
        positional = dict(zip(decoder.names.parameters, args, strict=False))
        if len(positional) < len(args) or not positional.keys().isdisjoint(kwargs):
            raise Miss("its arguments do not fit forward")
        return decoder(positional | kwargs, on_copy)

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        home, device = self._compiled.home, self._compiled.device
        return (transferring(self._generate, home, device) if home else self._generate)(*args, **kwargs)

    def _generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, run on a shallow copy of it, so that other threads notice nothing."""
        model, compiled, reasons, steps = self._model, self._compiled, list[str](), 0

        def note(reason: str) -> None:
            reasons.append(reason)
            kind = re.sub(r"\d+", "", reason)  # Other sizes are no news.
            if len(reasons) == 1 and kind not in self._warned:
                self._warned.add(kind)
                warn(f"generate() is not accelerated{reason}")

        def copied() -> None:
            if steps > 1:
                note(
                    " in full: the cache is copied at each step, since beam search or the like rearranges it"
                )

        def missed(miss: Miss) -> None:
            self._stats.misses += 1
            note(f" in full, and runs the model in PyTorch where {miss}")
            compiled.reload()

        def falling_back(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return fast(args, kwargs)
                except Miss as miss:
                    missed(miss)
                return plain(*args, **kwargs)

            return call

        def step(args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal steps
            steps += 1
            return self._decode(args, kwargs, copied)

        @contextlib.contextmanager
        def start(*arguments: Any) -> Iterator[Loop]:
            with self._slots.lease() as slot:
                yield Loop(cast(Decoder, decoder), self.programs.first_step, missed, slot, *arguments)

        if isinstance(decoder := self.prepare(), str):
            self._stats.misses += 1
            note(f", and runs in PyTorch: {decoder}")
            compiled.reload()
            return model.generate(*args, **kwargs)
        has_cache = any(isinstance(value, Cache) for value in kwargs.values())
        proxy = calling(model, falling_back(step, model), self._proxy_type)
        vars(proxy)["get_compiled_call"] = lambda config: falling_back(step, model)
        vars(proxy)["create_masks_for_generate"] = lambda attention_mask=None, **others: attention_mask
        vars(proxy)["_optimize_model_for_decode"] = contextlib.nullcontext  # It would change the model.
        vars(proxy)["_porosx_loop"] = decoder, start, has_cache
        if decoder.names.has_encoder:
            encoder = calling(model.get_encoder(), falling_back(self._call_encoder, model.get_encoder()))
            vars(proxy)["get_encoder"] = lambda *a, **k: model.get_encoder(*a, **k) if a or k else encoder
        if self._needs_weights(decoder, kwargs):
            compiled.reload()
        offloaded = compiled.offloaded
        try:
            result = proxy.generate(*args, **kwargs)
        except RuntimeError as error:
            if steps or not offloaded or "device" not in str(error):
                raise
            compiled.reload()  # Its own `generate` calls a part of the model, such as the embeddings.
            result = proxy.generate(*args, **kwargs)
        if not steps:
            self._stats.misses += 1
            note(", and runs in PyTorch: it never calls the model itself")
        return result

    def _needs_weights(self, decoder: Decoder, kwargs: dict[str, Any]) -> bool:
        """Whether there are inputs, such as images, that transformers may encode before the first step."""
        names = decoder.names
        known = (
            "inputs",
            self._model.main_input_name,
            "attention_mask",
            names.tokens,
            names.mask,
            names.positions,
        )
        further = (value for name, value in kwargs.items() if name in names.parameters and name not in known)
        return any(isinstance(value, torch.Tensor) for value in further)

    @functools.cached_property
    def _proxy_type(self) -> type:
        """transformers looks the loop up in the class. And the device is not that of offloaded weights."""
        kind, device = type(self._model), self._compiled.device
        if device.type == "cpu" and DECODE not in self._compiled.generation:
            return kind
        members: dict[str, Any] = {"__module__": kind.__module__, "device": property(lambda _: device)}
        if DECODE in self._compiled.generation and has_usual_loop(self._model):
            members["_sample"] = lambda proxy, *args, **call: sample(
                proxy, *proxy._porosx_loop, *args, **call
            )
        return type(kind.__name__, (kind,), members)

    def _call_encoder(self, args: Any, kwargs: dict[str, Any]) -> Any:
        given = dict(zip(inspect.signature(self._model.get_encoder().forward).parameters, args, strict=False))
        given |= kwargs
        if given.pop("return_dict", None) is not True:
            raise Miss("its encoder is to return a tuple")
        return self.programs.encode(given)
