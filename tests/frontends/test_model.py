import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import porosx


def network():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 5, 2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(5 * 7 * 7, 4)).eval()


def pruned(model, share):
    model = copy.deepcopy(model)
    for index in (0, 3):
        prune.remove(prune.l1_unstructured(model[index], "weight", share), "weight")
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("trt_mode", [False, True])
def test_matches_a_pruned_copy_in_the_inputs_type(device, dtype, trt_mode):
    model, x = network(), torch.randn(2, 3, 8, 8)
    before = copy.deepcopy(model.state_dict())
    wrapped = porosx.Model(model, torch.randn_like(x).to(device, dtype), trt_mode, 0.3)
    result = wrapped(x.to(device, dtype))
    assert (result.dtype, result.device.type, result.requires_grad) == (dtype, device, False)
    torch.testing.assert_close(result.float().cpu(), pruned(model, 0.3)(x), rtol=0, atol=3e-3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert wrapped.report.coverage == 1 if trt_mode else wrapped.report is None


@pytest.mark.parametrize("share", [0, 0.1, 1])
@pytest.mark.parametrize("form", ["module", "scripted", "channels last"])
def test_prunes_the_smallest_weights_of_convolutions_alone(form, share):
    model, x = network(), torch.randn(2, 3, 8, 8)
    expected = pruned(model, float(share)).state_dict()
    if form == "channels last":
        model.to(memory_format=torch.channels_last)
    wrapped = porosx.Model(torch.jit.script(model) if form == "scripted" else model, x, False, share)
    torch.testing.assert_close(wrapped.model.state_dict(), expected, rtol=0, atol=0)


def test_a_model_in_training_mode_runs_as_a_copy_in_eval_mode():
    model, x = network().train(), torch.randn(2, 3, 8, 8)
    with pytest.warns(porosx.PorosWarning, match="training"):
        result = porosx.Model(model, x, trt_mode=False)(x)
    assert model.training
    torch.testing.assert_close(result, model.eval()(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [*(("pruning_coef", v) for v in (-0.1, 30, float("nan"), "0.1", True)), ("trt_mode", "no"), ("input", 3)],
)
def test_wrong_arguments_are_named(name, value):
    with pytest.raises(porosx.PorosError, match=name):
        porosx.Model(network(), **{"input": torch.randn(2, 3, 8, 8), name: value})


def test_pruning_that_cannot_work_is_reported():
    x = torch.randn(1, 3, 3)
    with pytest.warns(porosx.PorosWarning, match="no convolution"):
        porosx.Model(nn.Linear(3, 3).eval(), x, False, 0.5)
    with pytest.raises(porosx.PorosError, match="parametrization"):
        porosx.Model(parametrizations.weight_norm(nn.Conv1d(3, 3, 1)).eval(), x, False, 0.5)
