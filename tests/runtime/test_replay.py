"""What goes into a recorded graph, and what comes out of it."""

import ctypes

import pytest
import torch
from torch import nn

from porosx.cuda import driver
from porosx.cuda.copies import with_kernels_only
from porosx.engines.tensorrt.executor import TensorRTExecutable
from porosx.utils.compat import current_device
from tests.support.small import Function, assert_near, compiled, convnet, image

pytestmark = pytest.mark.gpu


class Many(nn.Module):
    def forward(self, tensors):
        return [tensor * 2 + index for index, tensor in enumerate(tensors)]


def test_more_tensors_than_one_kernel_copies_of_any_length():
    sizes = [0, 1, 3, 4, 5, 17, 1023, 1025, 4096, 70_001, 3_000_001]
    dtypes = [torch.float32, torch.int32, torch.int64]

    def tensors():
        return [torch.randint(99, (n,), device="cuda").to(dtypes[n % 3]) for n in sizes]

    module = compiled(Many().eval(), (tensors(),))
    calls = [tensors() for _ in range(4)]
    torch.testing.assert_close([module(one) for one in calls], [Many()(one) for one in calls], rtol=0, atol=0)
    assert module.stats.graph_replays == 4


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
        lambda x: x[:, :1].expand_as(x),
        lambda x: x._neg_view(),
        nn.Parameter,
    ],
    ids=["channels-last", "unaligned", "expanded", "negated", "parameter"],
)
def test_inputs_of_any_layout_in_turn_with_plain_ones(lay_out):
    model = convnet("cuda")
    module = compiled(model, image("cuda"))
    for is_plain in (True, True, True, False, False, False, True):
        x = image("cuda") if is_plain else lay_out(image("cuda"))
        assert_near(module(x), model(x.detach()))
    assert (module.stats.graph_replays, module.stats.misses) == (7, 0)


def test_written_inputs_are_copied_back_by_the_graph():
    def double(tensors):
        return sum(tensor.mul_(2) for tensor in tensors).tanh()

    module = compiled(Function(double), (list(torch.randn(9, 4, 4, device="cuda")),))
    for transposed in (False, True, False):
        given = [torch.randn(4, 4, device="cuda") for _ in range(9)]
        given[3] = given[3].T if transposed else given[3]
        expected = [tensor.clone() for tensor in given]
        assert_near(module(given), double(expected))
        torch.testing.assert_close(given, expected)
        assert all(tensor._version for tensor in given)
    assert module.stats.graph_replays == 3


def test_outputs_that_are_views_or_inputs():
    def views(x):
        y = x.tanh()
        return y.transpose(1, 3), y[..., 1::3], y[:, :1].expand_as(y), x, y.flatten()[1:] > 0

    kept = ["aten::transpose", "aten::slice", "aten::expand_as", "aten::expand"]
    module = compiled(Function(views), image("cuda"), unsupport_op_list=kept)
    x = image("cuda")
    got = module(x)
    module(image("cuda"))
    torch.testing.assert_close(got, views(x), rtol=1e-4, atol=1e-5)
    assert got[3] is x and module.stats.graph_replays == 2


def test_an_output_that_is_taken_from_another_is_not_copied_out():
    def pooled(x):
        y = x.tanh()
        return y[:, 0], y, x, y.sum(1)

    module = compiled(Function(pooled), image("cuda"))
    inputs = [image("cuda") for _ in range(4)]
    results = [module(x) for x in inputs]
    torch.testing.assert_close(results, [pooled(x) for x in inputs], rtol=1e-4, atol=1e-5)
    assert all(one[0].data_ptr() == one[1].data_ptr() for one in results)
    (run,) = module._forward._slots._slots[0].runs.values()
    assert run.__self__._recordings[None]._copied == [1, 3] and module.stats.graph_replays == 4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_recorded_fills_and_copies_become_kernels(dtype):
    lengths = (4, 1024, 3_000_004)
    source = torch.randint(99, (lengths[-1],), dtype=dtype, device="cuda")
    filled, copied = ([torch.zeros(n + 1, dtype=dtype, device="cuda") for n in lengths] for _ in range(2))
    stream = driver.take_stream(current_device())

    def record():
        for length, one, other in zip(lengths, filled, copied, strict=True):
            arguments = (ctypes.c_uint64(one.data_ptr()), 201, ctypes.c_size_t(length))
            driver.call(f"cuMemsetD{8 * one.itemsize}Async", *arguments, ctypes.c_void_p(stream.cuda_stream))
            one[:length].sub_(1)
            other[:length].copy_(source[:length])

    with torch.cuda.stream(stream):
        graph = driver.Graph(record)
    assert {kind for kind, _ in graph.nodes()} == {0, 1, 2}
    assert {kind for kind, _ in with_kernels_only(graph).nodes()} == {0}
    graph.instantiate().launch(torch.cuda.current_stream().cuda_stream)
    for length, one, other in zip(lengths, filled, copied, strict=True):
        assert (one[:length] == 200).all() and torch.equal(other[:length], source[:length])
        assert one[-1] == other[-1] == 0
    driver.return_stream(stream)


def test_queued_launches_keep_their_own_tensors():
    model = convnet("cuda")
    module = compiled(model, image("cuda"))
    images = [image("cuda") for _ in range(200)]
    torch.cuda._sleep(200_000_000)
    for got, x in zip([module(x) for x in images], images, strict=True):
        assert_near(got, model(x))


def test_one_context_serves_the_checks_and_then_the_calls(monkeypatch):
    contexts, session = [], TensorRTExecutable.session

    def noted(self, scratch=None):
        made = session(self, scratch)
        contexts.append(made._context)
        return made

    monkeypatch.setattr(TensorRTExecutable, "session", noted)
    compiled(convnet("cuda"), image("cuda"))(image("cuda"))
    assert len(contexts) > 1 and len(set(map(id, contexts))) == 1


def test_an_op_that_launches_on_the_default_stream_stays_out_of_the_graph():
    from benchmarks.networks import Deformable

    model = nn.Sequential(nn.Conv2d(3, 8, 1), Deformable(8), nn.Conv2d(8, 8, 1)).cuda().eval()
    module = compiled(model, image("cuda"))
    for x in (image("cuda") for _ in range(3)):
        assert_near(module(x), model(x).detach())
    assert "deform_conv2d" in module.report.cuda_graph and module.stats.graph_replays == 6
