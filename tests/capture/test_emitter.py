import io
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from porosx import ir
from porosx.capture.emitter import SCOPE, Emitter, literal
from porosx.ir import serialization
from tests.support.graphs import graph_of

FUNCTIONS = {
    "numbers for tensors": lambda x: (
        1 - x,
        2 / x,
        x**2,
        x // 0.3,
        x % 2,
        x.clamp(min=-float("inf")),
        x * 1j,
    ),
    "booleans": lambda x: (
        (x > 0) & True,
        torch.where(x > 0, True, False),
        torch.full((2,), True),
        (x > 0) + True,
    ),
    "types": lambda x: (
        x.half(),
        x.sum(dtype=torch.float64),
        x.new_ones(()),
        x.mT.contiguous(),
        x.to(x.long()),
    ),
    "indices": lambda x: (
        x[:, x[0].argsort()],
        x[None, ..., 1:],
        x[x > 0],
        x[1:].index_fill(1, x[0].argmax(), 2),
    ),
    "several results": lambda x: (
        *x.max(1),
        *x.split([1, 3], 1),
        *x.topk(2),
        x.std(0),
        x.var(1, correction=0),
    ),
    "lists": lambda x: (
        F.pad(x, (1, 2), value=1),
        F.interpolate(x[None], scale_factor=1.5),
        F.max_pool1d(x, 2),
    ),
    "sizes": lambda x: (x.reshape(x.size(0) * 2, -1) / x.size(0) ** 0.5, (x.size(0) + 1) // 2, x.numel() % 5),
    "factories": lambda x: (
        torch.arange(x.size(0)),
        torch.tensor([1.5, 2]),
        torch.eye(torch.sym_max(x.size(0), 3)),
    ),
    "writes": lambda x: (x[0].mul_(2), x[:, 1:].copy_(x[:, :1] * 2), x[1].fill_(3), x),
    "strings": lambda x: (
        F.gelu(x, approximate="tanh"),
        torch.einsum("ab,cb->ac", x, x),
        x.div(2, rounding_mode="floor"),
    ),
}


def through_torchscript(graph):
    """The graph as a module that has been saved and loaded."""
    table = serialization.TensorTable()
    inputs = [f"x{index}" for index in range(len(ir.placeholders(graph)))]
    lines, outputs = Emitter(lambda tensor: f"self.tensors[{table.add(tensor)}]", literal).emit(graph, inputs)
    holder = nn.Module()
    holder.tensors = torch.jit.Attribute(table.tensors, list[torch.Tensor])
    module = torch.jit._recursive.create_script_module(holder, lambda _: (), share_types=False)
    body = "\n    ".join([*lines, f"return ({', '.join(outputs)},)"])
    module._c._define(
        module._concrete_type, f"def forward(self, {', '.join(inputs)}):\n    {body}\n", SCOPE.get
    )
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


def through_json(graph):
    table = serialization.TensorTable()
    entries = json.loads(json.dumps(serialization.encode(graph, table), allow_nan=False))
    return serialization.decode(entries, table.tensors, lambda device: device)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_computes_the_same_as_torchscript_and_as_json(name):
    function = FUNCTIONS[name]
    dynamic = name in ("sizes", "factories")
    graph = graph_of(function, torch.randn(3, 4), ranges={0: {0: (1, 8)}} if dynamic else None)
    x = torch.randn(5 if dynamic else 3, 4)
    for form in (through_torchscript(graph), through_json(graph), through_torchscript(through_json(graph))):
        torch.testing.assert_close(tuple(form(x.clone())), function(x.clone()), atol=0, rtol=0)
