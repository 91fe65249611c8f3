"""`Generator`: the model's own `generate`, with each call that it makes of the model sent to the engines."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn
from transformers import GenerationMixin
from transformers.cache_utils import Cache

from porosx.calls.signature import Call
from porosx.errors import warn
from porosx.frontends.generation.building import DECODE, STEP
from porosx.frontends.generation.caches import Miss
from porosx.frontends.generation.decoder import Decoder, new_cache
from porosx.frontends.generation.loop import Loop
from porosx.frontends.generation.programs import Programs
from porosx.frontends.generation.slots import SlotPool
from porosx.frontends.generation.step import CACHE_NAMES
from porosx.options import PorosOptions
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, miss_handler, transferring
from porosx.runtime.stats import Stats

_LOOP_METHODS = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
"""`Loop` does what transformers' own do, so a model that has another keeps transformers' loop."""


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

        def sample(proxy: Any, *args: Any, **call: Any) -> Any:
            nonlocal steps
            with contextlib.ExitStack() as stack:
                try:
                    loop, logits = stack.enter_context(self._loop(proxy, missed, has_cache, *args, **call))
                except Miss:  # transformers' loop meets it again, if it matters.
                    loop = None
                if loop is not None:
                    steps += 1
                    sequences = loop.run(logits)
            return loop.result(sequences) if loop else type(model)._sample(proxy, *args, **call)

        if isinstance(decoder := self.prepare(), str):
            self._stats.misses += 1
            note(f", and runs in PyTorch: {decoder}")
            compiled.reload()
            return model.generate(*args, **kwargs)
        has_cache = any(isinstance(value, Cache) for value in kwargs.values())
        proxy = _calling(model, falling_back(step, model), self._proxy_type)
        vars(proxy)["get_compiled_call"] = lambda config: falling_back(step, model)
        vars(proxy)["create_masks_for_generate"] = lambda attention_mask=None, **others: attention_mask
        vars(proxy)["_optimize_model_for_decode"] = contextlib.nullcontext  # It would change the model.
        vars(proxy)["_porosx_sample"] = sample
        if decoder.names.has_encoder:
            encoder = _calling(model.get_encoder(), falling_back(self._call_encoder, model.get_encoder()))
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
        if all(getattr(kind, name, None) is getattr(GenerationMixin, name, 0) for name in _LOOP_METHODS):
            members["_sample"] = lambda proxy, *args, **call: proxy._porosx_sample(proxy, *args, **call)
        return type(kind.__name__, (kind,), members)

    @contextlib.contextmanager
    def _loop(
        self,
        proxy: Any,
        missed: Callable[[Miss], None],
        has_cache: bool,
        /,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Iterator[tuple[Loop, torch.Tensor]]:
        """A loop for the arguments of `_sample`, and the prompt's logits. Entering may raise `Miss`."""
        config, decoder = generation_config, cast(Decoder, self.prepare())
        asks = ("is_assistant", "prefill_chunk_size", "output_attentions", "output_hidden_states")
        if (
            DECODE not in self._compiled.generation
            or synced_gpus
            or not model_kwargs.get("use_cache")
            or input_ids.device != self._compiled.device
            or any(getattr(config, name, None) for name in asks)
            or not vars(proxy).keys().isdisjoint(_LOOP_METHODS)
        ):
            raise Miss("it needs transformers' loop")
        keep_cache = has_cache or config.return_dict_in_generate
        if not keep_cache and config.cache_implementation == "static":  # Nobody will see which kind it was.
            model_kwargs |= {name: new_cache(self._model) for name in CACHE_NAMES if name in model_kwargs}
        given = _calling(proxy, lambda **given: given)._prefill(input_ids, config, model_kwargs)
        request = decoder.request(given)
        with self._slots.lease() as slot:
            loop = Loop(
                decoder,
                self.programs.first_step,
                missed,
                slot,
                request,
                input_ids,
                logits_processor,
                stopping_criteria,
                config,
                streamer,
            )
            logits = None
            try:
                logits = loop.prefill()
                yield loop, logits
            finally:
                loop.close(keep_cache or logits is None)

    def _call_encoder(self, args: Any, kwargs: dict[str, Any]) -> Any:
        given = dict(zip(inspect.signature(self._model.get_encoder().forward).parameters, args, strict=False))
        given |= kwargs
        if given.pop("return_dict", None) is not True:
            raise Miss("its encoder is to return a tuple")
        return self.programs.encode(given)


def _calling(module: nn.Module, function: Callable[..., Any], kind: type | None = None) -> Any:
    """A shallow copy of a module, of which a call is one of `function`."""
    copy: Any = object.__new__(kind or type(module))
    vars(copy).update(vars(module), _compiled_call_impl=function)
    return copy
