"""`Programs`: builds the parts that `generate` calls when they are first needed, and runs them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from porosx import ir
from porosx.calls.signature import Call, Examples, Signature
from porosx.capture import Source
from porosx.capture.copying import Move
from porosx.capture.state import Snapshot, is_dense
from porosx.cuda.driver import empty_cache
from porosx.engines import make_engine
from porosx.engines.base import results_from
from porosx.errors import CaptureError, PorosError, summary
from porosx.frontends.generation import building
from porosx.frontends.generation.building import CROSS, DECODE, ENCODER, STEP
from porosx.frontends.generation.caches import Miss
from porosx.frontends.generation.cross import CrossAttentionCache
from porosx.frontends.generation.decoder import Decoder, refuse_others
from porosx.frontends.generation.examples import spectrogram_examples, token_examples, with_blind_queries
from porosx.frontends.generation.limits import Limits
from porosx.frontends.generation.slots import Slot, Work
from porosx.options import PorosOptions
from porosx.process import compile_lock, exact_float32, keeping_young, meanwhile
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled
from porosx.runtime.dispatch import Dispatcher
from porosx.runtime.program import Program, plain_inference
from porosx.runtime.slots import CpuSlots, GpuSlots
from porosx.runtime.stats import Stats

_GPU_ENGINE = "triton"


class _Borrowed(Source):
    """A module around the private copy, whose weights are not its own to move."""

    def offload(self, keep: Any = ()) -> None:
        pass

    @contextlib.contextmanager
    def preserved(self, part: nn.Module | None = None) -> Iterator[Snapshot]:
        with super().preserved(part) as snapshot, exact_float32():  # So that cuDNN compiles no attention.
            yield snapshot


class Programs:
    """They are kept in `compiled.generation`, by the name of the part."""

    def __init__(self, compiled: Compiled, report: Report, options: PorosOptions, stats: Stats) -> None:
        self._compiled, self._report, self._options, self._stats = compiled, report, options, stats
        self._source = cast(Source, compiled.source)
        self.model: Any = self._source.module
        self._decoder: Decoder | str | None = None
        self._forget_sessions()
        self._encoder_failure: str | None = None
        self._ignores_mask: bool | None = None
        self._tried: set[Limits] = set()

    def prepare(self, build: building.Build | None = None) -> Decoder | str:
        """The decoder, or why there is none. `build` is for one who wants the reports, and the errors."""
        if self._decoder is None:
            with self._building(offload=build is not None):
                try:
                    self._decoder = self._decoder or self._make_decoder(build or self._build_and_note)
                except Miss as error:
                    self._decoder = summary(error)
        return self._decoder

    @contextlib.contextmanager
    def _building(self, *, offload: bool = False) -> Iterator[None]:
        """With the model's weights on the device. They leave it again, unless a call has needed them."""
        compiled = self._compiled
        with (
            compile_lock,
            keeping_young() as collect,
            results_from(None),
            torch.inference_mode(False),
            plain_inference(compiled.device),
            torch.cuda.device(compiled.device.index if compiled.device.type == "cuda" else -1),
        ):
            offload, misses = offload or compiled.offloaded, self._stats.misses
            compiled.reload()
            try:
                yield
            finally:
                if compiled.device.type == "cuda":
                    self._host(with_model=offload and misses == self._stats.misses)
                    collect()  # FX graphs are full of cycles, and these hold weights.
                    empty_cache()

    def _host(self, *, with_model: bool) -> None:
        """Move new segments' constants to the host, where those that are the model's share its memory."""
        before, move = list(self.model.parameters()), Move(None, torch.device("cpu"))
        if with_model:
            self._compiled.offload()
        for old, new in zip(before, self.model.parameters(), strict=True):
            if new.is_cpu and is_dense(new):
                move.reuse(old, new)
        programs = (program for some in self._compiled.generation.values() for program in some)
        for graph in (part.graph for program in programs for part in program.parts if part.graph):
            for node in filter(ir.is_constant, graph.graph.nodes):
                if not (constant := ir.attribute(node)).is_cpu:
                    setattr(graph, str(node.target), move.tensor(constant))

    def _make_decoder(self, build: building.Build) -> Decoder:
        model, device = self.model, self._compiled.device
        if device.type == "cuda" and self._options.engine not in ("auto", _GPU_ENGINE):
            raise Miss(f'the {self._options.engine} engine keeps no key-value cache; leave engine at "auto"')
        if device.type == "cuda" and (
            reason := make_engine(_GPU_ENGINE, self._options, device).unavailable()
        ):
            raise Miss(f"on a GPU only the Triton engine keeps a key-value cache, and {reason}")
        if type(model).__call__ is not nn.Module.__call__ or "generate" in vars(model):
            raise Miss("the model has a __call__ or a generate of its own")
        with self._source.preserved(), exact_float32():
            decoder = building.probe(model, self._source.reads.recording)
        if STEP not in self._compiled.generation:
            limits = decoder.limits()
            with self._all_or_none(), meanwhile(lambda: self._build_decoder(decoder, limits, build)):
                if decoder.names.has_encoder:
                    self._foresee_encoder(build)
            if device.type == "cuda" and self._options.engine == "auto":
                self._report.notes.append(
                    f"generate: the engine is {_GPU_ENGINE}, since TensorRT keeps no key-value cache"
                )
        return dataclasses.replace(
            decoder, step=self._step, cross=self._cross, encode=self.encode, expected={}
        )

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """No part is of use without the others."""
        before = self._compiled.generation
        try:
            yield
        except BaseException:
            self._compiled.generation = before
            self._forget_sessions()
            raise

    def _foresee_encoder(self, build: building.Build) -> None:
        """Where nothing tells the shapes that it takes, it is built when it is called."""
        if inputs := token_examples(self.model):
            self._build_encoder(inputs, build)
        elif inputs := spectrogram_examples(self.model):
            with contextlib.suppress(Miss):
                self._build_encoder(inputs, build)

    def _build_decoder(self, decoder: Decoder, limits: Limits, build: building.Build) -> None:
        with self._all_or_none():
            reason = building.build_decoder(decoder, limits, build)
        if reason:
            self._report.notes.append(
                f"generate: transformers' loop runs, since on buffers of a fixed size {reason}"
            )

    def build(self, name: str, module: nn.Module, examples: Examples, *, only_plan: bool = False) -> Report:
        """Compile one part. It shares the private copy's weights."""
        from porosx.frontends import compiler  # It makes the modules that hold these programs.

        dump_dir = self._options.dump_dir and Path(self._options.dump_dir, name.replace(" ", "_"))
        options = self._options.replace(
            preprocess_mode=1, debug=False, dump_dir=dump_dir, calibration=None, metric=None
        )
        if self._compiled.device.type == "cuda":
            options = options.replace(engine=_GPU_ENGINE, autotune=False)
        source = _Borrowed(module, f"{self._source.name}'s {name}")
        if only_plan:
            return compiler.explain(source, examples, options)
        part = compiler.compile_part(source, examples, options)
        if name == STEP and options.verify:
            _check_padding(part._compiled.programs, with_blind_queries(examples))
        for program in part._compiled.programs:
            program.trace = None  # New weights build it anew.
        others = [
            one for one in self._programs(name) if not _replaces(examples.signature, one.signature, name)
        ]
        self._compiled.generation = {**self._compiled.generation, name: [*others, *part._compiled.programs]}
        self._forget_sessions()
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

    def _forget_sessions(self) -> None:
        """The parts share their slots, and so their activation memory."""
        device = self._compiled.device
        self._slots = GpuSlots(device, 0, self._stats, replay=False) if device.type == "cuda" else CpuSlots()
        self._dispatchers: dict[str, Dispatcher] = {}

    def _run(self, name: str, *args: Any) -> Any:
        dispatchers, slots = self._dispatchers, self._slots
        if name not in dispatchers:
            dispatchers[name] = Dispatcher(self._programs(name), slots, self._stats, _raise_miss)
        return dispatchers[name](*args)

    def _cross(self, states: Tensor) -> Any:
        self._cover(batch=len(states), source=states.shape[1])
        return self._run(CROSS, states)

    def _step(self, *args: Any) -> Any:
        name, args = self._choose(*args)
        return self._run(name, *args)

    def _choose(self, tokens: Tensor, mask: Tensor, *args: Any) -> tuple[str, tuple[Any, ...]]:
        """The part that takes a call of `ModelStep`, and its arguments."""
        *between, keep, encoded = args
        sizes = {"batch": len(tokens), "total": mask.shape[1]}
        self._cover(**sizes, source=encoded["states"].shape[1] if encoded else 1)
        if tokens.shape[1] == 1 and self._covers(DECODE, sizes):
            return DECODE, (tokens, mask, *between, None, encoded)
        if keep is None and cast(Decoder, self._decoder).names.keep:
            keep = tokens.new_zeros(1)
        return STEP, (tokens, mask, *between, keep, encoded)

    def _covers(self, name: str, sizes: dict[str, int]) -> bool:
        ranges = (one.signature.symbols for one in self._programs(name))
        return any(all(size <= one[key].max for key, size in sizes.items() if key in one) for one in ranges)

    def _cover(self, batch: int, total: int = 1, source: int = 1) -> None:
        """Compile once more if a call is past the limits of every step so far."""
        sizes = {"batch": batch, "total": total, "source": source}
        if self._covers(STEP, sizes):
            return
        decoder = cast(Decoder, self._decoder)
        limits = decoder.limits(batch, total, source)
        if limits == decoder.limits() or limits in self._tried:  # The call then says what it misses.
            return
        with self._building(), contextlib.suppress(Miss):
            try:
                if not (self._covers(STEP, sizes) or limits in self._tried):
                    plain = dataclasses.replace(decoder, cross=CrossAttentionCache(self.model))
                    self._build_decoder(plain, limits, self._build_and_note)
            finally:
                self._tried.add(limits)

    def first_step(self, slot: Slot, arguments: tuple[Any, ...], logits: Tensor) -> Work:
        """Run a decode step on sessions of its own, and return how to replay it. It may raise `Miss`."""
        name, given = self._choose(*arguments)
        flat, stats = Call(given, {}).flatten(), self._stats
        reasons = {one: one.signature.mismatch(*flat) for one in self._programs(name)}
        if (program := next((one for one, reason in reasons.items() if not reason), None)) is None:
            raise Miss(min(filter(None, reasons.values())))
        run = Dispatcher([program], CpuSlots(), Stats(), _raise_miss)
        replay = slot.record(lambda: logits.copy_(run(*given).logits[:, -1]), program.capture_blocker is None)
        stats.engine_calls += program.engines

        def again() -> None:
            replay()
            stats.engine_calls += program.engines

        return again

    def encode(self, given: dict[str, Any]) -> Any:
        main, mask = self.model.main_input_name, given.pop("attention_mask", None)
        inputs = {main: given.pop(main, None)}
        refuse_others(given)
        if not isinstance(inputs[main], torch.Tensor):
            raise Miss(f"it is called without {main}")
        if main == "input_ids":
            inputs[main] = inputs[main].long()
            mask = torch.ones_like(inputs[main]) if mask is None else mask.ne(0).long()
        if mask is not None and not self._needs_no_mask(inputs):
            inputs = {"attention_mask": mask, **inputs}
        if not (self._encodes(inputs) or self._encoder_failure) and self._may_compile_for(inputs):
            with self._building():
                if not (self._encodes(inputs) or self._encoder_failure):
                    self._build_encoder(inputs, self._build_and_note)
        if self._encoder_failure and not self._encodes(inputs):
            raise Miss(self._encoder_failure)
        return self._run(ENCODER, inputs)

    def _needs_no_mask(self, inputs: dict[str, Any]) -> bool:
        """Whether an encoder that was compiled with no mask serves a call that has one."""
        if "input_ids" in inputs or not self._encodes(inputs):
            return False
        if self._ignores_mask is None:
            with self._building(), exact_float32():
                self._ignores_mask = building.ignores_mask(self.model.get_encoder(), inputs)
        return self._ignores_mask

    def _may_compile_for(self, inputs: dict[str, Any]) -> bool:
        """An encoder of text has been compiled already, so only its limits can be in the way."""
        if (tokens := inputs.get("input_ids")) is None:
            return True
        ranges = (span for one in self._programs(ENCODER) for span in one.signature.symbols.values())
        return tokens.ndim == 2 and any(
            size > span.max for size, span in zip(tokens.shape, ranges, strict=False)
        )

    def _encodes(self, inputs: dict[str, Any]) -> bool:
        flat = Call((inputs,), {}).flatten()
        return any(program.signature.mismatch(*flat) is None for program in self._programs(ENCODER))

    def _build_encoder(self, inputs: dict[str, Any], build: building.Build) -> None:
        structure = Call((inputs,), {}).flatten()[1]
        known = (one.signature for one in self._programs(ENCODER) if one.signature.structure == structure)
        try:
            with exact_float32(), self._source.reads.recording(), torch.no_grad():
                self.model.get_encoder()(**{name: tensor[:1] for name, tensor in inputs.items()})
        except Exception:
            raise Miss("its encoder refuses the inputs") from None
        try:
            building.build_encoder(self.model, inputs, next(known, None), build)
        except CaptureError as error:
            self._encoder_failure = summary(error)


def _check_padding(programs: list[Program], call: Call) -> None:
    """Padding may give any numbers but NaN, which would reach the tokens through the cache."""
    with contextlib.suppress(Miss):
        result = call.run(Dispatcher(programs, CpuSlots(), Stats(), _raise_miss))
        if result[0][:, -1].isnan().any():
            raise CaptureError("its step gives NaN for a batch that is padded on the left")


def _replaces(new: Signature, old: Signature, name: str) -> bool:
    """An encoder is compiled again for all that it took before, and a step for other limits."""
    ends = [{key: span.max for key, span in one.symbols.items()} for one in (new, old)]
    return new.structure == old.structure and (name == ENCODER or ends[0] == ends[1])


def _raise_miss(call: Call, reason: str) -> None:
    raise Miss(reason)
