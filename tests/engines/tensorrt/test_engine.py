import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.engines.tensorrt import executor, library
from porosx.errors import EngineError
from tests.engines.tensorrt.tools import build, engine_for, needs_tensorrt, reasons
from tests.support.graphs import graph_of

BATCH = {0: {0: (1, 6)}}


@pytest.mark.parametrize(
    ("function", "x", "ranges", "reason"),
    [
        (torch.relu, torch.ones(2).double(), None, "does not compute in float64"),
        (torch.exp, torch.ones(2).cfloat(), None, "does not compute in complex64"),
        (lambda x: x + 1, torch.ones(2).byte(), None, "does not compute in uint8"),
        (torch.relu, torch.ones([1] * 9), None, "9 dimensions"),
        (torch.relu_, torch.ones(2), None, "no converter"),
        (lambda x: x @ x, torch.ones(2, 2).long(), None, "only on floating-point"),
        (lambda x: x.squeeze(0), torch.ones(3, 2), BATCH, "number of dimensions varies"),
        (lambda x: x.split(2), torch.ones(3, 2), BATCH, "number of pieces"),
        (lambda x: F.conv1d(x, x), torch.ones(3, 2, 2), BATCH, "dynamic size"),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
            torch.ones(1, 2, 2),
            None,
            "random",
        ),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), torch.ones(1, 2, 2), None, "first result"),
        (lambda x: F.batch_norm(x, x[0], x[1], training=True), torch.ones(2, 2), None, "running statistics"),
    ],
)
def test_what_cannot_be_done_exactly_is_declined_with_a_reason(function, x, ranges, reason):
    assert reason in reasons(graph_of(function, x, ranges=ranges))[0]


def test_a_cpu_tensor_in_a_gpu_graph_is_declined():
    assert "on cpu, and the engine on cuda" in reasons(graph_of(torch.relu, torch.ones(2)), "cuda")[0]


def test_a_float64_number_from_a_trace_is_accepted():
    half = torch.tensor(0.5, dtype=torch.float64)
    assert reasons(graph_of(torch.mul, torch.ones(2), constants=[half])) == []
    assert "float64" in reasons(graph_of(torch.gt, torch.ones(2).long(), constants=[half]))[0]


@needs_tensorrt
def test_a_size_with_no_bound_is_declined_and_does_not_build():
    graph = graph_of(torch.relu, torch.ones(3), ranges=BATCH)
    ir.placeholders(graph)[0].meta["range"] = None
    assert "no bound" in reasons(graph)[0]
    with pytest.raises(EngineError, match="needs a bound"):
        engine_for().build(graph)


@needs_tensorrt
def test_without_tf32_only_float32_products_leave_tensorrt_rtx():
    def declined(dtype):
        return reasons(
            graph_of(lambda x: (x @ x).relu(), torch.ones(2, 2, dtype=dtype)), use_nvidia_tf32=False
        )

    assert ["TF32" in reason for reason in declined(torch.float32)] == [True] * library.is_rtx()
    assert declined(torch.float16) == []


def test_it_is_unavailable_on_a_cpu():
    assert "NVIDIA GPU" in engine_for().unavailable()


def boundaries(x, unused, sized, index):
    y = x.relu()
    return x.view(x.shape), y, y.clone(), x.half(), x[:1].expand(sized.size(0), -1), index + 1, index[0] * 0


@needs_tensorrt
@pytest.mark.parametrize("long_to_int", [False, True])
def test_inputs_may_be_idle_and_outputs_may_be_views(device, long_to_int, capfd):
    def inputs(n):
        return [t.to(device) for t in (torch.randn(2, 3), torch.ones(4), torch.ones(n), torch.arange(-2, 3))]

    graph = graph_of(boundaries, *inputs(3), ranges={2: {0: (0, 6)}})
    plan = build(graph, device, long_to_int=long_to_int)
    assert capfd.readouterr() == ("", "")
    if device == "cuda":
        session = engine_for(device).load(plan).session()
        for call in map(inputs, (5, 0, 1)):
            torch.testing.assert_close(session(call), list(boundaries(*call)), rtol=0, atol=0)


@needs_tensorrt
def test_two_pointwise_convolutions_keep_their_own_weights():
    """Multiplied together they would be four times as large, and rounded at every step."""
    weights = [torch.randn(shape).half() for shape in ((64, 512, 1, 1), (512, 64, 1, 1))]
    graph = graph_of(
        lambda x, a, b: F.conv2d(F.conv2d(x, a), b), torch.randn(1, 512, 7, 7).half(), constants=weights
    )
    assert len(engine_for().build(graph)) < 512 * 512 * 2


@pytest.mark.gpu
@needs_tensorrt
def test_an_error_that_is_only_logged_fails_the_call(monkeypatch):
    """TensorRT may log that a kernel cannot be compiled for the card, and still return true."""
    x, stream = torch.randn(4, 8, device="cuda"), executor.raw_stream
    session = engine_for("cuda:0").load(build(graph_of(torch.relu, x), "cuda:0")).session()
    assert torch.equal(session([x])[0], x.relu())

    def logging(index):
        library.logger().log(library.logger().ERROR, "no kernel for this card")
        return stream(index)

    monkeypatch.setattr(executor, "raw_stream", logging)
    with pytest.raises(EngineError, match="could not run the engine: no kernel for this card"):
        session([x])
