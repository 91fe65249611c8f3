"""Scripts written for Poros and Torch-TensorRT, and models that bring their own inputs."""

import pytest
import torch
from torch import nn

import porosx
from porosx import PorosError, PorosOptions
from porosx.frontends import peers
from tests.support.small import assert_near, in_torch


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.eval().requires_grad_(False)

    def forward(self, a, b=None, *, scale=None):
        y = self.fc(a if b is None else a - b).relu()
        return y if scale is None else y * scale


def assert_hit(module, model, *args, **kwargs):
    assert_near(module(*args, **kwargs), model(*args, **kwargs), 2e-2)
    assert module.stats.engine_calls and not module.stats.misses


def test_poros_keywords(tmp_path):
    model, path = Pair(), str(tmp_path / "model.pt")
    options = PorosOptions(is_dynamic=True)
    examples = [torch.randn(4, 4), torch.randn(1, 4)]  # As arguments these would run too.
    module = porosx.compile(module=model, prewarm_inputs=examples, poros_options=options)
    porosx.save(module=module, filename=path)
    for one in (module, porosx.load(filename=path, poros_options=options)):
        assert_hit(one, model, torch.randn(3, 4))
    assert module.supported_engine == [module.report.engine]


def test_torch_tensorrt_settings(device):
    model, (a, b) = Pair().to(device), torch.randn(2, 2, 4, device=device)
    module = porosx.compile(
        model,
        ir="dynamo",
        inputs=[a, b],
        enabled_precisions={torch.float, torch.half},
        truncate_long_and_double=True,
        min_block_size=1,
        torch_executed_ops={"torch.ops.aten.relu.default"},
        workspace_size=1 << 28,
        cache_built_engines=False,
        reuse_cached_engines=False,
        device=torch.device(device),
    )
    assert module.options == PorosOptions(
        use_fp16=True,
        long_to_int=True,
        unconst_ops_thres=0,
        unsupport_op_list=["torch.ops.aten.relu.default"],
        max_workspace_size=1 << 28,
        cache_dir=None,
        device="GPU" if device == "cuda" else "CPU",
    )
    with porosx.runtime.enable_cudagraphs(module) as replayed:
        assert_hit(replayed, model, a, b)
    assert "aten::relu" in in_torch(module)


def test_options_take_torch_tensorrt_settings():
    given = PorosOptions(enabled_precisions=torch.bfloat16, disable_tf32=True, workspace_size=0)
    assert given == PorosOptions(use_bf16=True, use_nvidia_tf32=False)
    with pytest.raises(PorosError, match="cache_dir"):
        PorosOptions(engine_cache_dir="x")


def test_torch_tensorrt_forms_of_inputs(tmp_path):
    model, (a, b), scale = Pair(), torch.randn(2, 2, 4), torch.rand(4)
    module = porosx.compile(model, arg_inputs=[a], kwarg_inputs={"scale": scale})
    porosx.save(module, file_path=tmp_path / "model.ep", arg_inputs=[a], output_format="exported_program")
    assert_hit(porosx.load(tmp_path / "model.ep").module(), model, a, scale=scale)
    assert_hit(porosx.compile(model, kwarg_inputs={"a": a, "b": b}), model, a, b)
    assert_hit(porosx.compile(model, "ts", [porosx.Input((2, 4), name="a"), b]), model, a, b)
    assert_hit(porosx.dynamo.compile(torch.export.export(model, (a, b)), inputs=[a, b]), model, a, b)
    assert_hit(porosx.compile(model, [(a,), (b,)], min_block_size=1), model, a)


def test_a_dry_run_reports_and_builds_nothing(capsys):
    model, x = Pair(), torch.randn(2, 4)
    module = porosx.compile(model, inputs=[x], dryrun=True)
    assert str(module.report) in capsys.readouterr().out and module.report.coverage == 1
    assert torch.equal(module(x), model(x))


def test_the_torch_compile_front_end_needs_no_inputs(tmp_path):
    model, x = Pair(), torch.randn(2, 4)
    module = porosx.compile(model, ir="torch_compile", options={"cache_dir": tmp_path}, min_block_size=1)
    assert_near(module(x), model(x))
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"optimization_level": 5}, "autotune"),
        ({"torch_executed_modules": ["fc"]}, "torch_executed_ops"),
        ({"enabled_precisions": {torch.int8}}, "torch.float16"),
        ({"enabled_precision": {torch.half}}, "did you mean 'enabled_precisions'"),
        ({"use_fp16": True}, r"PorosOptions\(use_fp16"),
        ({"anything": 1}, "PorosOptions"),
        ({"min_block_size": "3"}, "min_block_size must be an integer"),
        ({"ir": "onnx"}, "'dynamo'"),
        ({"device": "tpu:x"}, "cuda:0"),
        ({"arg_inputs": [1]}, "both inputs and arg_inputs"),
        ({"module": Pair()}, "both model and module"),
    ],
)
def test_any_other_keyword_says_what_to_use(keywords, says):
    with pytest.raises(PorosError, match=says):
        porosx.compile(Pair(), inputs=[torch.randn(2, 4)], **keywords)


def test_an_exported_program_brings_its_inputs(tmp_path):
    model, x, scale = Pair(), torch.randn(3, 4), torch.rand(4)
    shapes = {"a": {0: torch.export.Dim("batch", max=8)}, "scale": None}
    program = torch.export.export(model, (x,), {"scale": scale}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_hit(porosx.compile(tmp_path / "model.pt2"), model, torch.randn(8, 4), scale=scale)
    program = torch.export.export(model, (x,))
    assert_hit(porosx.compile(program), model, x)
    program.example_inputs = None
    assert porosx.explain(program).coverage == 1


def test_an_onnx_file_of_fixed_shapes_brings_its_inputs(tmp_path):
    import onnx

    def write(size):
        text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[{size}] x) => (float[{size}] y)'
        onnx.save(onnx.parser.parse_model(text + "{ y = Relu(x) }"), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    assert_hit(porosx.compile(write(4), options={"device": "CPU"}), torch.relu, torch.randn(4))
    with pytest.raises(PorosError, match="shape must be given"):
        porosx.compile(write("N"))


def test_other_models_need_inputs():
    with pytest.raises(PorosError, match="inputs must be given"):
        porosx.compile(Pair())


def test_torch_tensorrts_types_devices_and_logging():
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    with porosx.logging.errors():
        compiled = porosx.compile(
            model, inputs=porosx.Input.from_tensors([x]), enabled_precisions={porosx.dtype.half}
        )
    assert compiled.options.use_fp16
    torch.testing.assert_close(compiled(x), model(x), atol=1e-2, rtol=1e-2)
    for device in (porosx.Device("cuda:1"), porosx.Device("gpu:1"), porosx.Device(gpu_id=1)):
        assert peers.compile_request(model, [x], None, {"device": device}).options.device_id == 1
    with pytest.raises(porosx.PorosError, match="DLA"):
        porosx.compile(model, [x], device=porosx.Device("dla:0", allow_gpu_fallback=True))
