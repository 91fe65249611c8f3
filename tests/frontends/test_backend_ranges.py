"""The `torch.compile` backend on streams of sizes."""

import random
import weakref

import pytest
import torch
from torch import nn

import porosx
from porosx.frontends.backend import backend, variants

pytestmark = pytest.mark.filterwarnings("error:a graph from torch.compile", "error:this call differs")


class Encoder(nn.Module):
    def __init__(self, positions=300):
        super().__init__()
        self.words, self.positions = nn.Embedding(50, 16), nn.Embedding(positions, 16)
        self.qkv, self.out, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16)
        self.eval()

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.words(ids) + self.positions(torch.arange(length, device=ids.device))
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        return self.norm(x + self.out(y.transpose(1, 2).reshape(batch, length, 16)))


class Compiles:
    """What the backend has compiled, without keeping any of it alive."""

    def __init__(self):
        self.modules, self.stats, self.ranges = [], [], []

    def __call__(self, *args):
        module = porosx.compile(*args)
        self.modules.append(weakref.ref(module._compiled))
        self.stats.append(module.stats)
        self.ranges.append({(one.min, one.max) for one in module._compiled.signatures[0].symbols.values()})
        return module

    def engine_calls(self):
        return sum(stats.engine_calls for stats in self.stats)

    def check(self, fast, model, *args):
        before = self.engine_calls()
        torch.testing.assert_close(fast(*args), model(*args), rtol=5e-3, atol=5e-3)
        assert self.engine_calls() > before


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    monkeypatch.setattr(variants, "compile_model", found := Compiles())
    torch.compiler.reset()
    with torch.no_grad():
        yield found
    torch.compiler.reset()


def text(length, device="cpu", batch=3):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return torch.randint(50, (batch, length), device=device), mask.to(device)


@pytest.mark.parametrize("dynamic", [None, True])
def test_fifty_rising_lengths_compile_at_most_three_times(device, compiles, dynamic):
    model = Encoder().to(device)
    fast = torch.compile(model, backend=backend, dynamic=dynamic)
    for length in range(6, 301, 6):
        compiles.check(fast, model, *text(length, device))
    assert len(compiles.modules) <= 3
    assert (2, 300) in compiles.ranges[-1]  # The table of positions ends there.


def test_a_declared_range_is_compiled_once_and_weights_are_never_stale(compiles, monkeypatch):
    model = Encoder()
    fast = torch.compile(model, backend=backend)
    first = text(20)
    for tensor in first:
        torch._dynamo.mark_dynamic(tensor, 1, min=4, max=100)
    for args in [first, *map(text, random.Random(0).sample(range(4, 101), 47)), text(4), text(100)]:
        compiles.check(fast, model, *args)
    assert compiles.ranges == [{(4, 100)}]
    refit = porosx.PorosModule.load_state_dict

    def counted(module, state):
        refit(module, state)
        compiles.stats.append(module.stats)

    monkeypatch.setattr(porosx.PorosModule, "load_state_dict", counted)
    model.out.weight.data.neg_()
    compiles.check(fast, model, *text(33))
    assert len(compiles.ranges) == 1


def test_a_call_beyond_the_model_raises_its_error_and_loses_nothing(compiles):
    model = Encoder(positions=40)
    fast = torch.compile(model, backend=backend, dynamic=True)
    compiles.check(fast, model, *text(9))
    with pytest.raises(IndexError):
        fast(*text(41))
    compiles.check(fast, model, *text(40))
    assert len(compiles.modules) == 1


def test_a_size_gives_up_unused_room_when_another_grows(compiles):
    model = Encoder(positions=600)
    fast = torch.compile(model, backend=backend, dynamic=True)
    for length, batch in [(9, 3), (300, 5), (300, 8), (9, 3)]:
        compiles.check(fast, model, *text(length, batch=batch))
    first, last = (sorted(high for _, high in one) for one in compiles.ranges)
    assert first[0] >= 64 and last[0] <= 16 and last[1] >= 512


def test_a_range_widens_geometrically_and_the_old_one_is_released(compiles):
    model = nn.Linear(4, 4).eval()
    fast = torch.compile(model, backend=backend, dynamic=True)
    for rows in [*range(2, 30_000, 499), 2]:
        compiles.check(fast, model, torch.randn(rows, 4))
    assert compiles.ranges == [{(2, 512)}, {(2, 4096)}, {(2, 32768)}]
    assert [module() is not None for module in compiles.modules] == [False, False, True]


def test_ranges_stay_inside_the_guards(compiles):
    linear = nn.Linear(8, 8)

    def model(x):
        y = linear(x.view(x.shape[0] // 3, 3, 8)).sum(1)
        return y.relu() if x.shape[0] > 40 else y * x.shape[0]

    fast = torch.compile(model, backend=backend, dynamic=True)
    for rows in range(6, 90, 3):
        compiles.check(fast, model, torch.randn(rows, 8))
    assert compiles.ranges == [{(6, 39)}, {(42, 510)}]


def test_a_size_that_crosses_a_graph_break_as_a_number(compiles):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)

    def model(x):
        rows, y = x.shape[0], first(x)
        torch._dynamo.graph_break()
        return second(y) / rows

    fast = torch.compile(model, backend=backend)
    for rows in range(2, 20):
        compiles.check(fast, model, torch.randn(rows, 8))
    assert len(compiles.modules) <= 5


def test_a_number_that_only_happens_to_be_a_size_is_not_taken_for_it(compiles):
    linear = nn.Linear(8, 8)

    def model(x, n):
        return linear(x) * n

    fast = torch.compile(model, backend=backend)
    for rows, n in [(2, 3), (4, 5), (6, 6), (7, 7), (7, 5), (9, 6)]:
        compiles.check(fast, model, torch.randn(rows, 8), n)


def test_indices_into_a_size_that_varies(compiles):
    linear = nn.Linear(8, 8)

    def model(x, index):
        return linear(x)[index]

    fast = torch.compile(model, backend=backend, dynamic=True)
    for rows in range(30, 2, -1):
        compiles.check(fast, model, torch.randn(rows, 8), torch.tensor([rows - 1, 0, 1]))
    assert len(compiles.modules) == 1


@pytest.mark.gpu
def test_the_triton_engine_takes_a_range(compiles):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU()).cuda().eval()
    options = {"engine": "triton", "unconst_ops_thres": 0}
    fast = torch.compile(model, backend=backend, dynamic=True, options=options)
    for rows in (4, 9):
        compiles.check(fast, model, torch.randn(rows, 32, device="cuda"))
    (module,) = compiles.modules
    assert [part.engine for part in module().programs[0].parts] == ["triton"]
