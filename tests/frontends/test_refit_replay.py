"""A refit that replays the passes' tape gives the constants that compiling would, or runs the passes."""

import warnings

import pytest
import torch
from torch import nn

import porosx
from porosx import ir
from porosx.engines import engine_class
from porosx.lowering import lowerer
from porosx.process import awaited
from porosx.verify import Verifier, reference
from tests.frontends.test_refit import Net, assert_serves, normed, notes, reloaded
from tests.support.small import compiled, image


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = (
            nn.Embedding(9, 16),
            nn.TransformerEncoderLayer(16, 2, 32, activation=nn.SiLU(), batch_first=True),
        )
        self.register_buffer("mask", torch.randn(5, 5))
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.layer(x + self.table(torch.arange(5, device=x.device)), self.mask)


def contents(module):
    (program,) = module._compiled.programs
    graphs = [program.graph, *(part.graph for part in program.parts)]
    return [ir.constants(graph) for graph in graphs]


@pytest.mark.parametrize("options", [{}, {"use_fp16": True}, {"unsupport_op_list": ["aten::mul"]}], ids=str)
@pytest.mark.parametrize(("kind", "shape"), [(Net, (1, 3, 16, 16)), (Attending, (2, 5, 16))])
def test_the_first_refit_runs_no_pass_and_gives_the_constants_of_a_compile(kind, shape, options, monkeypatch):
    x = torch.randn(shape)
    module = compiled(kind(), x, **options)
    for new in (kind(), kind()):
        fresh = compiled(new, x, **options)
        with monkeypatch.context() as patch:
            patch.delattr(lowerer, "run_passes")
            module.load_state_dict(new.state_dict())
        torch.testing.assert_close(contents(module), contents(fresh), rtol=0, atol=0)
        assert module.report.check.verdict == "verified"
        assert [one.ops for one in module.report.segments] == [one.ops for one in fresh.report.segments]
        assert_serves(reloaded(module), new, x, 1e-2)


def test_a_file_is_taped_at_its_first_refit(monkeypatch):
    module, new = reloaded(compiled(Net(), x := image())), Net()
    module.load_state_dict(Net().state_dict())
    monkeypatch.delattr(lowerer, "run_passes")
    module.load_state_dict(new.state_dict())
    assert_serves(module, new, x)


@pytest.mark.parametrize(
    ("key", "factor"), [("0.weight", 1e7), ("0.weight", 1e-9), ("3.weight", 1e5), ("1.bias", 1e4)]
)
def test_weights_that_change_a_choice_go_through_the_passes(key, factor):
    """They overflow float16, or vanish in it, or make a result overflow. No check is there to catch it."""
    model, x = normed("cpu"), torch.randn(16, 32)
    module = compiled(model, x, use_fp16=True, verify=False)
    model.state_dict()[key].mul_(factor)
    module.load_state_dict(model.state_dict())
    assert "the passes ran again, since a choice that depends on the weights has changed" in notes(module)
    fresh = compiled(model, x, use_fp16=True, verify=False)
    torch.testing.assert_close(contents(module), contents(fresh), rtol=0, atol=0)


def test_a_pass_that_was_registered_since_runs():
    module, new, seen = compiled(Net(), x := image()), Net(), []
    porosx.register_pass(watch := lambda graph: seen.append(1))
    try:
        module.load_state_dict(Net().state_dict())
        module.load_state_dict(new.state_dict())
    finally:
        porosx.unregister_pass(watch)
    assert len(seen) == 2
    assert_serves(module, new, x)


@pytest.mark.parametrize("rounds", [False, True])
def test_the_references_run_once_while_an_engine_builds(rounds, monkeypatch):
    module, new, events = compiled(Net(), x := image()), Net(), []
    module.report.check.error = float(rounds)
    engine = engine_class(module.report.engine)
    refit, rounded, outcome = engine.refit, reference.run_rounded, Verifier._outcome

    def waiting(*args):
        awaited(lambda: None)
        events.append("built")
        return refit(*args)

    def noting(verifier, function, call):
        events.extend(["model"] * (function is verifier.captured.original))
        return outcome(verifier, function, call)

    monkeypatch.setattr(engine, "refit", waiting)
    monkeypatch.setattr(
        reference, "run_rounded", lambda *a, **k: events.append("rounded") or rounded(*a, **k)
    )
    monkeypatch.setattr(Verifier, "_outcome", noting)
    module.load_state_dict(new.state_dict())
    assert events == ["model"] * 3 + ["rounded"] * 3 * rounds + ["built"]
    assert_serves(module, new, x)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["tensorrt", "triton"])
@pytest.mark.parametrize(("kind", "shape"), [(Net, (1, 3, 16, 16)), (Attending, (2, 5, 16))])
def test_a_gpu_replays_too_and_keeps_the_constants_on_the_host(kind, shape, engine, monkeypatch):
    warnings.filterwarnings("ignore", ".*slower than eager")
    x = torch.randn(shape, device="cuda")
    module = compiled(kind().cuda(), x, engine=engine, use_fp16=True)
    for new in (kind().cuda(), kind().cuda()):
        fresh = compiled(new, x, engine=engine, use_fp16=True)
        with monkeypatch.context() as patch:
            patch.delattr(lowerer, "run_passes")
            patch.delattr("porosx.engines.triton.fusion.fuse")
            module.load_state_dict(new.state_dict())
        torch.testing.assert_close(contents(module), contents(fresh), rtol=0, atol=0)
        torch.testing.assert_close(module.state_dict(), new.state_dict(), rtol=0, atol=0)
        for twin in (module, loaded := reloaded(module)):
            assert_serves(twin, new, x, 1e-2)
    loaded.load_state_dict(kind().state_dict())
    monkeypatch.delattr(lowerer, "run_passes")
    loaded.load_state_dict(new.state_dict())
    assert_serves(loaded, new, x, 1e-2)
