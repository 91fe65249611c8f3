"""`load(path, model=...)`."""

import io

import pytest
import torch

import porosx
from porosx.errors import FileError, ShapeMissError
from tests.storage.models import Mixed, assert_same, compiled_case, rows, run


def load(module, **keywords):
    return porosx.load(io.BytesIO(module.save_to_buffer()), **keywords)


def test_the_advice_at_a_miss_works(device):
    model, module, calls = compiled_case("dynamic", device)
    miss = [((rows(9).to(device),), {})]
    with pytest.raises(ShapeMissError, match=r"porosx\.load\(path, model=model\)"):
        run(load(module), miss)
    with pytest.raises(AttributeError, match=r"does not hold a; .*model="):
        _ = load(module).a
    loaded = load(module, model=model)
    with pytest.warns(porosx.PorosWarning, match="differs"):
        assert_same(run(loaded, calls + miss), run(model, calls + miss))
    assert loaded.stats.misses == 1 and loaded.stats.engine_calls and loaded.a.in_features == 4


@pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")
def test_hits_and_misses_share_the_files_state():
    model, module, calls = compiled_case("stateful")
    fresh = type(model)().eval()
    fresh.load_state_dict(model.state_dict())
    run(model, calls), run(module, calls)
    loaded, mixed = load(module, model=fresh), [calls[0], ((rows(3), rows(3)), {}), calls[1]]
    assert_same(run(loaded, mixed), run(model, mixed))
    assert loaded.stats.misses == 1 and not fresh.total.any()


def test_another_model_is_refused():
    class Otherwise(Mixed):
        def forward(self, x):
            return super().forward(-x)

    model, module, _ = compiled_case("dynamic")
    otherwise = Otherwise().eval()
    otherwise.load_state_dict(model.state_dict())
    for other, message in [
        (Mixed().eval(), r"other values for a\.weight"),
        (torch.nn.Linear(4, 4).eval(), "only one of them has a.bias"),
        (otherwise, "relative error"),
    ]:
        with pytest.raises(FileError, match=f"is not the model that the file was saved from.*{message}"):
            load(module, model=other)
