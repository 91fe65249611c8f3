"""Splits and statistics over axes whose sizes vary, down to none."""

import pytest
import torch

import porosx

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

# A function, and the least and greatest length.
CASES = {
    "var": (lambda x: x.var(1), 1, 9),
    "std": (lambda x: (x.std(), x.std((0, 1), keepdim=True), x.var(-1, correction=1.5)), 2, 9),
    "fewer chunks": (lambda x: (x * 2).chunk(4, 1), 5, 6),
    "chunk": (lambda x: (x * 2).chunk(2, -2), 2, 9),
    "split by a size": (lambda x: (x * 2).split(x.shape[1] - 2, 1), 5, 9),
    "split by sizes": (lambda x: (x * 2).split([1, x.shape[1] - 3, 2], 1), 5, 9),
    "round": (lambda x: x * round(x.shape[1] / 2), 2, 9),
    "mean of none": (lambda x: (x[:, 4:].mean(1), x[:, 4:].mean(), x[:, 4:].var(1, correction=0)), 2, 9),
}


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", CASES)
def test_every_length_runs_in_the_engine(name, engine):
    pytest.importorskip(engine)
    function, least, most = CASES[name]
    whole = name != "mean of none"  # torch 2.11 takes that slice's length to depend on data.
    options = porosx.PorosOptions(
        engine=engine,
        device="CPU",
        unconst_ops_thres=0,
        require_full_compilation=whole,
        on_shape_miss="error",
    )
    compiled = porosx.compile(
        function, porosx.Input(min_shape=(2, least, 3), max_shape=(2, most, 3)), options
    )
    for length in range(least, most + 1):
        x = torch.randn(2, length, 3) + 10
        torch.testing.assert_close(compiled(x), function(x), equal_nan=True)
