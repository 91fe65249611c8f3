"""A call is answered for its own arguments, in eager's structure."""

import itertools

import pytest
from torch import Tensor, nn

from tests.support.programs import assert_like_eager, assert_ran_in_engine, module

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


def test_a_changed_number_or_flag_is_obeyed(target):
    @module
    def model(self, x, scale: float, flip: bool):
        y = x.sin() * scale
        return -y if flip else y

    x = target.randn(3, 4)
    compiled = target.compile(model, (target.randn(3, 4), 2.0, False))
    assert_like_eager(compiled, model, x, flip=False, scale=2.0)
    assert_ran_in_engine(compiled)
    assert_like_eager(compiled, model, x, 3.5, False)
    assert_like_eager(compiled, model, x, 2.0, True)


@pytest.mark.parametrize("compiled_with_mask", [False, True])
def test_a_mask_added_or_left_out_is_obeyed(target, compiled_with_mask):
    @module
    def model(self, x, mask: Tensor | None = None):
        if mask is not None:
            x = x.masked_fill(mask, -9.0)
        return x.softmax(-1)

    calls = [(target.randn(3, 4),), (target.randn(3, 4), target.randn(3, 4) > 0)]
    compiled = target.compile(model, calls[compiled_with_mask])
    for arguments in calls:
        assert_like_eager(compiled, model, *arguments)
    assert_ran_in_engine(compiled, misses=1)


def small_network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))


def test_strided_inputs_are_read_by_their_strides(target):
    model = small_network()
    compiled = target.compile(model, (target.randn(2, 3, 6, 6),))
    for x in [
        target.randn(2, 6, 6, 3).permute(0, 3, 1, 2),
        target.randn(2, 3, 12, 7)[:, :, ::2, 1:],
        target.randn(1, 3, 1, 6).expand(2, 3, 6, 6),
        target.randn(217)[1:].view(2, 3, 6, 6),
    ]:
        assert_like_eager(compiled, model, x, tolerance=5e-3)
    assert_ran_in_engine(compiled)


@pytest.mark.parametrize("fill", [0.0, float("nan"), 3e38], ids=["zeros", "nan", "huge"])
def test_a_degenerate_example_is_not_baked_in(target, fill):
    """`torch.empty` holds any of these. Verification is on, since it is what such an example misleads."""
    model = small_network()
    compiled = target.compile(model, (target.randn(2, 3, 6, 6).fill_(fill),), verify=True)
    assert_like_eager(compiled, model, target.randn(2, 3, 6, 6), tolerance=5e-3)
    assert_ran_in_engine(compiled)
    assert compiled.report.error < 5e-3


def test_the_example_is_not_baked_in(target):
    @module
    def model(self, x, index):
        return (x - x.mean())[index] * x.amax()

    compiled = target.compile(model, (target.randn(5, 4), target.tensor([0, 1])))
    assert_like_eager(compiled, model, target.randn(5, 4) + 3, target.tensor([4, -2]))
    assert_ran_in_engine(compiled)


def test_an_output_may_be_an_input_none_or_a_number(target):
    @module
    def model(self, x):
        return x, None, x.size(0), x.cos()

    compiled = target.compile(model, (target.randn(3, 4),))
    assert_like_eager(compiled, model, target.randn(3, 4))
    assert_ran_in_engine(compiled)


def test_containers_keep_their_keys(target):
    @module
    def model(self, d: dict[str, Tensor], rest: list[Tensor]):
        return {"y": d["a"] - d["b"]}, [rest[1] * 2, rest[0].cos()]

    def arguments(keys):
        return {key: target.randn(3, 4) for key in keys}, [target.randn(2), target.randn(2)]

    compiled = target.compile(model, arguments("ab"))
    assert_like_eager(compiled, model, *arguments("ab"))
    assert_ran_in_engine(compiled)
    assert_like_eager(compiled, model, *arguments("ba"))


def test_a_tensor_without_dimensions(target):
    @module
    def model(self, x):
        return x * 3 + 1, x / 8

    compiled = target.compile(model, (target.tensor(7),))
    assert_like_eager(compiled, model, target.tensor(4))
    # OpenVINO would do the int64 arithmetic in 32 bits, so that stays in PyTorch.
    assert_ran_in_engine(compiled, *(["aten::div"] if target.engine == "openvino" else []))


@pytest.mark.parametrize("batches", [[2], [0], [4, 0, 2]], ids=["unseen", "example", "in-range"])
def test_a_batch_of_none(target, batches):
    model = small_network()
    examples = [(target.randn(batch, 3, 6, 6),) for batch in batches]
    compiled = target.compile(model, *examples, is_dynamic=len(batches) > 1)
    for batch in (0, 2):
        assert_like_eager(compiled, model, target.randn(batch, 3, 6, 6), tolerance=5e-3)
    assert 2 not in batches or compiled.stats.engine_calls > 0


def test_keywords_reach_their_parameters_in_every_order(target):
    @module
    def model(self, a, b, c, flip: bool = False):
        return (a - 2 * b + 4 * c).sin()

    a, b, c = (target.randn(3, 4) for _ in range(3))
    compiled = target.compile(model, (a, b, c))
    for order in itertools.permutations("abc"):
        for extra in ({}, {"flip": False}):
            # One tensor given thrice says nothing about where each keyword goes.
            for tensors in ((a, a, a), (a, b, c), (c, a, b)):
                assert_like_eager(compiled, model, **dict(zip(order, tensors, strict=True)), **extra)
    assert_like_eager(compiled, model, a, c=b, b=c)
    assert_ran_in_engine(compiled)
    with pytest.raises(TypeError):
        compiled(a, b, a=c)
