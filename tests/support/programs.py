"""Small programs compiled through the public interface, and compared with eager."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

import porosx
from benchmarks.accuracy import tf32


def module(forward):
    """A module, fit for scripting, whose `forward` is this function."""
    return type(forward.__name__, (nn.Module,), {"forward": forward})().eval()


@dataclass
class Target:
    """An engine, and the form in which models reach it."""

    engine: str
    scripted: bool

    @property
    def device(self):
        return "cuda" if self.engine == "tensorrt" else "cpu"

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=self.device)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def compile(self, model, *examples, **options):
        """Every segment is lowered, and unverified: verification would hide a fault behind a fallback."""
        options = {"engine": self.engine, "unconst_ops_thres": 0, "verify": False} | options
        model.to(self.device).eval()
        source = torch.jit.script(model) if self.scripted else model
        return porosx.compile(source, list(examples), porosx.PorosOptions(**options))


def assert_same(actual, expected, tolerance=1e-5):
    """Equal in structure, dtypes, devices and non-tensor values; integers exactly, floats closely."""
    (got, got_structure), (wanted, wanted_structure) = tree_flatten(actual), tree_flatten(expected)
    assert got_structure == wanted_structure
    for one, other in zip(got, wanted, strict=True):
        if isinstance(other, torch.Tensor):
            allowed = max(tolerance, 2 * torch.finfo(other.dtype).eps) if other.is_floating_point() else 0
            torch.testing.assert_close(one, other, rtol=allowed, atol=allowed)
        else:
            assert (type(one), one) == (type(other), other)


def assert_like_eager(compiled, model, *arguments, tolerance=1e-5, **keywords):
    """One call gives eager's result, and leaves its arguments as eager leaves them."""
    eager_arguments, eager_keywords = copy.deepcopy((arguments, keywords))
    with torch.no_grad(), tf32(False):
        expected = model(*eager_arguments, **eager_keywords)
    assert_same(compiled(*arguments, **keywords), expected, tolerance)
    assert_same((arguments, keywords), (eager_arguments, eager_keywords), tolerance)


def kept_ops(compiled):
    return {op for segment in compiled.report.segments if segment.engine == "torch" for op in segment.ops}


def assert_ran_in_engine(compiled, *ops, misses=0):
    """Engines ran, and hold `ops`; with none named, every op."""
    assert compiled.stats.engine_calls > 0, str(compiled.report)
    assert compiled.stats.misses == misses
    lowered = {op for segment in compiled.report.segments if segment.engine != "torch" for op in segment.ops}
    if ops:
        assert set(ops) <= lowered - kept_ops(compiled), str(compiled.report)
    else:
        assert compiled.report.coverage == 1.0, str(compiled.report)
