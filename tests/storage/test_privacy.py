"""A saved model does not say where its builder keeps source files."""

import io
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import porosx
from porosx.report.paths import shorten_in_text
from tests.support import onnx_models
from tests.support.small import assert_near, compiled


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        if y.abs().sum() > 0:
            y = y.lgamma()
        return y


def contents(module):
    with zipfile.ZipFile(io.BytesIO(module.save_to_buffer())) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", ["eager", "script", "trace"])
def test_no_record_has_an_absolute_path(form):
    model, x = Branching().eval(), torch.randn(2, 4)
    given = {"script": torch.jit.script, "trace": lambda one: torch.jit.trace(one, x)}.get(form, lambda m: m)
    module = compiled(given(model), x)
    saved = contents(module)
    for source in (__file__, torch.__file__, porosx.__file__):
        assert str(Path(source).parent).encode() not in saved
    loaded = porosx.load(io.BytesIO(module.save_to_buffer()))
    assert_near(loaded(x), model(x))
    assert any("test_privacy.py:" in op.source for one in loaded.report.segments for op in one.details)


def test_nor_has_an_onnx_files_stack_trace(tmp_path):
    path = onnx_models.write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.graph.node[0].doc_string = f"{__file__}(12): forward"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "{__file__}"')
    onnx.save(model, path)
    assert __file__.encode() not in contents(compiled(path, torch.randn(2)))


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("a branch (at /home/Ann Lee/v1.py/net.py:3)", "a branch (at net.py:3)"),
        (r'File "C:\Program Files (x86)\net.py", line 3', 'File "net.py", line 3'),
        ("/v/site-packages/torch/a.py:1 (at /srv/train:2)", "torch/a.py:1 (at train:2)"),
        ("/fc/Gemm is refused: see /src/ops.cc", "/fc/Gemm is refused: see ops.cc"),
        ("cut at /home/ann/pro…", "cut at pro…"),
        ("d0 // 2 and (d0 + 1)/2 in models/net.py:3", "d0 // 2 and (d0 + 1)/2 in models/net.py:3"),
    ],
)
def test_paths_in_messages_are_shortened(text, short):
    assert shorten_in_text(text) == short
