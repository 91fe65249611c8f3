import copy
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

import porosx
from porosx.frontends.backend import backend, dispatch, foreach, variants, weights
from porosx.ir import digests
from porosx.utils.compat import is_cow_tensor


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


@pytest.fixture
def hashed(monkeypatch):
    """The storages that are read. Host memory is watched as a GPU's is."""
    found, hash_on_device = [], weights._hash_on_device
    monkeypatch.setattr(weights, "_WATCHED", ("cpu", "cuda"))
    monkeypatch.setattr(weights, "_hash_on_device", lambda some: found.extend(some) or hash_on_device(some))
    return found


def _fused_step(norm):
    norm.weight.grad = torch.ones_like(norm.weight)
    torch.optim.Adam([norm.weight], fused=True).step()


@pytest.mark.filterwarnings("error::porosx.PorosWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda norm: norm.weight.data[1].neg_(),
        lambda norm: norm.bias.untyped_storage().fill_(1),
        lambda norm: norm(torch.randn(2, 5, device=norm.bias.device)),
        lambda norm: torch._foreach_mul_([norm.weight.data], 2),
        lambda norm: torch.utils.swap_tensors(norm.weight, norm.bias),
        lambda norm: setattr(norm.bias, "data", norm.bias + 1),
        _fused_step,
    ],
)
def test_watched_weights_are_read_only_after_a_write(device, hashed, change):
    norm = nn.BatchNorm1d(5, device=device)

    def fingerprint():
        return weights.fingerprint([*norm.parameters(), *norm.buffers(), empty])

    empty = torch.empty(0, device=device)
    before = fingerprint()
    hashed.clear()
    assert fingerprint() == before and not hashed
    norm.weight.data_ptr()
    assert fingerprint() == before and hashed == [norm.weight.untyped_storage()]
    change(norm)
    weights.fingerprint([norm.weight, norm.running_mean])  # Another graph sees the write first.
    assert fingerprint() != before


def test_a_write_through_a_const_pointer_is_seen(hashed, monkeypatch):
    """The host's multi-tensor kernels end copy-on-write themselves, so what they are given is recorded."""
    weight, ended, end = torch.ones(4), [], foreach._end_copy_on_write
    monkeypatch.setattr(
        foreach, "_end_copy_on_write", lambda one: (end(one), ended.append(is_cow_tensor(one)))
    )
    weights.fingerprint([weight])
    torch.autograd.graph.increment_version(weight)
    weights.fingerprint([weight])
    weights.fingerprint([weight])
    assert len(hashed) == 2 and is_cow_tensor(weight)
    with torch.inference_mode():
        torch._foreach_add_([weight.data], [torch.ones(4)], alpha=2)
    assert ended[0] is False and weight.tolist() == [3] * 4
    ended.clear()
    _fused_step(nn.LayerNorm(2))
    assert len(ended) > 3
    monkeypatch.undo()
    with torch._subclasses.FakeTensorMode():
        torch._foreach_mul_([torch.ones(2)], 3)


def test_weights_are_compared_on_every_call_where_an_optimiser_could_write_unseen(hashed, monkeypatch):
    weight, cpu = torch.ones(4), torch.device("cpu")
    assert foreach.writes_are_seen(cpu)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *args, **kwargs: None)
    monkeypatch.setattr(weights, "writes_are_seen", foreach.writes_are_seen.__wrapped__)
    with pytest.warns(porosx.PorosWarning, match="optimisers"):
        assert weights.fingerprint([weight]) == weights.fingerprint([weight])
    assert len(hashed) == 2


def test_every_bit_of_a_weight_counts(device, hashed, monkeypatch):
    monkeypatch.setattr(digests, "_BATCH_BYTES", 8192)
    tensors = [torch.zeros(size, dtype=torch.uint8, device=device) for size in (3, 20_001, 4096)]
    seen = [weights.fingerprint(tensors)]
    for which, at in [(0, 2), (1, 0), (1, 8191), (1, 8199), (1, 20_000), (2, 7), (2, 4095)]:
        tensors[which][at] = 128
        seen.append(weights.fingerprint(tensors))
    assert len(set(seen)) == 8 and weights.fingerprint([one.clone() for one in tensors]) == seen[-1]


def test_a_weight_that_another_library_may_write_is_compared_on_every_call(device, hashed):
    weight = nn.Parameter(torch.zeros(4, 4, device=device))
    foreign = torch.from_dlpack(weight.detach())
    with pytest.warns(porosx.PorosWarning, match="DLPack"):
        before = weights.fingerprint([weight])
        foreign[0, 0] = 1
        assert weights.fingerprint([weight]) != before
    del foreign
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        result = nn.functional.linear(weight + 1, weight)  # It holds a view, which is harmless.
        weights.fingerprint([weight])
    hashed.clear()
    weights.fingerprint([weight])
    assert not hashed and result.requires_grad


def test_on_a_cpu_graphs_read_the_models_own_matrices(built):
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)).eval()
    fast, values = compiled(model, require_full_compilation=True), model[0].weight.detach().numpy()
    for rows in (2, 3, 4):
        values[0, :] += 1
        model[2].weight = nn.Parameter(torch.randn(128, 256))
        x = torch.randn(rows, 128)
        assert_close(fast(x), model(x))
    assert [module.stats.engine_calls for module in built] == [1, 2]
    for module in built:
        (part,) = module._compiled.programs[0].parts
        assert len(part.plan) + sum(one.nbytes for one in part.graph.buffers()) < 10_000
        kept = {one.data_ptr() for call in module._compiled.examples[0].calls for one in call.args}
        assert model[0].weight.data_ptr() in kept


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::porosx.PorosWarning")
def test_a_gpu_call_does_not_wait_and_a_graph_of_the_users_is_never_stale(built, hashed):
    model, x = Net().cuda(), image("cuda")
    fast = compiled(model)
    for _ in range(4):
        fast(x)
    hashed.clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = fast(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not hashed and built[0].stats.engine_calls == 5
    assert_close(found, model(x))
    step, call = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with pytest.warns(porosx.PorosWarning, match="is recording it"), torch.cuda.graph(call):
        recorded = fast(x)
    with torch.cuda.graph(step):
        model.conv.bias.add_(1)
    with pytest.warns(porosx.PorosWarning, match="could write to them"):
        fast(x)
        step.replay()
        call.replay()
        assert_close([fast(x), recorded], [model(x)] * 2)


@pytest.mark.gpu
def test_on_a_gpu_graphs_share_one_copy_of_the_weights(built):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).cuda().half().eval()
    fast = compiled(model, dynamic=False, unconst_ops_thres=0)
    for rows in (32, 64, 32):
        x = torch.randn(rows, 1024, device="cuda").half()
        assert_close(fast(x), model(x))
    assert [module.report.engine for module in built[1:]] == ["triton"] * 2
    plans = [module._compiled.programs[0].parts[0].executable.plan for module in built[1:]]
    assert len({one.data_ptr() for plan in plans for one in plan.constants if one.nbytes > 1 << 20}) == 2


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
