"""Ops compiled on tame examples give eager's result, element by element, on values that no example holds."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import porosx
from tests.operators.expected import HARD_DECLINED, HARD_LIMITS
from tests.operators.hard_values import GROUPS

DEVICES = {"onnxruntime": "cpu", "openvino": "cpu", "tensorrt": "cuda", "triton": "cuda"}
TOLERANCE = {
    torch.float64: (1e-12, 0),
    torch.float32: (5e-5, 2e-6),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (8e-3, 0),
}
"""Relative and absolute."""
CANCELLING = dict.fromkeys(["linear", "attention", "convolution"], 2e-2) | dict.fromkeys(
    ["layer_norm", "group_norm"], 1e-4
)
"""The absolute error of ops whose large terms cancel."""


class Ops(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, *inputs):
        return [tuple(tree_leaves(op(*inputs))) for op in self.ops.values()]


def cases():
    for engine, device in DEVICES.items():
        for name in GROUPS:
            # On a CPU the halves are computed in float32, and no GPU engine has kernels for bytes.
            idle = name == "uint8" if device == "cuda" else name.endswith("16") and "views" not in name
            if not idle:
                yield pytest.param(engine, name, marks=[pytest.mark.gpu] * (device == "cuda"))


def tame(x):
    return (torch.rand(x.shape, device=x.device) * 3 + 1).to(x.dtype)


def misaligned(x):
    """A dense view that starts one element into its storage."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def strided(x):
    return torch.stack([x, x], -1)[..., 1]


def differs(got, wanted, floor):
    if not got.is_floating_point():
        return got != wanted
    relative, absolute = TOLERANCE[got.dtype]
    wanted = wanted.to(got.dtype).double()
    return ~torch.isclose(got.double(), wanted, relative, max(absolute, floor), equal_nan=True)


def differences(engine, name, inputs, results):
    """Eager's own rounding is not asked for: a result may also be that of float64."""
    model = Ops(GROUPS[name].ops)
    exact = model(*(x.double() if x.is_floating_point() else x for x in inputs))
    for op, *outputs in zip(model.ops, results, model(*inputs), exact, strict=True):
        for got, wanted, closer in zip(*outputs, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), op
            floor = CANCELLING.get(op, 0)
            wrong = differs(got, wanted, floor) & differs(got, closer, floor)
            for ops, is_excused in HARD_LIMITS.get(engine, {}).items():
                if op in ops.split(", "):
                    wrong &= ~is_excused(wanted)
            places = wrong.nonzero().tolist()
            found = [
                f"at {[x[tuple(at)].item() for x in inputs] if got.shape == inputs[0].shape[-1:] else at} "
                f"{got[tuple(at)].item()}, not {wanted[tuple(at)].item()}"
                for at in places[:: len(places) // 8 + 1]
            ]
            if found:
                yield f"{op}: {len(places)} of {got.numel()} differ: {'; '.join(found)}"


def unexpected_fallbacks(engine, compiled):
    for segment in compiled.report.segments:
        for op in segment.details if segment.engine == "torch" else ():
            name = op.name.removeprefix("aten::")
            allowed = HARD_DECLINED.get(engine, {}).items()
            if not any(words in op.reason and (ops is ... or name in ops.split()) for words, ops in allowed):
                yield f"{name} stays in PyTorch: {op.reason}"


@pytest.mark.parametrize(("engine", "name"), list(cases()))
def test_hard_values(engine, name):
    if engine == "openvino":
        pytest.importorskip("openvino")
    inputs = [x.to(DEVICES[engine]) for x in GROUPS[name].inputs]
    options = porosx.PorosOptions(engine=engine, unconst_ops_thres=0, verify=False)
    compiled = porosx.compile(Ops(GROUPS[name].ops).eval(), [tuple(map(tame, inputs))], options)

    faults = list(unexpected_fallbacks(engine, compiled))
    for layout in (torch.clone, misaligned, strided):
        faults += differences(engine, name, inputs, compiled(*map(layout, inputs)))
    if faults:
        pytest.fail("\n".join(dict.fromkeys(faults)), pytrace=False)
    assert compiled.stats.engine_calls >= 3
    assert compiled.stats.misses == 0
