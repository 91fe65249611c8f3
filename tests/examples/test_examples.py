"""Each example as a user runs it: small on the CPU, at its full size on the GPU."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(device, tmp_path):
    def run(script, *args, small=(), launcher=()):
        command = [sys.executable, *launcher, ROOT / "examples" / script, *args, "--device", device]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [*command, *(small if device == "cpu" else ())],
            env=os.environ | offline | {"PYTHONPATH": path},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done.stdout

    return run


def errors(output):
    return [float(figure) for figure in re.findall(r"relative error +([^\s,]+)", output)]


def engine(device):
    return "tensorrt" if device == "cuda" else "onnxruntime"


def test_resnet50(run, device):
    output = run("resnet50.py", small=["--size", "64"])
    assert "random weights" in output and "speed-up" in output
    assert engine(device) in output and re.search(r"100%: .* in 1 engine", output)
    assert errors(output)[0] < (1e-2 if device == "cuda" else 1e-4)


def test_grasp_detection(run, device):
    output = run("grasp_detection.py", small=["--size", "16"])
    fp32, fp16 = errors(output)
    assert output.count("coverage 100%") == 2
    assert fp32 < (5e-3 if device == "cuda" else 1e-4) and fp16 < 2e-2


def test_fallback(run, device, tmp_path):
    output = run("fallback.py", "--save", "report.html")
    assert "in 2 engines" in output and engine(device) in output
    assert "cholesky" in output.partition("Left in PyTorch")[2]
    assert "fallback.py:" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert errors(output)[0] < (5e-3 if device == "cuda" else 1e-4)


def test_one_line(run, device):
    small = ["--size", "64", "--precisions", "fp32", "--pruning", "0.3"]
    output = run("one_line.py", "--models", "squeezenet1_1", small=small)
    rows = [line.split() for line in output.splitlines() if line.startswith("squeezenet1_1 ")]
    eager, compiled = ([row for row in rows if row[2] == name] for name in ("torch", engine(device)))
    assert len(eager) == len(compiled) == (6 if device == "cuda" else 1)
    for expected, found in zip(eager, compiled, strict=True):
        assert float(found[-2]) == pytest.approx(float(expected[-2]), rel=0.05, abs=1e-3)


def test_sharded_inference_with_two_ranks(run, device):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    small = ["--model", "squeezenet1_1", "--size", "32"]
    output = run("sharded_inference.py", "model.porosx", small=small, launcher=launcher.split())
    assert "rank 0 ran batches [0, 2, 4, 6, 8]" in output and "rank 1 ran batches [1, 3, 5, 7]" in output
    assert "72 images" in output
    assert errors(output)[0] < (1e-2 if device == "cuda" else 1e-4)
