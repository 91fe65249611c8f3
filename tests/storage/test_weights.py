"""Weights are shared between the model, its engines and the file, and no copy of them is made to save."""

import io
import sys
import tracemalloc

import pytest
import torch
from torch import nn

import porosx
from porosx.errors import FileError
from tests.support.small import assert_near, compiled

ENGINES = ["onnxruntime", "openvino"]


def wide():
    return nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(1024, 1024), nn.ReLU()))).eval()


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("form", [lambda model: model, torch.jit.script], ids=["module", "script"])
def test_a_weight_is_stored_once_for_all_shapes_and_saving_copies_none(engine, form, tmp_path):
    model, calls = wide(), [(torch.randn(1, 1024),), (torch.randn(2, 3, 1024),)]
    module = compiled(form(model), calls, engine=engine)
    module.save(io.BytesIO())  # For its imports.
    tracemalloc.start()
    porosx.save(module, tmp_path / "model.pt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size_of(model) / 2
    assert (tmp_path / "model.pt").stat().st_size < 1.02 * size_of(model)
    loaded = porosx.load(tmp_path / "model.pt")
    for call in calls:
        assert_near(loaded(*call), model(*call))
    assert loaded.stats.engine_calls == 2


class Fusable(nn.Module):
    """Runtimes fold the product into the convolution's weights, in memory that must be their own."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.table = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Embedding(64, 16)
        self.scale = nn.Parameter(torch.rand(16, 1, 1) + 2)
        self.norm.running_var += 3
        self.eval()

    def forward(self, x, ids):
        return self.norm(self.conv(x)), self.conv(x + 1) * self.scale, self.table(ids)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_never_writes_to_the_weights_that_it_shares(engine, monkeypatch):
    for name in ("fold_batch_norm", "fold_scales"):  # Leave those to the runtime.
        kept = [one for one in porosx.passes.pipeline.BUILT_IN if one.__name__ != name]
        monkeypatch.setattr(porosx.passes.pipeline, "BUILT_IN", kept)
    model, inputs = Fusable(), (torch.randn(1, 16, 5, 5), torch.arange(9))
    module = compiled(model, inputs, engine=engine)
    torch.testing.assert_close(module(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    assert module.report.coverage == 1
    torch.testing.assert_close(module.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_weight_whose_memory_is_replaced_is_not_read_where_it_was():
    model, ids = nn.Embedding(4096, 64).eval(), torch.arange(4096)
    module = compiled(model, ids)
    module.weight.share_memory_()
    with pytest.warns(porosx.PorosWarning, match="weight has changed"):
        assert_near(module(ids), model(ids))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    with pytest.raises(FileError, match="No space"):
        porosx.save(compiled(wide(), torch.randn(1, 1024)), "/dev/full")


def test_frozen_and_packed_weights_and_extra_files_are_written(tmp_path):
    model, x = wide(), torch.randn(1, 1024)
    packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(1024, 8)).eval())
    for script in (torch.jit.freeze(torch.jit.script(model)), torch.jit.script(nn.Sequential(model, packed))):
        porosx.save(compiled(script.eval(), x), tmp_path / "model.pt", extra_files={"labels": "a b"})
        extra = {"labels": ""}
        loaded = torch.jit.load(tmp_path / "model.pt", _extra_files=extra)
        assert extra == {"labels": b"a b"}
        for call in (x, x.repeat(2, 1)):
            torch.testing.assert_close(loaded(call), script(call), atol=1e-3, rtol=0)
