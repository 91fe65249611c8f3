import re
import runpy
import sys


def test_the_3d_cnn_example(device, pytestconfig, monkeypatch, capsys):
    examples = pytestconfig.rootpath / "examples"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr(
        sys, "argv", ["example", "--device", device, "--size", "8" if device == "cpu" else "32"]
    )
    runpy.run_path(str(examples / "onnx_3d_cnn.py"), run_name="__main__")
    output = capsys.readouterr().out
    print(output)
    engine = "tensorrt" if device == "cuda" else "onnxruntime"
    errors = dict(re.findall(rf"{engine} (fp\d+) .* relative error (\S+)", output))
    assert float(errors["fp32"]) < (5e-3 if device == "cuda" else 1e-4)
    assert float(errors["fp16"]) < 1e-2
