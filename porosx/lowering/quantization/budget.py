"""How much accuracy quantising may cost, and whether a compiled model keeps to that."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from porosx.calls.signature import Call
from porosx.errors import InputError, OptionError, PorosWarning, summary
from porosx.lowering.quantization.calibration import Graphs, results_of
from porosx.options import PorosOptions
from porosx.process import exact_float32, quiet
from porosx.report import strings
from porosx.report.records import Check
from porosx.verify.measure import relative_error, spread

DEFAULT_TOLERANCE = 0.05


def score(metric: Callable[[Any], Any], module: Any, of: str) -> float:
    """The user's metric of a module, which errors call `of`."""
    try:
        with quiet(PorosWarning):
            value = metric(module)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise OptionError(f"metric raised {type(error).__name__} on {of}: {summary(error)}") from error
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise OptionError(
            f"metric must return one number, and gave a {type(value).__name__} on {of}"
        ) from None
    if math.isnan(number):
        raise OptionError(f"metric gave {value!r} on {of}; it must give a number, where higher is better")
    return number


def with_centred(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Also each row less its mean. Logits share an offset that means nothing, and would hide an error."""
    rows = (
        one.float() for one in results if one.is_floating_point() and 0 < one.ndim <= 3 and one.shape[-1] > 1
    )
    return [*results, *(one - one.nan_to_num(0, 0, 0).mean(-1, keepdim=True) for one in rows)]


class MetricBudget:
    """The user's metric, and how far it may drop from that of `original`."""

    def __init__(self, options: PorosOptions, original: Any, preserved: Callable[[], Any]) -> None:
        self._metric = cast(Callable[[Any], Any], options.metric)
        self._drop, self._preserved = options.max_metric_drop, preserved
        with preserved():
            self._baseline = score(self._metric, original, "the original model")
        if math.isinf(self._baseline):
            raise OptionError(
                f"metric gave {self._baseline} on the original model, so no drop can be measured"
            )

    def __str__(self) -> str:
        return f"a drop of {100 * self._drop:.3g}% from a metric of {self._baseline:.6g}"

    def check(self, module: Any) -> Check:
        with self._preserved():
            value = score(self._metric, module, "a quantised model")
        misses, baseline = module.stats.misses, self._baseline
        if not module.stats.engine_calls:
            cause = "its calls differ from what was compiled" if misses else "it never calls the module"
            raise OptionError(
                f"metric does not measure the quantised model, since {cause}. Have it call the module "
                "with inputs like the examples, or compile for a range that covers them"
            )
        if value < baseline - self._drop * abs(baseline):
            return Check("mismatch", detail=f"the metric is {value:.6g}")
        detail = f"by the metric alone, which is {value:.6g} against the original's {baseline:.6g}"
        if misses:
            detail += f"; {misses:,} of its calls missed the engines, and ran the original"
        return Check("inconclusive" if misses > module.stats.engine_calls else "verified", detail=detail)


class Budget:
    def __init__(self, options: PorosOptions, graphs: Graphs, original: Any, calls: Sequence[Call]) -> None:
        """`original` is what the metric is given for its baseline, and `calls` are held out."""
        self._options, self._graphs, self._calls = options, graphs, calls
        self.metric = None if options.metric is None else MetricBudget(options, original, graphs.preserved)

    def __str__(self) -> str:
        return str(self.metric or f"a relative error of {self._options.tolerance or DEFAULT_TOLERANCE:.3g}")

    def compared(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors whose errors count."""
        return list(results) if self._options.tolerance and not self.metric else with_centred(results)

    def check(self, module: Any) -> Check:
        """A mismatch if the compiled `module` is over the budget."""
        return self.metric.check(module) if self.metric else self._by_error(module)

    @functools.cached_property
    def _expected(self) -> list[list[torch.Tensor]]:
        try:
            with exact_float32():
                return [
                    self._run(self._graphs.capture.original, one, self._graphs.preserved)
                    for one in self._calls
                ]
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(f"the model fails on the calibration data: {summary(error)}") from error

    def _run(self, function: Any, call: Call, preserved: Any) -> list[torch.Tensor]:
        with preserved():
            return results_of(function, call)

    def _by_error(self, module: Any) -> Check:
        """A tolerance binds every call, as it always does. The default binds their root mean square."""
        tolerance, errors = self._options.tolerance, []
        for call, expected in zip(self._calls, self._expected, strict=True):
            got = self.compared(self._run(module, call, self._graphs.keeping_state))
            pairs = itertools.zip_longest(got, self.compared(expected))
            errors.append(max((relative_error(*pair) for pair in pairs), default=0.0))
        error = max(errors) if tolerance else math.hypot(*errors) / math.sqrt(len(errors))
        bound = tolerance or DEFAULT_TOLERANCE
        if error > bound:
            return Check("mismatch", error, bound, f"the relative error is {error:.2g}")
        detail = f"within the budget on {strings.count(len(errors), 'held-out call')}"
        outputs = zip(*map(self.compared, self._expected[-4:]), strict=False)
        if all(error > spread(one) / 2 for one in outputs):
            detail += ", but the error is too large to tell their results apart"
            return Check("inconclusive", error, bound, detail)
        return Check("verified", error, bound, detail)

    def harm(self, got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
        """A squared error, so that the harms of several layers add up."""
        pairs = zip(self.compared(got), self.compared(expected), strict=False)
        return sum(min(relative_error(*pair), 1e3) ** 2 for pair in pairs)
