"""Recurrent layers go through capture, which keeps their length dynamic where PyTorch's tracing does not."""

import pytest
import torch
from torch import nn

import porosx
from porosx import ir
from porosx.calls.signature import Call, Examples, Signature
from porosx.capture import Source, captures
from tests.engines.tensorrt.tools import build, needs_tensorrt

pytestmark = needs_tensorrt
LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True, batch_first=True),
    "projected lstm": lambda: nn.LSTM(4, 6, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(4, 6, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 6, num_layers=2, nonlinearity="relu"),
}
SHAPES = [(1, 1, 4), (9, 7, 4), (5, 3, 4)]


@pytest.mark.parametrize("name", LAYERS)
def test_builds_for_any_length_and_batch(name):
    calls = [Call((torch.randn(shape),), {}) for shape in SHAPES]
    examples = Examples(Signature.of(calls, ["input"]), calls)
    capture = next(captures(Source.open(LAYERS[name]().eval()), [examples], porosx.PorosOptions()))
    graph = capture.regions[0].traces[0].graph
    assert all(isinstance(size, torch.SymInt) for size in ir.placeholders(graph)[0].meta["val"].shape[:2])
    assert build(graph)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("dynamic", "use_fp16"), [(False, False), (True, False), (True, True)])
def test_matches_eager(name, dynamic, use_fp16):
    model = LAYERS[name]().cuda().eval()
    examples = [(torch.randn(shape, device="cuda"),) for shape in (SHAPES if dynamic else SHAPES[-1:])]
    options = porosx.PorosOptions(is_dynamic=dynamic, use_fp16=use_fp16, verify=False, on_shape_miss="error")
    compiled = porosx.compile(model, examples, options.replace(unconst_ops_thres=0, engine="tensorrt"))
    assert compiled.report.coverage == 1, compiled.report
    for shape in [*SHAPES, (2, 6, 4)] if dynamic else SHAPES[-1:]:
        x = torch.randn(shape, device="cuda")
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x), rtol=4e-3, atol=4e-3)
