"""What OpenVINO does by itself and porosx must not: swallow a failure, and keep kernels for every shape."""

import os
from pathlib import Path

import pytest
import torch
from onnx import parser
from torch import nn

import porosx
from tests.support.programs import assert_ran_in_engine, module

pytest.importorskip("openvino")
OPTIONS = {"engine": "openvino", "unconst_ops_thres": 0}


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def columns(self, x, i):
    return (x * 2)[:, i]


def test_a_bad_index_never_gives_the_last_result(threads):
    x, i = torch.randn(4, 10), torch.tensor([1, 9])
    compiled = porosx.compile(module(columns), [(x, i)], porosx.PorosOptions(**OPTIONS))
    compiled(x, i)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x, i + 1)
    torch.testing.assert_close(compiled(x, -i), columns(None, x, -i))
    assert_ran_in_engine(compiled)


@pytest.mark.parametrize("op", ["Gather<axis = 0>", "Reshape"])
def test_a_failure_in_an_onnx_file_is_raised(threads, op, tmp_path):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        model (float[6] x, int64[2] i) => (float y) {{ z = {op}(x, i) y = ReduceSum<keepdims = 0>(z) }}"""
    path = tmp_path / "model.onnx"
    path.write_bytes(parser.parse_model(text).SerializeToString())
    x, i = torch.randn(6), torch.tensor([2, 3])
    compiled = porosx.compile(path, [(x, i)], porosx.PorosOptions(engine="openvino", verify=False))
    wanted = compiled(x, i)
    with pytest.raises(porosx.PorosError):
        compiled(x, i + 3)
    torch.testing.assert_close(compiled(x, i), wanted)
    assert [segment.engine for segment in compiled.report.segments] == ["openvino"]


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_memory_does_not_grow_with_each_shape():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    sizes = porosx.Input(min_shape=(1, 8, 8, 8), opt_shape=(1, 8, 16, 16), max_shape=(1, 8, 48, 48))
    compiled = porosx.compile(model, [sizes], porosx.PorosOptions(**OPTIONS))
    shapes = [(height, width) for height in range(48, 32, -1) for width in range(48, 8, -1)]
    for count, shape in enumerate(shapes):
        if count == 160:
            before = resident_mib()
        compiled(torch.zeros(1, 8, *shape))
    assert resident_mib() - before < 40
    assert_ran_in_engine(compiled)
