import copy
import gc
import warnings

import pytest
import torch
from torch import nn

import porosx
from porosx import PorosError
from porosx.calls.inputs import ladder
from tests.support.small import Function, assert_near, compiled, convnet, image


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))
        self.config = {"labels": 4}

    def forward(self, x, scale=2.0):
        self.calls += 1
        return self.linear(x) * scale

    def embed(self, x):
        return self.linear(x)


@pytest.fixture
def pair(device):
    model = Scaled().to(device).eval().requires_grad_(False)
    return model, compiled(model, torch.randn(2, 4, device=device))


def test_equivalent_arguments_are_one_call_and_anything_else_is_a_miss(pair, device):
    model, module = pair
    x = torch.randn(2, 4, device=device)
    for got in (module(x), module(x=x), module(x, 2.0), module(scale=2.0, x=x)):
        assert_near(got, model.embed(x) * 2)
    assert (module.stats.engine_calls, module.stats.misses) == (4, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_near(module(x, 3.0), model.embed(x) * 3)
        assert_near(module(x[:1]), model.embed(x[:1]) * 2)
    assert [one.filename for one in caught] == [__file__] and "scale is 3.0" in str(caught[0].message)
    assert (module.stats.engine_calls, module.stats.misses, module.calls, model.calls) == (4, 2, 6, 0)
    with pytest.raises(TypeError, match="shift"):
        module(x, shift=1)


def test_a_miss_can_be_an_error():
    module = compiled(convnet(), image(), on_shape_miss="error")
    with pytest.raises(PorosError, match=r"float32\[2, 3, 16, 16\], compiled for float32\[1, 3, 16, 16\]"):
        module(image(batch=2))


def test_the_weights_are_a_snapshot(pair, device):
    model, module = pair
    x = torch.randn(2, 4, device=device)
    assert module.to(device).float().eval() is module
    nn.Sequential(module).to(device).eval()
    module.load_state_dict(model.state_dict())
    assert next(module.parameters()).device.type == device and module.config == {"labels": 4}
    expected = model.embed(x)
    model.linear.weight.mul_(2)
    for change in (
        module.half,
        module.train,
        lambda: module.to("meta"),
    ):
        with pytest.raises(PorosError, match="snapshot"):
            change()
    assert_near(module(x), expected * 2)
    assert_near(module.embed(x), expected)


def test_compile_warmup_and_profile_change_nothing(device):
    def world():
        rng = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
        flags = (
            torch.backends.cudnn.allow_tf32,
            torch.backends.cuda.matmul.allow_tf32,
            torch.is_grad_enabled(),
        )
        return (
            [t.tolist() for t in (x, *rng, *copy.deepcopy(model.state_dict()).values())],
            flags,
            model.training,
        )

    model, x = Scaled().to(device), torch.randn(2, 4, device=device)
    before = world()
    with pytest.warns(porosx.PorosWarning, match="training"):
        module = compiled(model, x)
    module.warmup([x])
    timed = module.profile(x)
    assert world() == before and module.calls == 0
    assert all(segment.milliseconds > 0 for segment in timed.segments)


def test_warmup_alone_climbs_the_range_within_its_conditions(device):
    model = Function(lambda x: (x.unflatten(1, (-1, 4)).sum(2) * 2).relu())
    sizes = porosx.Input(min_shape=(1, 8), opt_shape=(2, 12), max_shape=(6, 64))
    module = compiled(model, sizes, device="GPU" if device == "cuda" else "CPU", on_shape_miss="error")
    module.warmup()
    assert module.stats.engine_calls >= 3 and not module.stats.misses
    shapes = [call.args[0].opt_shape for call in ladder(module._compiled.signatures[0], 2)]
    assert (shapes[0], shapes[1], shapes[-1]) == ((2, 12), (1, 8), (6, 64))
    assert len(shapes) >= 10 and not any(columns % 4 for _, columns in shapes)


def test_warmup_alone_leaves_no_full_collection_for_a_request(device):
    module = compiled(Scaled().to(device).eval(), torch.randn(2, 4, device=device))
    before = gc.get_stats()[-1]["collections"]
    module.warmup()
    assert gc.get_stats()[-1]["collections"] > before


def test_warmup_of_a_graph_restores_its_state_without_a_snapshot_of_the_model(device, monkeypatch):
    module = compiled(Scaled().to(device).eval(), torch.randn(2, 4, device=device))
    with monkeypatch.context() as patch:
        patch.setattr(module._compiled.source, "snapshot", None)
        module.warmup()
    assert module.stats.engine_calls and module.calls == 0


def test_a_constant_output_belongs_to_the_caller(device):
    class Table(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight[0]

    model, x = Table(4, 4).to(device).eval(), torch.randn(4, device=device)
    module = compiled(model, x, use_cuda_graph=False)
    module(x)[1].zero_()
    assert torch.equal(module(x)[1], model.weight[0])
