"""Files and pickles that commit 66ca018 wrote. Those from a GPU load on a CPU too."""

import pickle
from pathlib import Path

import pytest
import torch

import porosx
from porosx.calls.structure import flatten
from tests.storage.models import run

FOLDER = Path(__file__).parent / "format_1"
ENGINES = ["onnx", "openvino", "inductor", "onnx-tensorrt", "tensorrt", "triton"]
ON_GPU = ENGINES[3:]

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")  # Another version rebuilds.


@pytest.mark.parametrize("load", [porosx.load, torch.jit.load])
@pytest.mark.parametrize("name", ["dynamic", "stateful-script", "branching"])
def test_each_kind_of_model_loads(name, load):
    calls, expected = torch.load(FOLDER / f"{name}.expected")
    loaded = load(FOLDER / f"{name}.porosx")
    torch.testing.assert_close(flatten(run(loaded, calls))[0], expected)
    assert load is torch.jit.load or loaded.stats.engine_calls


@pytest.mark.parametrize("suffix", ["porosx", "pickle"])
@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, "cpu") for name in ENGINES),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_GPU),
    ],
)
def test_each_engines_file_loads(name, where, suffix):
    if name == "openvino":
        pytest.importorskip("openvino")
    if name in ON_GPU and where == "cpu" and torch.cuda.is_available():
        pytest.skip("here it loads on the GPU")
    path = FOLDER / f"{name}.{suffix}"
    loaded = porosx.load(path) if suffix == "porosx" else pickle.loads(path.read_bytes())
    _, (expected, x) = torch.load(FOLDER / "net.expected")
    tolerance = 1e-2 if name in ON_GPU else 1e-5  # TF32 or float16
    torch.testing.assert_close(loaded(x.to(where)).cpu(), expected, atol=tolerance, rtol=tolerance)
    assert loaded.stats.engine_calls == 1
    if where == "cuda" or name not in ON_GPU:
        assert loaded.report.engine == {"onnx": "onnxruntime", "onnx-tensorrt": "tensorrt"}.get(name, name)


def test_every_public_object_unpickles():
    found = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    _, (expected, x) = torch.load(FOLDER / "net.expected")
    assert found["options"].use_fp16 and found["options"].unsupport_op_list == ["aten::relu"]
    assert (found["input"].shapes, found["input"].dtype) == (((1, 16), (4, 16), (8, 16)), torch.half)
    assert found["report"].coverage == 1 and found["report"].inputs[0].shape == ["4", "16"]
    assert "onnxruntime" in repr(found["report"])
    assert found["stats"].engine_calls == 1
    assert all(one is getattr(porosx, one.__name__) for one in found["functions"])
    torch.testing.assert_close(found["model"](x), expected)
