import copy
import io
import json
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import porosx
from porosx.errors import FileError, ShapeMissError
from tests.storage.models import CASES, Base, assert_same, compiled_case, rows, run

pytestmark = pytest.mark.filterwarnings("error::porosx.errors.PorosWarning")


def reloaded(compiled, **options):
    return porosx.load(io.BytesIO(compiled.save_to_buffer()), porosx.PorosOptions(**options))


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_module_round_trips(name, device, tmp_path):
    model, compiled, calls = compiled_case(name, device)
    path = tmp_path / "model.pt"
    porosx.save(compiled, path)
    loaded = porosx.load(path)
    twins = [loaded, copy.deepcopy(compiled), pickle.loads(pickle.dumps(loaded))]
    expected = run(model, calls)
    for twin in [*twins, compiled]:
        assert_same(run(twin, calls), expected)
        assert twin.stats.engine_calls and not twin.stats.misses and not twin.stats.region_misses
        assert twin.report.to_dict() == compiled.report.to_dict()

    scripted = torch.jit.load(path)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same(run(scripted, calls), expected, classes=False)
    ops = [event.name for event in profile.events()]
    assert ops.count("porosx::run") == compiled.stats.engine_calls and "aten::linear" not in ops
    scripted(*scripted.example_inputs())


def test_files_run_in_a_process_that_has_no_model_source(tmp_path):
    for name in ("dynamic", "branching"):
        model, compiled, calls = compiled_case(name)
        torch.jit.save(compiled, tmp_path / f"{name}.pt")
        torch.save(
            [(args, dict(result)) for result, (args, _) in run(model, calls)], tmp_path / f"{name}.calls"
        )
    code = f"""
import torch, porosx
for name in ("{tmp_path}/dynamic", "{tmp_path}/branching"):
    for load in (porosx.load, torch.jit.load):
        model = load(name + ".pt")
        for args, expected in torch.load(name + ".calls"):
            torch.testing.assert_close(model(*args), expected)
"""
    result = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", code], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("load", [porosx.load, torch.jit.load])
def test_a_miss_runs_the_torchscript_original_or_is_an_error(load, device):
    def through_file(compiled):
        return load(io.BytesIO(compiled.save_to_buffer()))

    model, compiled, _ = compiled_case("stateful-script", device)
    x = rows(2).to(device)
    misses = [((x[:1], x[:1] + 1), {}), ((x, x), {})]
    with pytest.warns(porosx.PorosWarning) if load is porosx.load else torch.no_grad():
        assert_same(run(through_file(compiled), misses), run(model, misses))
    loaded = through_file(compiled_case("optional", device)[1])
    for args in [(x[:1],), (x.double(),), (x, None, 3.0), (x, x > 0)]:
        with pytest.raises((ShapeMissError, torch.jit.Error), match="differs from what was compiled"):
            loaded(*args)


def test_options_given_to_load_replace_the_saved_ones():
    _, compiled, _ = compiled_case("optional-script", on_shape_miss="error")
    with pytest.raises(ShapeMissError):
        reloaded(compiled, verify=False)(rows(3))
    with pytest.warns(porosx.PorosWarning):
        reloaded(compiled, on_shape_miss="fallback")(rows(3))
    with pytest.raises(porosx.PorosError, match="aten::tanh"):
        reloaded(compiled, require_full_compilation=True)


@pytest.mark.parametrize("name", ["dynamic", "branching"])
def test_another_engine_version_rebuilds_with_one_warning(name, device):
    model, compiled, calls = compiled_case(name, device)
    for program in compiled._compiled.programs:
        for part in program.parts:
            part.version, part.plan = "an older version", b"an older plan"
    with pytest.warns(porosx.PorosWarning, match="rebuilt.*an older version") as caught:
        loaded = reloaded(compiled, cache_dir=None)
    assert len(caught) == 1 and loaded.report.coverage == compiled.report.coverage
    expected = run(model, calls)
    assert_same(run(reloaded(loaded), calls), expected)
    assert_same(run(loaded, calls), expected)
    assert loaded.stats.engine_calls
    with pytest.warns(porosx.PorosWarning, match="run in PyTorch"):
        scripted = torch.jit.load(io.BytesIO(compiled.save_to_buffer()))
        assert_same(run(scripted, calls), expected, classes=False)


def test_with_no_engine_it_runs_in_pytorch():
    model, compiled, calls = compiled_case("dynamic")
    with pytest.warns(porosx.PorosWarning, match="run in PyTorch") as caught:
        loaded = reloaded(compiled, engine="tensorrt")
    assert len(caught) == 1 and loaded.report.coverage == 0
    assert all(segment.reason for segment in loaded.report.segments)
    assert_same(run(loaded, calls), run(model, calls))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dynamic", "branching", "stateful-script"])
@pytest.mark.parametrize(("saved", "wanted"), [("cuda", "CPU"), ("cpu", "GPU")])
def test_a_file_moves_between_devices(name, saved, wanted):
    model, compiled, calls = compiled_case(name, saved)
    with pytest.warns(porosx.PorosWarning, match="rebuilt"):
        loaded = reloaded(compiled, device=wanted)
    got, expected = run(loaded, calls), run(model, calls)
    torch.testing.assert_close(
        *(porosx.calls.structure.flatten(one)[0] for one in (got, expected)), atol=2e-2, rtol=0
    )
    assert loaded.stats.engine_calls and not loaded.stats.misses


def test_an_onnx_model_round_trips(device, tmp_path):
    import onnx

    text = '<ir_version: 9, opset_import: ["": 18]> g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    x = rows(2).to(device)
    compiled = porosx.compile(tmp_path / "model.onnx", (x,))
    assert torch.equal(reloaded(compiled)(x=x.cpu().numpy()), x.relu())
    assert torch.equal(torch.jit.load(io.BytesIO(compiled.save_to_buffer()))(x), x.relu())
    compiled._compiled.programs[0].parts[0].version = "an older version"
    with pytest.warns(porosx.PorosWarning, match="rebuilt"):
        assert torch.equal(reloaded(compiled)(x), x.relu())


class Noisy(Base):
    def forward(self, x):
        return self.a(x) * random.random()


class Outer(Base):
    def __init__(self):
        super().__init__()
        self.noisy, self.count = Noisy(), 0

    def forward(self, x):
        self.count += 1
        return self.noisy(self.b(x)) * 0 + self.count


def test_python_that_cannot_be_saved_is_named_and_can_still_be_copied(tmp_path):
    compiled = porosx.compile(Outer().eval(), rows(2))
    with pytest.raises(FileError, match="noisy runs in Python"):
        porosx.save(compiled, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())
    twin = copy.deepcopy(compiled)
    assert [int(one(rows(2)).max()) for one in (compiled, compiled, twin)] == [1, 2, 1]
    assert twin.stats.engine_calls == 2


def test_it_can_be_scripted_as_a_child():
    model, compiled, _ = compiled_case("dynamic")

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = compiled

        def forward(self, x):
            return self.child(x)["y"] + 1

    x = rows(3)
    torch.testing.assert_close(torch.jit.script(Parent())(x), model(x)["y"].detach() + 1)


def test_export_engines_writes_plans_that_other_programs_run(tmp_path):
    import onnxruntime

    model, compiled, _ = compiled_case("optional")
    paths = compiled.export_engines(tmp_path / "plans")
    manifest = json.loads((tmp_path / "plans" / "engines.json").read_text())
    assert [entry["file"] for entry in manifest] == [path.name for path in paths] and len(paths) == 4
    session, x = onnxruntime.InferenceSession(paths[0]), rows(2)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model.a(x).detach())
