"""One small model for each kind of compiled module, with calls to compile for and to try."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import nn

import porosx
from porosx.calls.signature import Call
from porosx.calls.structure import flatten, map_tensors, walk


class Pair(NamedTuple):
    value: torch.Tensor
    rows: int


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)


class Mixed(Base):
    def forward(self, x, mask: torch.Tensor | None = None, scale: float = 1.0):
        y = self.b(self.a(x).tanh()) * scale
        if mask is not None:
            y = y.masked_fill(mask, float("-inf"))
        return {"y": y, "flat": y.reshape(x.size(0) * 2, -1)}


class Named(Base):
    def forward(self, xs: list[torch.Tensor]):
        return Pair(self.a(xs[0]) + xs[1], xs[0].size(0))


class Stateful(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, y):
        self.total += x.sum(0)
        x.add_(y)
        return self.a(x) + self.total + y


class Branching(Base):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        y = self.a(x)
        if x.sum() > 0:
            y = self.b(y)
        result = OrderedDict()
        result["y"] = y * self.calls
        return result


class Keywords(Base):
    def forward(self, *, b, a=None, **rest):
        return self.a(a) - b, None, {"z": rest["z"]["k"] + 1, "n": 3}


def rows(count):
    return torch.randn(count, 4)


def case(name, device):
    """The model, what `compile` is given for it, its inputs, and calls as (args, kwargs)."""
    x, y, mask = rows(2), rows(2), torch.rand(2, 4) < 0.5
    ranged = porosx.Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(8, 4))
    kind, _, form = name.partition("-")
    model, inputs, calls = {
        "dynamic": (Mixed, ranged, [(rows(1),), (rows(7),)]),
        "optional": (Mixed, [(x,), (x, mask, 2.0)], [(y,), (y, ~mask, 2.0)]),
        "named": (Named, ([x, y],), [([y, x],)]),
        "stateful": (Stateful, (x, y), [(y, x), (x, y), (y, x)]),
        "branching": (Branching, [(x.abs(),), (-x.abs(),)], [(y.abs(),), (-y.abs(),), (x.abs(),)]),
        "keywords": (Keywords, {"a": x, "b": y, "z": {"k": x}}, [{"z": {"k": y}, "b": x, "a": y}]),
    }[kind]
    model = model().eval().to(device)
    calls = map_tensors(lambda tensor: tensor.to(device), calls)
    inputs = inputs if inputs is ranged else map_tensors(lambda tensor: tensor.to(device), inputs)
    calls = [((), call) if isinstance(call, dict) else (call, {}) for call in calls]
    return torch.jit.script(model) if form == "script" else model, inputs, calls


CASES = [
    "dynamic",
    "optional",
    "optional-script",
    "named",
    "named-script",
    "stateful",
    "stateful-script",
    "branching",
    "branching-script",
    "keywords",
]


def compiled_case(name, device="cpu", **options):
    model, inputs, calls = case(name, device)
    options = {"unconst_ops_thres": 0, "unsupport_op_list": ["aten::tanh"], **options}
    return model, porosx.compile(model, inputs, porosx.PorosOptions(**options)), calls


@torch.no_grad()
def run(function, calls):
    """Each call's result, and its arguments afterwards."""
    copies = [Call(*call).clone() for call in calls]
    return [(call.run(function), tuple(call)) for call in copies]


def assert_same(got, expected, classes=True):
    (tensors, structure), (wanted, wanted_structure) = map(flatten, (got, expected))
    on_gpu = any(tensor.is_cuda for tensor in wanted)
    torch.testing.assert_close(tensors, wanted, atol=2e-2 if on_gpu else 1e-5, rtol=1e-4)
    if classes:
        assert structure == wanted_structure
    else:
        assert [part for _, part in walk(structure)] == [part for _, part in walk(wanted_structure)]
