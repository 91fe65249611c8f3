import itertools
import math

import pytest
import torch
from torch import fx

from porosx.engines.tensorrt import library, sizes
from porosx.engines.tensorrt.network import Network
from porosx.errors import EngineError
from tests.engines.tensorrt.tools import needs_tensorrt

pytestmark = needs_tensorrt


@pytest.fixture(scope="module")
def builder():
    return library.load().Builder(library.logger())


@pytest.fixture
def net(builder):
    trt = library.load()
    net = Network(trt, builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)))
    net.node = fx.Graph().placeholder("test")
    return net


def given(net, dtype, *shape):
    return net.wrap(net.definition.add_input(f"x{net.definition.num_inputs}", net.trt_type(dtype), shape))


def test_types_are_promoted_as_in_pytorch(net):
    dtypes = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
    tensors = [(torch.ones(s, dtype=d), given(net, d, *s)) for d in dtypes for s in ((), (2,))]
    numbers = [(number, number) for number in (True, 2, 0.5)]
    for (a, left), (b, right) in itertools.product(tensors, tensors + numbers):
        assert (left * right).dtype == (a * b).dtype, (a, b)
        assert (right / left).dtype == torch.true_divide(b, a).dtype, (a, b)
        assert (left < right).dtype == torch.bool


def test_a_dynamic_size_is_promoted_as_a_python_number(net):
    size = given(net, torch.float32, -1).size(0)
    assert (given(net, torch.int32) * size).dtype == torch.int32
    assert (given(net, torch.float16) * size**-0.5).dtype == torch.float16


def test_broadcasting_keeps_static_sizes(net):
    total = given(net, torch.float32, -1, 1, 3) + given(net, torch.float32, 4, 1)
    assert total.sizes == [None, 4, 3]


def test_what_changes_nothing_adds_no_layer(net):
    x = given(net, torch.float32, 2, 3)
    same = [x * 1, x + 0, x.to(torch.float32), net.reshape(x, [2, 3]), net.permute(x, [0, -1])]
    same += [net.expand(x, [-1, 3]), net.narrow(x, 1, 0, 3), net.pad(x, [(0, 0)]), net.concat([x], 0)]
    assert all(value is x for value in same)
    assert net.definition.num_layers == 0


def test_constants_stay_constants(net):
    weight = torch.arange(6).reshape(2, 3)
    value = net.transpose(net.constant(weight), 0, 1).to(torch.bfloat16) * 2
    assert torch.equal(value.constant, weight.T.bfloat16() * 2)
    assert net.definition.num_layers == 0


def test_integer_division_has_pytorchs_signs(net):
    a, b = torch.tensor([7, -7, 7, -7, 2**40 + 1, 0]), torch.tensor([2, 2, -2, -2, -3, 5])
    quotient, remainder = net.divmod(net.constant(a), net.constant(b))
    assert torch.equal(quotient.constant, a // b)
    assert torch.equal(remainder.constant, a % b)
    assert torch.equal(net.divmod(net.constant(a), net.constant(b), floor=False)[1].constant, a.fmod(b))


@pytest.mark.parametrize("scale", [0.29, 0.7, 0.07, 1.7, 1.1, 1 / 3, 2 / 3, 0.5, 3.0, 2**0.5, 0.57, 4.35])
@pytest.mark.parametrize("up", [False, True])
def test_a_scaled_size_is_rounded_as_in_float64(net, scale, up):
    lengths = [*range(12), *range(50, 1500, 50), 30, 90, 170, 3000]
    found = [sizes.scaled(net, net.constant(n), scale, up).constant.item() for n in lengths]
    assert found == [(math.ceil if up else math.floor)(n * scale) for n in lengths]


def test_long_to_int_narrows_but_never_wraps_a_constant(net):
    net.long_to_int = True
    assert (net.constant(torch.tensor([5])) + given(net, torch.int32, 1)).dtype == torch.int32
    assert given(net, torch.float32, -1).size(0).dtype == torch.int32
    with pytest.raises(EngineError, match="does not fit in int32"):
        net.constant(torch.tensor([2**40]))
