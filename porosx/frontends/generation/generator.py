"""`Generator`: transformers' own loop, with each call that it makes of the model sent to the engines."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers.cache_utils import Cache

from porosx.calls.signature import Call, Examples
from porosx.capture import Source
from porosx.errors import CaptureError, PorosError, summary, warn
from porosx.frontends.generation import building
from porosx.frontends.generation.building import CROSS, ENCODER, STEP
from porosx.frontends.generation.caches import Miss
from porosx.frontends.generation.decoder import Decoder, refuse_others
from porosx.options import PorosOptions
from porosx.process import compile_lock, quiet
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, miss_handler, transferring
from porosx.runtime.dispatch import Dispatcher
from porosx.runtime.program import Program, plain_inference
from porosx.runtime.slots import CpuSlots
from porosx.runtime.stats import Stats


class Generator:
    """Its programs are `compiled.generation`, which it builds when they are first needed."""

    def __init__(self, compiled: Compiled, report: Report, options: PorosOptions, stats: Stats) -> None:
        self._compiled, self._report, self._options, self._stats = compiled, report, options, stats
        self._source = cast(Source, compiled.source)
        self._model: Any = self._source.module
        self._warned: set[str] = set()
        self._decoder: Decoder | str | None = None
        self._dispatchers: dict[str, Dispatcher] = {}
        self._encoder_failure: str | None = None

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
        model, reasons, steps = self._model, list[str](), 0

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

        def falling_back(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return fast(args, kwargs)
                except Miss as miss:
                    self._stats.misses += 1
                    note(f" in full, and runs the model in PyTorch where {miss}")
                return plain(*args, **kwargs)

            return call

        def step(args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal steps
            steps += 1
            return self._decode(args, kwargs, copied)

        if isinstance(decoder := self.prepare(), str):
            self._stats.misses += 1
            note(f", and runs in PyTorch: {decoder}")
            return model.generate(*args, **kwargs)
        proxy = _calling(model, falling_back(step, model))
        vars(proxy)["get_compiled_call"] = lambda config: falling_back(step, model)
        vars(proxy)["create_masks_for_generate"] = lambda attention_mask=None, **others: attention_mask
        if decoder.names.has_encoder:
            encoder = _calling(model.get_encoder(), falling_back(self._call_encoder, model.get_encoder()))
            vars(proxy)["get_encoder"] = lambda *a, **k: model.get_encoder(*a, **k) if a or k else encoder
        result = proxy.generate(*args, **kwargs)
        if not steps:
            self._stats.misses += 1
            note(", and runs in PyTorch: it never calls the model itself")
        return result

    def prepare(self, build: building.Build | None = None) -> Decoder | str:
        """The decoder, or why there is none. `build` is for one who wants the reports, and the errors."""
        if self._decoder is None:
            with compile_lock, torch.inference_mode(False), plain_inference(self._compiled.device):
                try:
                    self._decoder = self._decoder or self._make_decoder(build or self._build_and_note)
                except Miss as error:
                    self._decoder = summary(error)
        return self._decoder

    def _make_decoder(self, build: building.Build) -> Decoder:
        model, programs = self._model, self._compiled.generation
        if self._compiled.device.type != "cpu":
            raise Miss("only the engines for a CPU keep a key-value cache")
        if type(model).__call__ is not nn.Module.__call__ or "generate" in vars(model):
            raise Miss("the model has a __call__ or a generate of its own")
        with quiet(), self._source.preserved(), self._source.reads.recording():
            decoder = building.probe(model)
        if STEP not in programs:
            building.build_decoder(decoder, build)
            if decoder.names.has_encoder and (inputs := building.token_examples(model)):
                self._build_encoder(inputs, build)
        step, cross = (functools.partial(self._run, name) for name in (STEP, CROSS))
        return dataclasses.replace(decoder, step=step, cross=cross, encode=self._encode)

    def build(self, name: str, module: nn.Module, examples: Examples, *, only_plan: bool = False) -> Report:
        """Compile one part. It shares the private copy's weights."""
        from porosx.frontends import compiler  # It makes the modules that hold a `Generator`.

        dump_dir = self._options.dump_dir and Path(self._options.dump_dir, name.replace(" ", "_"))
        options = self._options.replace(
            preprocess_mode=1, debug=False, dump_dir=dump_dir, calibration=None, metric=None
        )
        source = Source(module, f"{self._source.name}'s {name}")
        if only_plan:
            return compiler.explain(source, examples, options)
        part = compiler.compile(source, examples, options)
        for program in part._compiled.programs:
            program.trace = None  # New weights build it anew.
        others = [
            one for one in self._programs(name) if one.signature.structure != examples.signature.structure
        ]
        self._compiled.generation = {**self._compiled.generation, name: [*others, *part._compiled.programs]}
        self._dispatchers = {}
        return part.report

    def _build_and_note(self, name: str, module: nn.Module, examples: Examples) -> None:
        try:
            report = self.build(name, module, examples)
        except PorosError as error:  # The user has asked for tokens, and gets them whatever the options.
            raise CaptureError(summary(error)) from error
        self._report.notes.append(
            f"generate: the {name} has {report.coverage:.0%} coverage, {report.check.verdict}"
        )

    def _programs(self, name: str) -> list[Program]:
        return self._compiled.generation.get(name, [])

    def _run(self, name: str, *args: Any) -> Any:
        dispatchers = self._dispatchers
        if name not in dispatchers:
            dispatchers[name] = Dispatcher(self._programs(name), CpuSlots(), self._stats, _raise_miss)
        return dispatchers[name](*args)

    def _call_encoder(self, args: Any, kwargs: dict[str, Any]) -> Any:
        given = dict(zip(inspect.signature(self._model.get_encoder().forward).parameters, args, strict=False))
        given |= kwargs
        if given.pop("return_dict", None) is not True:
            raise Miss("its encoder is to return a tuple")
        return self._encode(given)

    def _encode(self, given: dict[str, Any]) -> Any:
        main, mask = self._model.main_input_name, given.pop("attention_mask", None)
        inputs = {main: given.pop(main, None)}
        refuse_others(given)
        if not isinstance(inputs[main], torch.Tensor):
            raise Miss(f"it is called without {main}")
        if main == "input_ids":
            inputs[main] = inputs[main].long()
            mask = torch.ones_like(inputs[main]) if mask is None else mask.ne(0).long()
        inputs = inputs if mask is None else {"attention_mask": mask, **inputs}
        if not self._encodes(inputs) and main != "input_ids":
            with compile_lock:
                if not (self._encodes(inputs) or self._encoder_failure):
                    self._build_encoder(inputs, self._build_and_note)
        if self._encoder_failure and not self._encodes(inputs):
            raise Miss(self._encoder_failure)
        return self._run(ENCODER, inputs)

    def _encodes(self, inputs: dict[str, Any]) -> bool:
        flat = Call((inputs,), {}).flatten()
        return any(program.signature.mismatch(*flat) is None for program in self._programs(ENCODER))

    def _build_encoder(self, inputs: dict[str, Any], build: building.Build) -> None:
        structure = Call((inputs,), {}).flatten()[1]
        known = (one.signature for one in self._programs(ENCODER) if one.signature.structure == structure)
        try:
            with self._source.reads.recording(), torch.no_grad():
                self._model.get_encoder()(**{name: tensor[:1] for name, tensor in inputs.items()})
        except Exception:
            raise Miss("its encoder refuses the inputs") from None
        try:
            building.build_encoder(self._model, inputs, next(known, None), build)
        except CaptureError as error:
            self._encoder_failure = summary(error)


def _raise_miss(call: Call, reason: str) -> None:
    raise Miss(reason)


def _calling(module: nn.Module, function: Callable[..., Any]) -> Any:
    """A shallow copy of a module, of which a call is one of `function`."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _compiled_call_impl=function)
    return copy
