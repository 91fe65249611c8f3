"""Well-known models, end to end, against eager on inputs other than the example."""

import warnings

import pytest
import torch

import porosx
from benchmarks.accuracy import MARGIN, Reference, relative_error
from benchmarks.models import MODELS, call

ONE_ENGINE = [
    "bert",
    "swin_t",
    "vit_b_16",
    "vgg16",
    "inception_v3",
    "efficientnet_b0",
    "resnet50",
    "mobilenet_v2",
    "resnet18",
    "squeezenet1_0",
    "squeezenet1_1",
    "grasp_network",
]


def compile_model(name, device, **options):
    spec = MODELS[name]
    model, examples = spec.build(device), spec.examples(device)
    options = porosx.PorosOptions(is_dynamic=bool(spec.span), **options)
    return model, porosx.compile(spec.source(model, examples[-1]), examples, options)


def engines(compiled):
    return [segment.engine for segment in compiled.report.segments]


def assert_as_close_as_eager(name, model, compiled, fp16=False):
    spec = MODELS[name]
    reference = Reference(model, spec.fresh_inputs("cuda"))
    error, eager_error = reference.error(compiled), reference.eager_error(model, fp16)
    input_effect = relative_error(call(model, spec.inputs("cuda")), reference.answers[0])
    print(
        f"{name} {'fp16' if fp16 else 'fp32'}: error {error:.2e}, eager's own {eager_error:.2e}, "
        f"between inputs {input_effect:.2e}, compiled in {compiled.report.compile_seconds:.1f} s"
    )
    assert compiled.stats.misses == 0
    assert error <= MARGIN * eager_error < input_effect / 2


@pytest.mark.gpu
@pytest.mark.parametrize("fp16", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("name", ONE_ENGINE)
def test_a_model_becomes_one_engine_and_matches(name, fp16):
    model, compiled = compile_model(name, "cuda", use_fp16=fp16)
    assert_as_close_as_eager(name, model, compiled, fp16)
    assert engines(compiled) == ["tensorrt"], str(compiled.report)
    assert compiled.report.coverage == 1.0
    assert compiled.stats.engine_calls > 0


@pytest.mark.gpu
def test_engines_with_pytorch_between_them_replay_as_one_cuda_graph():
    model, compiled = compile_model("squeezenet1_1", "cuda", unsupport_op_list=["aten::max_pool2d"])
    assert engines(compiled) == ["tensorrt", "torch"] * 3 + ["tensorrt"], str(compiled.report)
    for _ in range(3):
        assert_as_close_as_eager("squeezenet1_1", model, compiled)
    assert compiled.stats.graph_captures == 1

    inputs = MODELS["squeezenet1_1"].inputs("cuda")
    with torch.autograd.profiler.profile() as profile:
        call(compiled, inputs)
    assert not [event.name for event in profile.function_events if "pool" in event.name]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "outside"),
    [
        ("resnet50_dynamic", [{"batch": 33}, {"size": 128}]),
        ("bert_dynamic", [{"length": 4}, {"batch": 2}]),
    ],
)
def test_a_dynamic_model_is_right_inside_its_range_and_falls_back_outside(name, outside):
    model, compiled = compile_model(name, "cuda", engine="tensorrt")
    assert_as_close_as_eager(name, model, compiled)
    assert engines(compiled) == ["tensorrt"], str(compiled.report)

    reference = Reference(model, [MODELS[name].inputs("cuda", 1, **sizes) for sizes in outside])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        error = reference.error(compiled)
    assert error <= MARGIN * reference.eager_error(model, fp16=False)
    assert compiled.stats.misses == len(outside)
    assert len(caught) == 1, [str(warning.message) for warning in caught]


def test_mobilenet_v2_runs_on_onnx_runtime_and_matches():
    model, compiled = compile_model("mobilenet_v2", "cpu")
    assert engines(compiled) == ["onnxruntime"], str(compiled.report)
    assert compiled.report.coverage == 1.0

    reference = Reference(model, MODELS["mobilenet_v2"].fresh_inputs("cpu"))
    assert relative_error(*reference.answers) > 0.1
    assert reference.error(compiled) < 1e-3
    assert compiled.stats.engine_calls > 0
    assert compiled.stats.misses == 0
