"""A replay gives what the recorded code would, or says that it cannot."""

import re
import weakref
from pathlib import Path

import pytest
import torch

import porosx
from porosx.ir.fake_tensors import undispatched
from porosx.ir.tape import ReplayError, Tape, decide


def taped(function, *inputs):
    with Tape(inputs) as tape:
        outputs = function(*inputs)
    return tape.finish(outputs)


def scattered(a, b):
    wide = torch.zeros(2, 4, 4)
    wide[1].t()[:2] = a[:2] * torch.tensor([1.0, 2, 3, 4])
    low, high = torch.aminmax(b.double(), dim=0)
    wide.squeeze_().add_(low)
    return [wide, high[1:], a.t(), a.view(torch.int32) + 1, torch.cat([a, b]).half(), torch.arange(3)]


def test_views_writes_and_literals_are_replayed():
    tape, inputs = (
        taped(scattered, torch.randn(4, 4), torch.randn(4, 4)),
        [torch.randn(4, 4), torch.randn(4, 4)],
    )
    for _ in range(2):
        found, expected = tape.replay(inputs), scattered(*inputs)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_it_holds_no_tensor_and_drops_what_nothing_needs():
    x = torch.randn(4)
    tape, memory = taped(lambda x: [x.exp().sin(), x.cos().t()][1:], x), weakref.ref(x.untyped_storage())
    del x
    assert memory() is None and [step.op for step in tape._steps] == [torch.ops.aten.cos.default]


def overwritten(x):
    total = x.sum()
    factor = float(total)
    return [total.zero_() + x * factor]


@pytest.mark.parametrize(
    ("function", "alike", "unlike"),
    [
        (lambda x: [x + 1 if x.any() else x], [0, 5.0], [0, 0.0]),
        (lambda x: [x * x[0].item()], [1, 7.0], [1.5, 2]),
        (lambda x: [x + torch.equal(x, x.flip(0))], [3, 4.0], [3, 3.0]),
        (lambda x: [x + decide(lambda top: top > 4, [[x.max()]])[0]], [4, 3.0], [1, 4.5]),
        (lambda x: [x[x > 1]], [3, 0.0], [3, 3.0]),
        (overwritten, [2, 1.0], [2, 2.0]),
    ],
)
def test_each_value_that_is_read_is_a_guard(function, alike, unlike):
    tape, x = taped(function, torch.tensor([1, 2.0])), torch.tensor(alike)
    torch.testing.assert_close(tape.replay([x]), function(x), rtol=0, atol=0)
    with pytest.raises(ReplayError):
        tape.replay([torch.tensor(unlike)])


def unseen(x):
    with undispatched():
        doubled = x * 2
    return [doubled + 1]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (unseen, "outside the recording"),
        (lambda x: [x.mul_(2) + 1], "writes to a weight"),
        (lambda x: [x.to_sparse().to_dense()], "cannot be recorded"),
        (lambda x: [torch.add(x, 1, out=torch.empty(0))], "outside the recording|resized"),
        (lambda x: [x + torch.rand(4, generator=torch.Generator())], "Generator"),
    ],
)
def test_what_cannot_be_repeated_is_refused(function, reason):
    with pytest.raises(ReplayError, match=reason):
        taped(function, torch.randn(4)).replay([torch.randn(4)])


def test_inputs_must_lie_in_memory_as_they_did():
    x, y = torch.randn(3, 3), torch.randn(3, 3)
    tape = taped(lambda a, b: [a + b], x, x.t())
    assert torch.equal(tape.replay([y, y.t()])[0], y + y.t())
    for inputs in ([x, y.t()], [y, y], [y], [y.double(), y.double().t()]):
        with pytest.raises(ReplayError):
            tape.replay(inputs)


def test_no_taped_code_reads_values_past_the_tape():
    """Those listed quantise, which is not taped, or load and run a plan."""
    root, reads = Path(porosx.__file__).parent, re.compile(r"\.(tolist|numpy|data_ptr)\(")
    files = (
        file for folder in ("passes", "partition", "engines/triton") for file in (root / folder).rglob("*.py")
    )
    found = {file.name for file in files if reads.search(file.read_text())}
    assert found == {"quantizable.py", "constants.py", "dynamic.py", "executor.py"}
