import copy
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

import porosx
from porosx.frontends.backend import backend, dispatch, variants


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x, scale=1.0):
        return self.norm(self.conv(x)).relu().reshape(x.size(0), -1) * scale


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The modules that the backend compiles."""
    modules = []

    def record(*args):
        modules.append(porosx.compile(*args))
        return modules[-1]

    monkeypatch.setattr(variants, "compile_model", record)
    torch.compiler.reset()
    with torch.no_grad():
        yield modules
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=backend, dynamic=dynamic, options=options or None)


def image(device="cpu", batch=2):
    return torch.randn(batch, 3, 6, 6, device=device)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["porosx"]
    assert EntryPoint("porosx", target, "torch_dynamo_backends").load() is backend


def test_weights_are_built_in_and_folded(device, built):
    model = Net().to(device)
    fast = compiled(model, require_full_compilation=True)
    for x in (image(device), image(device)):
        assert_close(fast(x), model(x))
    (module,) = built
    assert len(module.report.inputs) == 1 and module.report.coverage == 1
    assert any("aten::batch_norm" in record.removed for record in module.report.passes)


def test_changed_weights_and_other_instances_are_never_stale(device, built):
    model, x = Net().to(device), image(device)
    fast = compiled(model)
    assert_close(compiled(copy.deepcopy(model))(x), fast(x))
    assert len(built) == 1
    changes = [
        lambda: model.conv.weight.data[0, 0, 0, 0].add_(3),
        lambda: model.norm.train()(5 * torch.randn(2, 4, 4, 4, device=device)),
        lambda: setattr(model.conv, "bias", nn.Parameter(torch.randn(4, device=device))),
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: model.conv.weight.neg_(),
    ]
    for change in changes:
        change()
        model.eval()
        assert_close(fast(x), model(x))
    other = Net().to(device)
    assert_close(compiled(other)(x), other(x))
    assert len(built) == 2 and len(built[-1].report.inputs) > 1


def test_weights_that_change_now_and_then_are_refitted_for_good(built, monkeypatch):
    monkeypatch.setattr(dispatch, "_CALLS_TO_REPAY", 2)
    model, x = Net(), image()
    fast = compiled(model)
    for _ in range(6):
        model.load_state_dict(Net().state_dict())
        for _ in range(2):
            assert_close(fast(x), model(x))
    assert len(built) == 1


def test_sizes_and_numbers_that_vary(device, built, monkeypatch):
    monkeypatch.setattr(variants, "_MOST_KEPT", 2)
    model = Net().to(device)
    fast = compiled(model, dynamic=True)
    for batch, scale in [(2, 2.0), (5, 2.0), (5, -3.0), (2, 2.0)]:
        x = image(device, batch)
        assert_close(fast(x, scale), model(x, scale))
    assert [module.report.coverage for module in built] == [1, 1]
    x = image(device, 7)
    with pytest.warns(porosx.PorosWarning, match="other numbers"):
        assert_close(fast(x, 4.0), model(x, 4.0))


def test_graph_breaks_with_views_and_written_buffers(device, built):
    class Broken(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            y = self.conv(x) * self.calls
            corner = y[:, 0]
            torch._dynamo.graph_break()
            corner.zero_()
            return y + 1

    model = Broken().to(device)
    reference, fast = copy.deepcopy(model), compiled(model)
    with warnings.catch_warnings(action="ignore", category=porosx.PorosWarning):
        for x in [image(device) for _ in range(4)]:
            assert_close(fast(x), reference(x))
    assert model.calls == 4
    assert built[0].report.coverage > 0


def test_gradients_are_right_without_no_grad(device, built):
    model, x = Net().to(device), image(device).requires_grad_()
    wanted = [x, *model.parameters()]
    with torch.enable_grad():
        found, expected = (torch.autograd.grad(f(x).mul_(2).sum(), wanted) for f in (compiled(model), model))
    assert_close(found, expected)
    assert built[0].report.coverage == 1


def test_training_runs_in_pytorch(built):
    model, x = nn.Sequential(Net(), nn.Dropout()).train(), image()
    reference = copy.deepcopy(model)
    with torch.enable_grad(), pytest.warns(porosx.PorosWarning, match="gradients"):
        for function in (compiled(model), reference):
            torch.manual_seed(1)
            function(x).sum().backward()
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(model[0].conv.weight.grad, reference[0].conv.weight.grad)
    assert not built


def test_autocast_and_inference_mode(device, built):
    with torch.inference_mode(), torch.autocast(device, torch.float16):
        model, x = Net().to(device), image(device)
        assert_close(compiled(model)(x), model(x))
    assert built[0].report.coverage > 0


def test_graphs_with_nothing_to_lower():
    x = torch.randn(3)
    assert_close(compiled(lambda: torch.arange(3) + 1)(), torch.arange(1, 4))
    with warnings.catch_warnings(action="ignore", category=porosx.PorosWarning):
        assert_close(compiled(lambda x: x + 1)(x), x + 1)


def test_options_are_checked_and_obeyed(tmp_path):
    with pytest.raises(porosx.PorosError, match="use_fp16"):
        compiled(Net(), use_fp61=True)(image())
    with pytest.raises(porosx.PorosError, match="aten::relu"):
        compiled(Net(), unsupport_op_list=["aten::relu"], require_full_compilation=True)(image())
    compiled(Net(), dump_dir=str(tmp_path))(image())
    assert any(tmp_path.glob("report.*"))
