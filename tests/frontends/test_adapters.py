"""PEFT's adapters, switched on a compiled module."""

import pytest
import torch
from torch import nn

from porosx.errors import RefitError
from tests.support.small import assert_near, compiled

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::porosx.errors.PorosWarning")


@pytest.fixture
def pair():
    def lora(rank):
        return peft.LoraConfig(r=rank, target_modules=["0", "2"], init_lora_weights=False)

    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), lora(2), "first")
    model.add_adapter("second", lora(2))
    model.add_adapter("wide", lora(4))
    return model.eval(), compiled(model, torch.randn(3, 8))


@torch.no_grad()
def assert_agree(model, module):
    x, calls = torch.randn(3, 8), module.stats.engine_calls
    assert_near(module(x), model(x), 1e-5)
    assert module.stats.engine_calls == calls + 1 and not module.stats.misses


def test_set_adapter_takes_effect_in_the_engines(pair):
    model, module = pair
    for name, note in [("second", "took the new weights"), ("wide", "afresh")]:
        for one in pair:
            one.set_adapter(name)
        assert_agree(model, module)
        assert module.active_adapter == name and any(note in line for line in module.report.notes)
    with pytest.raises(ValueError, match="absent"):
        module.set_adapter("absent")
    assert_agree(model, module)


def test_disable_adapter_holds_for_its_block(pair):
    model, module = pair
    for _ in range(2):
        with pytest.raises(KeyError), model.disable_adapter(), module.disable_adapter():
            with module.disable_adapter():
                assert_agree(model, module)
            assert_agree(model, module)
            with pytest.raises(RefitError, match="disable_adapter"):
                module.set_adapter("second")
            raise KeyError
        assert_agree(model, module)
        state = {key: torch.randn_like(value) for key, value in model.state_dict().items()}
        for one in pair:
            one.load_state_dict(state)
        assert_agree(model, module)
