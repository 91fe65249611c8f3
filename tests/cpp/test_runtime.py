"""The C++ runtime: built, installed, and run on files that Python saved."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import porosx

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("cmake") and shutil.which("c++")),
    reason="needs Linux, CMake and a C++ compiler",
)
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs OpenVINO")
needs_sdk = pytest.mark.skipif("TensorRT_ROOT" not in os.environ, reason="needs TensorRT_ROOT")


def run(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200)
    print(done.stdout, done.stderr)
    assert done.returncode == status
    return done


def build(source, folder, *settings):
    # Unoptimised, it builds in less time.
    run("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=None", *settings)
    run("cmake", "--build", folder, "--parallel", min(os.cpu_count(), 4))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder, installed = tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("installed")
    build(ROOT, folder, f"-DPython_EXECUTABLE={sys.executable}")
    run("cmake", "--install", folder, "--prefix", installed)
    shutil.rmtree(folder)
    return installed


@pytest.fixture
def call(prefix, tmp_path):
    """Runs a saved file in C++. Gives its result, its counts of engine and fallback calls, and stderr."""

    def call(file, *inputs):
        torch.save(inputs, tmp_path / "inputs.pt")
        files = ["--inputs", tmp_path / "inputs.pt", "--outputs", tmp_path / "outputs.pt"]
        done = run(prefix / "bin/porosx-run", file, *files, "--calls", 3, "--threads", 4)
        counts = re.search(r"(\d+) ran in an engine, (\d+) fell back", done.stdout).groups()
        return torch.load(tmp_path / "outputs.pt", weights_only=False), tuple(map(int, counts)), done.stderr

    return call


def classifier():
    features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 5)).eval()


def saved(path, model, inputs, **options):
    compiled = porosx.compile(model, inputs, porosx.PorosOptions(unconst_ops_thres=0, **options))
    porosx.save(compiled, path)
    return compiled


@pytest.fixture(scope="module")
def two_engines(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.porosx"
    batch = porosx.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 8, 8), max_shape=(4, 3, 8, 8))
    model = torch.jit.script(classifier())
    return path, saved(path, model, [batch], unsupport_op_list=["aten::max_pool2d"], cache_dir=None)


@needs_openvino
@pytest.mark.filterwarnings("ignore:this call differs")
@pytest.mark.parametrize(("batch", "counts"), [(1, (2, 0)), (4, (2, 0)), (7, (0, 0))])
def test_matches_python_in_and_beyond_the_range(call, two_engines, batch, counts):
    path, compiled = two_engines
    x = torch.randn(batch, 8, 8, 3).permute(0, 3, 1, 2)
    result, found, errors = call(path, x)
    assert (found, errors) == (counts, "")
    torch.testing.assert_close(result, compiled(x))


class Mixed(nn.Module):
    def forward(self, x, index):
        return {"scores": x.sigmoid().half(), "positive": x > 0, "squares": index * index}


@needs_openvino
def test_int64_arithmetic_is_not_narrowed(call, tmp_path):
    x, index = torch.randn(3), torch.tensor([2**20 + 1, -3, 5])
    saved(tmp_path / "model.porosx", Mixed().eval(), (x, index))
    result, _, errors = call(tmp_path / "model.porosx", x, index)
    torch.testing.assert_close(result, Mixed()(x, index))
    assert errors.count("64-bit arithmetic") == 1


@needs_openvino
def test_other_dtypes_cross_the_boundary(call, tmp_path):
    x, index = torch.randn(3), torch.tensor([200, -3, 5], dtype=torch.int32)
    compiled = saved(tmp_path / "model.porosx", Mixed().eval(), (x, index), engine="openvino")
    result, (engines, fallbacks), _ = call(tmp_path / "model.porosx", x, index)
    torch.testing.assert_close(result, compiled(x, index))
    assert engines > 0 and fallbacks == 0


@pytest.mark.gpu
def test_an_engine_that_is_not_built_in_runs_in_pytorch_with_one_warning(call, tmp_path):
    model, x = classifier().cuda(), torch.randn(2, 3, 8, 8, device="cuda")
    saved(tmp_path / "model.porosx", model, [x], unsupport_op_list=["aten::max_pool2d"], engine="inductor")
    result, counts, errors = call(tmp_path / "model.porosx", x.cpu())
    torch.testing.assert_close(result, model(x), rtol=5e-3, atol=5e-3)
    assert counts == (0, 2) and errors.count("runs in PyTorch") == 1


class Branches(nn.Module):
    """Side by side, with a layer large enough for TMA, and an op that has no kernel."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(256, 1024), nn.Linear(256, 64)

    def forward(self, x):
        return self.wide(x).relu() * self.narrow(x.tanh()).mean(-1, True), x.cumsum(1) / x.shape[1]


IN_ONE_PROCESS = """
import sys, torch
torch.ops.load_library(sys.argv[1])
model, (inputs, expected) = torch.jit.load(sys.argv[2]), torch.load(sys.argv[3])
for layout in (torch.clone, lambda x: x.mT.contiguous().mT) * 2:
    torch.testing.assert_close([model(layout(x)) for x in inputs], expected, rtol=0, atol=0)
"""
IN_A_GRAPH = """
with torch.cuda.stream(stream := torch.cuda.Stream()):
    model(inputs[0])
with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
    result = model(inputs[0])
graph.replay()
torch.testing.assert_close(result, expected[0], rtol=0, atol=0)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [[(8, 200)], [(1, 3), (8, 200), (4, 64)]], ids=["static", "dynamic"])
def test_launch_plans_give_pythons_results(prefix, call, tmp_path, shapes):
    examples = [(torch.randn(*shape, 256, device="cuda"),) for shape in shapes]
    options = {"engine": "triton", "use_fp16": True, "is_dynamic": len(shapes) > 1}
    compiled = saved(tmp_path / "model.porosx", Branches().cuda().eval(), examples, **options)
    for shape in [(7, 131), (1, 5)] if len(shapes) > 1 else shapes:
        x = torch.randn(*shape, 256, device="cuda")
        result, counts, errors = call(tmp_path / "model.porosx", x.cpu())
        assert (counts, errors) == ((1, 0), "")
        torch.testing.assert_close(result, compiled(x), rtol=0, atol=0)
    # Graphs are replayed with other addresses and sizes, while earlier calls are still running.
    stream = [(7, 131), (7, 125), (1, 5), (7, 131)] if len(shapes) > 1 else shapes * 4
    inputs = [torch.randn(*shape, 256, device="cuda") for shape in stream]
    torch.save((inputs, list(map(compiled, inputs))), tmp_path / "calls.pt")
    files = [next(prefix.glob("lib*/libporosx_runtime.so")), tmp_path / "model.porosx", tmp_path / "calls.pt"]
    assert "in PyTorch" not in run(sys.executable, "-c", IN_ONE_PROCESS + IN_A_GRAPH, *files).stderr


class Residual(nn.Module):
    """In float32, TensorRT-RTX reads the sum's other operand too soon if its kernels overlap."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x) + x.tanh()).relu()
        return x, x.mean((2, 3))


@pytest.mark.gpu
@needs_sdk
@pytest.mark.parametrize("batches", [[4], [1, 8, 4]], ids=["static", "dynamic"])
def test_tensorrt_plans_give_pythons_results(prefix, call, tmp_path, batches):
    def images(*sizes):
        return [torch.randn(batch, 32, 48, 48, device="cuda") for batch in sizes]

    examples, options = list(zip(images(*batches))), {"engine": "tensorrt", "is_dynamic": len(batches) > 1}
    compiled = saved(tmp_path / "model.porosx", Residual().cuda().eval(), examples, **options)
    inputs = images(4, 4, 1, 4, 8) if len(batches) > 1 else images(4, 4, 4)
    result, counts, errors = call(tmp_path / "model.porosx", inputs[0].cpu())
    assert (counts, errors) == ((1, 0), "")
    torch.testing.assert_close(result, compiled(inputs[0]), rtol=0, atol=0)
    torch.save((inputs, list(map(compiled, inputs))), tmp_path / "calls.pt")
    files = [next(prefix.glob("lib*/libporosx_runtime.so")), tmp_path / "model.porosx", tmp_path / "calls.pt"]
    assert "in PyTorch" not in run(sys.executable, "-c", IN_ONE_PROCESS, *files).stderr


class DecodeStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x, row, keys, values):
        torch._check(keys.shape[2] == values.shape[2])
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 1, 32)).unbind(1)
        seen = torch.arange(keys.shape[2], device=x.device) <= row[:, None]
        y = nn.functional.scaled_dot_product_attention(
            q, keys.index_copy_(2, row, k), values.index_copy_(2, row, v), seen
        )
        return x + self.out(y.flatten(1))


@pytest.mark.gpu
def test_a_step_of_decoding_gives_pythons_results(call, tmp_path):
    def step(batch, rows):
        x, *caches = (torch.randn(shape).half() for shape in [(batch, 64), *[(batch, 2, rows, 32)] * 2])
        return tuple(one.cuda() for one in (x, torch.tensor([rows - 3]), *caches))

    model, examples = DecodeStep().half().cuda().eval(), [step(1, 4), step(9, 900), step(3, 70)]
    compiled = saved(tmp_path / "model.porosx", model, examples, engine="triton", is_dynamic=True)
    for inputs in (step(1, 800), step(5, 20)):
        result, counts, errors = call(tmp_path / "model.porosx", *(one.cpu() for one in inputs))
        assert (counts, errors) == ((1, 0), "")
        torch.testing.assert_close(result, compiled(*inputs), rtol=0, atol=0)


def test_runs_and_times_a_file_alone(prefix, two_engines):
    output = run(prefix / "bin/porosx-run", two_engines[0]).stdout
    assert "Float[2, 3, 8, 8]" in output and "Float[2, 5]" in output and "over 100 calls" in output


@needs_openvino
def test_the_example_builds_with_find_package(prefix, two_engines, tmp_path):
    path, compiled = two_engines
    build(ROOT / "examples/cpp", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output = run(tmp_path / "classify", path, 8).stdout
    probability, index = compiled(torch.full((1, 3, 8, 8), 0.5))[0].softmax(0).max(0)
    assert f"class {index}," in output and "engine calls: 2" in output
    assert float(re.search(r"probability (\S+)", output)[1]) == pytest.approx(probability.item(), rel=1e-4)


def with_digest(body):
    return body + hashlib.sha256(body).hexdigest().encode()


def newer(size):
    """A file whose digest covers `size` bytes."""
    return with_digest(b"porosx format=3 sha256=".rjust(size, b"x"))


DAMAGE = {
    "empty": (lambda data: b"", "no digest"),
    "cut short": (lambda data: data[: len(data) // 2], "no digest"),
    "digest cut short": (lambda data: data[:-1], "damaged"),
    "flipped bit": (lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:], "damaged"),
    # The format is read only once the digest matches, so these also try SHA-256 where its padding changes.
    **{f"newer, {n} bytes": (lambda _, n=n: newer(n), "format 3") for n in (55, 56, 2**20)},
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_bad_files_are_refused_before_they_are_parsed(prefix, two_engines, tmp_path, kind):
    change, message = DAMAGE[kind]
    (tmp_path / "bad").write_bytes(change(two_engines[0].read_bytes()))
    assert message in run(prefix / "bin/porosx-run", tmp_path / "bad", status=1).stderr


def test_mistakes_on_the_command_line(prefix, tmp_path):
    assert "cannot read" in run(prefix / "bin/porosx-run", tmp_path, status=1).stderr
    assert "--calls takes" in run(prefix / "bin/porosx-run", "model", "--calls", "1x", status=2).stderr
