"""The capture routes (export, script, children), tried best first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from porosx.calls.signature import Examples
from porosx.capture.children import capture_children
from porosx.capture.effects import find_effects
from porosx.capture.exporting import capture_export
from porosx.capture.scripting import capture_scripted, script
from porosx.capture.source import Source
from porosx.capture.torchscript.capture import capture_script
from porosx.errors import CaptureError, InputError, summary
from porosx.ir.captured import Capture
from porosx.options import PorosOptions
from porosx.process import quiet

_ADVICE = {
    0: "Leave preprocess_mode at None to try torch.export and the model's children as well.",
    1: "Set preprocess_mode to 0 to script the model, or to None to try every route.",
    None: "Move the tensor work into child modules, or keep the state in buffers that are updated in place.",
}


def captures(source: Source, groups: Sequence[Examples], options: PorosOptions) -> Iterator[Capture]:
    """One capture for each route that works. Asking for the next says that the last one was wrong.

    Raises `CaptureError`, with the reason for each route, when none is left.
    """
    failures: list[str] = []
    cause = None
    for route, attempt in _routes(source, groups, options).items():
        try:
            with quiet():
                capture = attempt()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Each of torch's tools has its own ways to fail.
            failures.append(f"{route}: {summary(error, limit=1000).rstrip('.')}")
            cause = error
            continue
        capture.notes[:0] = [f"passed over {failure}" for failure in failures]
        yield capture
        failures.append(f"{route}: its results differ from the model's")
    advice = [] if isinstance(source.module, torch.jit.ScriptModule) else [_ADVICE[options.preprocess_mode]]
    reasons = "; ".join(failures)
    raise CaptureError(" ".join([f"{source.name} cannot be captured. {reasons}.", *advice])) from cause


def _routes(
    source: Source, groups: Sequence[Examples], options: PorosOptions
) -> dict[str, Callable[[], Capture]]:
    module = source.module
    if isinstance(module, torch.jit.ScriptModule):

        def torchscript() -> Capture:
            with source.preserved():
                return capture_script(module, groups, options, "torchscript")

        return {"torchscript": torchscript}
    try:
        with quiet():
            effects = find_effects(source, module, [group.calls[-1] for group in groups])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"{source.name} fails on the example inputs: {summary(error)}") from error

    def scripted() -> Capture:
        return capture_scripted(source, module, script(module), groups, effects, options)

    if options.preprocess_mode == 0 and not source.is_graph:
        return {"script": scripted}
    if options.preprocess_mode == 1:
        return {"trace": lambda: capture_export(source, module, groups, effects, "trace")}
    return {
        "export": lambda: capture_export(source, module, groups, effects, "export"),
        "script": scripted,
        "children": lambda: capture_children(source, groups, effects, options),
    }
