"""Control flow and state stay in the shell, and the work around and inside them becomes regions."""

import enum
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Optional

import pytest
import torch
from torch import Tensor, nn

import porosx
from porosx.capture.torchscript.building import module_of
from porosx.capture.torchscript.shell import ScriptShell
from tests.support.scripts import Captured, reloaded


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(4, 4) for _ in range(4))


class Branching(Layers):
    def forward(self, x, scale: float = 2.0):
        y = self.a(x)
        y = self.b(y).relu() if bool(x.sum() > 0) else self.c(y).tanh()
        return {"y": self.d(y).view(x.size(0), 2, -1) * scale}


def up(*shape):
    return torch.rand(shape or (2, 4)) + 0.1


def function(source, *examples, threshold=0):
    return Captured(module_of(torch.jit.script(source)), *examples, threshold=threshold)


@pytest.mark.parametrize("load", [False, True])
def test_both_branches_get_regions_though_one_has_no_example(device, load):
    module = torch.jit.script(Branching().to(device).eval())
    captured = Captured(reloaded(module) if load else module, up().to(device))
    captured.check(up().to(device), -up().to(device))
    assert captured.hits == {0: 2, 1: 1, 2: 1, 3: 2}
    assert captured.ops()["aten::linear"] == 4
    (branch,) = [op for op in captured.shell.ops if op.name == "prim::If"]
    assert (branch.before, branch.reason) == (1, "it branches on data")
    assert "test_script_control_flow.py:" in branch.source


def test_regions_cover_the_whole_range_and_recompute_sizes():
    Captured(Branching(), up(1, 4), up(9, 4), up(1, 4)).check(up(1, 4), -up(5, 4), up(9, 4))


def test_another_shape_or_argument_runs_the_original_of_a_region():
    captured = Captured(Branching(), up()).check(-up(3, 4), (up(), 0.5), may_miss=True)
    assert captured.misses == {0: 1, 2: 1, 3: 2}
    torch.testing.assert_close(captured.forward(x=(x := up()), scale=3.0), captured.twin(x, 3.0))


def test_a_branch_on_a_size_goes_to_the_shell_only_if_the_range_takes_both():
    class BySize(Layers):
        def forward(self, x):
            if x.size(0) > 3:
                return self.a(x[3:])
            return self.b(x[1])

    assert Captured(BySize(), up(4, 4), up(8, 4)).check(up(5, 4)).shell is None
    both = Captured(BySize(), up(8, 4), up(2, 4)).check(up(2, 4), up(3, 4), up(4, 4), up(8, 4))
    assert both.ops()["aten::linear"] == 2


def test_a_short_loop_unrolls_and_a_long_one_does_not():
    class Repeat(Layers):
        def forward(self, x, rounds: int):
            for _ in range(rounds):
                x = self.a(x).tanh()
            return x

    short = Captured(Repeat(), (up(), 5)).check((up(), 5))
    assert short.shell is None and short.ops()["aten::linear"] == 5
    long = Captured(Repeat(), (up(), 200)).check((up(), 200))
    assert long.ops()["aten::linear"] == 1 and long.hits == {0: 200}


@pytest.mark.parametrize("example", [0.1, 1e3])
def test_a_while_loop_with_bookkeeping_in_the_middle_is_one_region(example):
    class Until(Layers):
        def forward(self, x):
            steps, seen = 0, [x]
            while bool(x.abs().sum() < 100):
                y = self.a(x)
                steps += 1
                seen.append(y)
                x = x * 2 + self.b(y).sigmoid()
            return x, steps, torch.stack(seen)

    captured = Captured(Until(), up() * example).check(up(), up() * 5, up() * 1e3)
    assert len(captured.capture.regions) == 1 and captured.ops()["aten::linear"] == 2


def test_a_tensor_that_grows_in_a_loop_gets_a_range():
    class Generate(Layers):
        def forward(self, x, count):
            for _ in range(int(count)):
                x = torch.cat([x, self.a(x).mean(0, keepdim=True)])
            return self.b(x)

    Captured(Generate(), (up(), torch.tensor(1))).check((up(), torch.tensor(40)), (up(), torch.tensor(0)))


def test_a_loop_over_a_dynamic_length():
    class Recurrent(Layers):
        def forward(self, x):
            h, outputs = torch.zeros(x.size(1), 4), []
            for step in x.unbind(0):
                h = (self.a(step) + self.b(h)).tanh()
                outputs.append(h)
            return self.c(torch.stack(outputs))

    captured = Captured(Recurrent(), up(1, 1, 4), up(300, 3, 4), up(5, 2, 4))
    captured.check(up(1, 3, 4), up(290, 1, 4), up(7, 2, 4))
    assert captured.ops()["aten::linear"] == 3


@pytest.mark.parametrize("example", [1.0, -1.0])
def test_a_size_that_depends_on_data_gets_its_whole_range(example):
    class Select(Layers):
        def forward(self, x):
            return self.a(x[x[:, 0] > 0])

    captured = Captured(Select(), up(50, 4) * example)
    captured.check(torch.randn(50, 4), up(50, 4))
    assert [(span.min, span.max) for span in captured.signature.symbols.values()] == [(1, 50)]
    captured.check(-up(50, 4), may_miss=True)


def test_a_number_read_from_a_tensor_is_not_baked_in():
    class Scaled(Layers):
        def forward(self, x):
            y = self.a(x) * float(x.max())
            values: list[float] = x.flatten().tolist()
            return self.b(y[: int(x.argmax()) % 2 + 1]), values

    Captured(Scaled(), up()).check(up(), up(), up(), up())


def test_attributes_change_as_in_the_model_and_are_shared_with_it():
    class Stateful(Layers):
        hidden: Optional[Tensor]  # noqa: UP045
        history: list[int]

        def __init__(self):
            super().__init__()
            self.calls, self.hidden, self.history = 0, None, []
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.calls += 1
            self.history.append(self.calls)
            hidden = self.hidden
            y = self.a(x) + self.total if hidden is None else self.b(hidden) + self.total
            self.total += y.sum(0)
            self.hidden = y
            return self.c(y) * self.calls + len(self.history)

    captured = Captured(Stateful(), up())
    module = captured.module
    assert (module.calls, module.hidden, module.history, module.total.sum()) == (0, None, [], 0)
    captured.check(up(), up(), up())
    assert module.calls == 3 and captured.ops()["aten::linear"] == 3
    x = up()
    torch.testing.assert_close(captured.capture.original(x), captured.twin(x))
    captured.check(up())


def view_written_later(x):
    y = x.exp()
    row = y[0]
    if bool(x.sum() > 0):
        row.mul_(3)
    return y + 1


def base_written_later(x):
    y = x + 1
    column = y.t()[1]
    if bool(x.sum() > 0):
        y += 5
    return column * 2


def input_written(x):
    flat = x.view(-1)
    if bool(x.sum() > 0):
        x.mul_(2)
        x = x + flat[0]
    return x * 2


def list_under_two_names(x):
    items = [x + 1]
    same = (items, x * 2)
    if bool(x.sum() > 0):
        items.append(x - 1)
    return torch.cat(same[0]) + same[1].sum()


def element_written(x):
    y = x * 2
    items = [y, y, x + 1]
    if bool(x.sum() > 0):
        items[0].add_(1)
    return items[1] + y


def written_each_round(x):
    total, kept = x * 0, []
    for _ in range(int(x.numel() * x.sum().sign().abs())):
        total += x.sin()
        kept.append(total)
    return torch.stack(kept)


def early_exits(x):
    for index in range(4):
        if bool(x.sum() < 0):
            return x.cos(), index
        if index == 1:
            continue
        x = x - x.sigmoid()
        if bool(x.max() < -5):
            break
    return x.sin(), -1


def viewed_after_a_permute(x):
    y = x.t().exp()
    if bool(x.sum() > 0):
        return y.t().view(-1)
    return y.flatten()


@pytest.mark.parametrize(
    "source",
    [
        view_written_later,
        base_written_later,
        input_written,
        list_under_two_names,
        element_written,
        written_each_round,
        early_exits,
        viewed_after_a_permute,
    ],
)
def test_aliasing_and_exits_across_regions(source):
    captured = function(source, up()).check(up(), -up(), up() * 9)
    assert captured.hits


def test_small_subgraphs_stay_in_the_shell_with_a_reason():
    captured = function(view_written_later, up(), threshold=-1).check(up(), -up())
    assert not captured.capture.regions
    assert all("few small ops" in op.reason for op in captured.shell.ops if op.name == "aten::exp")
    assert {"aten::exp", "aten::Bool", "prim::If"} <= captured.shell_ops()


def test_random_ops_stay_random_and_capture_leaves_the_generator_alone():
    def noisy(x):
        return x + torch.rand_like(x) if bool(x.sum() > 0) else x - torch.randn_like(x)

    x = up()
    state = torch.get_rng_state()
    captured = function(noisy, x)
    assert torch.equal(state, torch.get_rng_state())
    first, second = captured.forward(x), captured.forward(x)
    torch.set_rng_state(state)
    assert torch.equal(first, captured.twin(x)) and not torch.equal(first, second)


def test_python_calls_and_objects_end_a_region():
    @torch.jit.script
    class Box:
        def __init__(self, item: Tensor):
            self.item = item

    class Mixed(Layers):
        def __init__(self):
            super().__init__()
            self.offset = 0

        @torch.jit.ignore
        def in_python(self, x: Tensor) -> Tensor:
            self.offset += 1
            return torch.from_numpy(x.numpy() * 2)

        def forward(self, x):
            box = Box(self.a(x))
            y = self.in_python(box.item)
            return self.b(y + box.item) + self.offset

    captured = Captured(Mixed(), up()).check(up(), up())
    assert captured.ops()["aten::linear"] == 2 and "prim::PythonOp" in captured.shell_ops(), (
        captured.shell.ops
    )


def test_a_speculated_branch_may_fail_on_the_example(device):
    class Lookup(Layers):
        def forward(self, x, index):
            if bool(index.max() < 2):
                return self.b(self.a(x)[index])
            return self.c(x)

    x = up().to(device)
    captured = Captured(Lookup().to(device), (x, torch.tensor([7], device=device)))
    captured.check((x, torch.tensor([1], device=device)), (x, torch.tensor([9], device=device)))
    assert captured.ops()["aten::linear"] == 2


def test_a_binding_passes_errors_on_serves_threads_and_lets_go():
    captured = Captured(Branching(), up())
    inputs = [torch.randn(2, 4) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(captured.forward, inputs)), list(map(captured.twin, inputs)))

    def refuse(*args):
        raise KeyError("refused")

    forward, alive = captured.shell.bind([refuse] * 4), weakref.ref(refuse)
    with pytest.raises(KeyError, match="refused"):
        forward(up())
    del forward, refuse
    gc.collect()
    assert alive() is None


class Counting(Branching):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x, scale: float = 2.0):
        self.calls += 1
        self.total += self.a(x)
        return self.b(self.total) * self.calls if bool(x.sum() > 0) else self.c(self.total) * scale


def test_the_shell_is_saved_without_python_and_comes_back_with_shared_state(tmp_path):
    captured = Captured(Counting(), up())
    pure = captured.shell.to_script([region.original for region in captured.capture.regions])
    shell = ScriptShell.from_script(loaded := reloaded(pure))
    again = reloaded(shell.to_script(shell.regions))
    inputs = [up(), -up(), up(), -up()]
    wanted = [captured.twin(x) for x in inputs]
    forwards = [loaded, shell.bind(shell.regions), shell.model, shell.to_script(shell.regions)]
    torch.testing.assert_close([forward(x) for forward, x in zip(forwards, inputs, strict=True)], wanted)

    again.save(tmp_path / "shell.pt")
    torch.save((inputs, wanted), tmp_path / "calls.pt")
    code = (
        "import torch; module, (inputs, wanted) = torch.jit.load('shell.pt'), torch.load('calls.pt');"
        "torch.testing.assert_close([module(x) for x in inputs], wanted)"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=tmp_path, check=True)


def test_an_attribute_that_is_assigned_and_read_back_does_not_split_the_model():
    class Caching(Layers):
        levels: list[Tensor]

        def __init__(self):
            super().__init__()
            self.levels = [torch.zeros(1)]

        def forward(self, x):
            self.levels = [self.a(x)]
            self.levels.append(self.b(x))
            for level in self.levels:
                x = self.c(x + level)
            return x

    captured = Captured(Caching(), up()).check(up(), up())
    assert len(captured.capture.regions) == 1
    torch.testing.assert_close(captured.module.levels, captured.twin.levels)


def test_a_branch_on_an_optional_that_the_example_leaves_empty():
    class Extra(Layers):
        def forward(self, x):
            extra: Tensor | None = None
            if bool(x.sum() < 0):
                extra = self.a(x)
            return self.b(x) if extra is None else self.c(extra)

    assert Captured(Extra(), up()).check(up(), -up()).ops()["aten::linear"] == 3


class Mode(enum.Enum):
    PLAIN = 1
    DOUBLE = 2


class Counter:
    def __init__(self):
        self.count = 0

    def tick(self) -> int:
        self.count += 1
        return self.count


class WithObjects(Layers):
    def __init__(self):
        super().__init__()
        self.mode, self.counter = Mode.DOUBLE, Counter()

    def forward(self, x):
        y = self.a(x) if self.mode == Mode.PLAIN else self.b(x) * self.mode.value
        return y * self.counter.tick()


def test_enumerations_and_objects_need_no_source_and_compiling_leaves_their_state(monkeypatch):
    module = torch.jit.script(WithObjects().eval())
    reference = reloaded(module)
    monkeypatch.setattr(torch.jit._state, "_name_to_pyclass", {})
    compiled = porosx.compile(reloaded(module), up())
    for x in (up(), up()):
        torch.testing.assert_close(compiled(x), reference(x))
    assert compiled.stats.engine_calls == 2
