"""From a compiled model and other weights to another compiled model, by the shortest way that is sound."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import Call, Examples
from porosx.calls.structure import unflatten
from porosx.capture import Source
from porosx.capture.scripting import Reshaped, ReshapedShell
from porosx.cuda.hosting import hosting
from porosx.engines.selection import choose_engine
from porosx.errors import PorosError, RefitError, summary, warn
from porosx.frontends import compiler
from porosx.frontends.job import check_whole
from porosx.frontends.refit.examples import examples_of
from porosx.frontends.refit.state import Loaded, listing, load
from porosx.ir.captured import Capture, Region, Trace
from porosx.ir.tape import ReplayError
from porosx.lowering import Lowerer, replay
from porosx.lowering.refit import NOTE
from porosx.process import compile_lock, meanwhile, quiet
from porosx.report.paths import shorten_in_report
from porosx.report.records import TORCH, Check
from porosx.runtime.compiled import Compiled, CompiledRegion, serve
from porosx.runtime.program import Program, plain_inference, with_tensors
from porosx.runtime.stats import Stats
from porosx.storage import Bundle
from porosx.storage.writer import unwrap
from porosx.verify import Verifier

_WITH_MODEL = "pass the original model to porosx.load as model=, or compile it again"


@contextlib.contextmanager
def working_on(compiled: Compiled) -> Iterator[None]:
    device = compiled.device
    with (
        compile_lock,
        torch.inference_mode(False),
        plain_inference(device),
        torch.cuda.device(device.index if device.type == "cuda" else -1),
    ):
        yield


def with_state(
    old: Bundle, state: Mapping[str, Any], strict: bool, change: str | None = None
) -> tuple[Bundle | None, Loaded]:
    """None if nothing would change. `change` is what has been done to the model since it was compiled."""
    if not isinstance(state, Mapping):
        raise RefitError(f"load_state_dict takes a state dict, not a {type(state).__name__}")
    if odd := [repr(key) for key in state if not isinstance(key, str)]:
        raise RefitError(f"the keys of a state dict are names, not {listing(odd)}")
    compiled, start = old.compiled, time.perf_counter()
    if refusal := _why_no_weights_fit(old):
        raise RefitError(refusal)
    with working_on(compiled):
        loaded = load(compiled, state, strict)
        change = change or loaded.beyond_weights
        if not loaded.changed and not change:
            return None, loaded
        reason = f"{change} has changed" if change else _why_capture_again(old, loaded.changed)
        if reason is None:
            source = loaded.source
            with hosting(loaded.named.values() if source else (), compiled.device) as copies:
                new = _refitted(old, loaded)
            if source:
                source.host_copies = copies
        elif loaded.source is None:
            raise RefitError(f"the file cannot take these weights, since {reason}; {_WITH_MODEL}")
        else:
            new = recompiled(old, loaded.source, reason)
    new.report.compile_seconds = time.perf_counter() - start
    return new, loaded


def _why_no_weights_fit(old: Bundle) -> str | None:
    compiled, again = old.compiled, "compile the model again"
    if compiled.source is None and not compiled.weights:
        return f"an ONNX model or a file of format 1 has no list of its weights; {again}"
    if old.options.quantize and compiled.signatures and not compiled.examples:
        return f"a quantised file has no calibration data for new weights; {again}"
    if rule := compiled.loading_rule:
        advice = again if compiled.original else _WITH_MODEL
        return f"the model loads weights with code of its own ({rule}), which a file does not hold; {advice}"
    return None


def _why_capture_again(old: Bundle, changed: Sequence[str]) -> str | None:
    compiled = old.compiled
    if not compiled.signatures:
        return "it only generates"
    if old.options.quantize:
        return "quantising depends on the weights"
    if compiled.shell is not None:
        return "the model has control flow around its graphs"
    if compiled.source is not None and unwrap(compiled.original) is not compiled.source.module:
        return "the model was scripted"
    for program in compiled.programs:
        if program.trace is None:
            return "its captured graph was not kept"
        if pinned := [key for key in changed if key in program.trace.pinned]:
            return f"the value of {listing(pinned)} is built into its graph"
    return None


def _refitted(old: Bundle, loaded: Loaded) -> Bundle:
    """Where the plans are kept, only the result is checked. If that fails, all is as in `compile`."""
    compiled, source, notes = old.compiled, loaded.source, []
    stored: list[Any] = [program.trace for program in compiled.programs]
    if absent := [name for trace in stored for name in trace.names if name not in loaded.named]:
        raise RefitError(
            f"the file holds {listing(dict.fromkeys(absent))} only as compiled; "
            f"give those weights too, or {_WITH_MODEL}"
        )
    if all(map(replay.fits, compiled.programs)):
        if isinstance(replayed := _replayed(old, loaded), Bundle):
            return _accepted(old, replayed)
        notes.append(f"{NOTE}the passes ran again, since {replayed}")
    try:
        graphs = [trace.graph(loaded.named, compiled.device) for trace in stored]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Another torch may disagree with the one that wrote the graph.
        reason = f"its graph cannot be restored ({summary(error)})"
        if source is None:
            raise RefitError(f"the file cannot take new weights, since {reason}; {_WITH_MODEL}") from error
        return recompiled(old, source, reason)
    verifier = _verifier(old, loaded, graphs)
    new = _lowered(old, loaded, verifier, "passes")
    if new.report.check.verdict == "mismatch":
        del new
        new = _lowered(old, loaded, verifier, "afresh")
    new.report.notes += notes
    return _accepted(old, new)


def _replayed(old: Bundle, loaded: Loaded) -> Bundle | str:
    """From the tapes of the passes, or else why not."""
    programs: Sequence[Any] = old.compiled.programs
    graphs = [
        with_tensors(one.recording.captured, one.trace.constants(loaded.named, old.compiled.device))
        for one in programs
    ]
    try:
        new = _lowered(old, loaded, _verifier(old, loaded, graphs, pure=True), "replay")
    except ReplayError as error:
        return str(error)
    return new.report.check.detail if new.report.check.verdict == "mismatch" else new


def _verifier(old: Bundle, loaded: Loaded, graphs: list[fx.GraphModule], *, pure: bool = False) -> Verifier:
    """`graphs` are the captured ones, with the new weights. `pure` ones have no state, and draw nothing."""
    compiled, source = old.compiled, loaded.source
    traces = [
        Trace(graph, one.signature, one.outputs, [])
        for graph, one in zip(graphs, compiled.programs, strict=True)
    ]
    original: Any = functools.partial(_interpret, [dataclasses.replace(one) for one in traces])
    if source is not None:
        before = compiled.original
        original = (
            Reshaped(source.module, before.reshaping) if isinstance(before, Reshaped) else source.module
        )

    def keep_state() -> Any:
        return contextlib.nullcontext() if pure else ir.preserving(graphs, compiled.device)

    def run(call: Call) -> Any:
        with quiet(), keep_state():
            return call.run(original)

    calls = [call for group in examples_of(compiled, run) for call in group.calls]
    for trace in traces:
        fits = (call for call in calls if not trace.signature.mismatch(*call.flatten()))
        trace.examples = list(fits)
    capture = Capture(old.report.route, [Region("forward", traces, original)], original)
    return Verifier(old.options, compiled.device, capture, calls, keep_state)


def _interpret(traces: Sequence[Trace], *args: Any, **kwargs: Any) -> Any:
    tensors, structure = Call(args, kwargs).flatten()
    fitting = [one for one in traces if not one.signature.mismatch(tensors, structure)]
    trace = next((one for one in fitting if not one.signature.broken(tensors)), fitting[0])
    return unflatten(ir.execute(trace.graph, tensors), trace.outputs)


def _lowered(
    old: Bundle, loaded: Loaded, verifier: Verifier, way: Literal["replay", "passes", "afresh"]
) -> Bundle:
    """All but `afresh` keep the partitions and the plans."""
    compiled, capture, device = old.compiled, verifier.captured, old.compiled.device
    engine, traces, afresh = choose_engine(old.options, device), capture.regions[0].traces, way == "afresh"
    lowerer = Lowerer(old.options, device, engine, verifier, None, lambda stage: None, brief=not afresh)
    lowerer.previous = () if afresh else compiled.programs
    report = copy.deepcopy(dataclasses.replace(old.report, segments=[], passes=[]))
    labels = list(dict.fromkeys(segment.region for segment in old.report.segments))
    is_checked = old.options.verify and all(trace.examples for trace in traces)
    lowered, programs = [], list[Program]()
    with contextlib.ExitStack() as pending:
        with meanwhile(lambda: verifier.prepare(old.report.check) if is_checked else None, only_then=True):
            for number, (trace, before) in enumerate(zip(traces, compiled.programs, strict=True)):
                label = labels[number] if number < len(labels) else ""
                if way == "replay":
                    one = lowerer.replay(trace, before, pending)
                else:
                    one = lowerer.lower(trace, label, len(report.segments), None)
                assert one.program is not None
                one.program.trace = before.trace
                lowered.append(one)
                programs.append(one.program)
                report.segments += one.segments
                report.passes += [dataclasses.replace(record, region=label) for record in one.passes]
        new = dataclasses.replace(
            compiled,
            regions=[CompiledRegion(compiled.regions[0].name, programs, None)],
            original=capture.original if loaded.source else None,
            source=loaded.source,
            weights=loaded.weights,
        )
        if is_checked:
            forward = serve(new, Stats(), "fallback")
            report.check = check_whole(verifier, forward, lowered) if afresh else verifier.model(forward)
        elif old.options.verify:
            report.check = Check(
                "inconclusive", detail="the model accepts none of the inputs that were made up"
            )
        else:
            report.check = Check()
    report.notes = [
        *(note for note in report.notes if not note.startswith(NOTE)),
        *(note for note in lowerer.notes if note.startswith(NOTE)),
        *(NOTE + line for one in lowered for line in one.failures),
    ]
    for segment in report.segments:
        if segment.engine != TORCH and segment.check.verdict == "unchecked":
            segment.check = dataclasses.replace(report.check, detail="as part of the whole model")
    return Bundle(new, report, old.options)


def recompiled(old: Bundle, source: Source, reason: str) -> Bundle:
    """Capture the model again. A graph whose ops are as before keeps its partition and its plans."""
    compiled, options = old.compiled, old.options
    if not compiled.signatures:  # It has only the programs of `generate`, which are built as it is adopted.
        report, regions = copy.deepcopy(old.report), [CompiledRegion("forward", [], source.module)]
        report.notes = [note for note in report.notes if not note.startswith(NOTE)]
        return Bundle(
            dataclasses.replace(compiled, regions=regions, original=source.module, source=source),
            report,
            options,
        )

    def run(call: Call) -> Any:
        with quiet(), source.preserved():
            return call.run(source.module)

    groups: list[Examples] = examples_of(compiled, run)
    if len(groups) < len(compiled.examples or compiled.signatures):
        raise RefitError(f"{reason}, and the model accepts no made-up input; compile it again with examples")
    try:
        new = compiler.compile_again(source, groups, old, () if options.quantize else compiled.programs)
    except RefitError:
        raise
    except PorosError as error:
        raise RefitError(f"the changed model does not compile: {error}") from error
    new.compiled.examples, new.compiled.info = compiled.examples, compiled.info
    new.compiled.statistics = compiled.statistics
    if isinstance(compiled.original, Reshaped) and isinstance(source.module, torch.jit.ScriptModule):
        if new.compiled.shell is None:  # A file's script, whose results the Python model gave other classes.
            raise RefitError(f"the file cannot take these weights, since {reason}; compile the model again")
        reshaping = compiled.original.reshaping
        new.compiled.original = Reshaped(source.module, reshaping)
        new.compiled.shell = ReshapedShell(new.compiled.shell, reshaping)
    new.report.notes.append(f"{NOTE}the model was captured again, since {reason}")
    return _accepted(old, new)


def _accepted(old: Bundle, new: Bundle) -> Bundle:
    """`compile` would leave what fails in PyTorch. A model that is serving must not slow down so."""
    report = new.report
    shorten_in_report(report)
    if report.check.verdict == "mismatch":
        raise RefitError(f"with the new weights the model does not match PyTorch: {report.check.detail}")
    faults = [note for note in report.notes if " in PyTorch, since " in note and note not in old.report.notes]
    if faults and report.coverage < old.report.coverage:
        raise RefitError(f"with the new weights {faults[0].removeprefix(NOTE)}; compile the model with them")
    if faults:
        warn(faults[0].removeprefix(NOTE))
    return new
