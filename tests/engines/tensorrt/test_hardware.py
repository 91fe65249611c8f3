"""What other cards and drivers lack. These are functions of version numbers, so they need no GPU."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.cli import doctor
from porosx.cuda import driver
from porosx.cuda.hardware import graph_limit, has_tf32
from porosx.engines.tensorrt import hardware, library, support
from porosx.errors import EngineError
from tests.engines.tensorrt.tools import needs_tensorrt
from tests.support.graphs import graph_of

OPS = {
    "matmul": (lambda x: x @ x, (4, 4), torch.float32, "float32 matrix product"),
    "linear": (lambda x: F.linear(x, x), (4, 4), torch.float32, "float32 matrix product"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (1, 1, 4, 8), torch.float32, "float32"),
    "conv3d": (lambda x: F.conv3d(x, x), (1, 1, 2, 2, 2), torch.float16, "3-D convolution"),
    "bfloat16": (torch.relu, (4,), torch.bfloat16, "bfloat16"),
    "from bfloat16": (lambda x: x.float(), (4,), torch.bfloat16, "bfloat16"),
    "half matmul": (lambda x: x @ x, (4, 4), torch.float16, None),
    "conv2d": (lambda x: F.conv2d(x, x), (1, 1, 2, 2), torch.float32, None),
    "transposed": (lambda x: F.conv_transpose3d(x, x), (1, 1, 2, 2, 2), torch.float16, None),
}


@pytest.mark.parametrize("name", OPS)
def test_turing_declines_what_it_lacks_and_later_cards_do_not(name):
    function, shape, dtype, lacks = OPS[name]
    *_, node = ir.calls(graph_of(function, torch.ones(shape, dtype=dtype)))
    reason = support.card_reason(node, (7, 5), rtx=True)
    assert lacks in reason if lacks else reason is None
    assert bool(support.card_reason(node, (7, 5), rtx=False)) == (dtype == torch.bfloat16)
    assert not any(support.card_reason(node, card, rtx=True) for card in [(8, 0), (8, 6), (9, 0), (12, 0)])


@needs_tensorrt
def test_a_network_is_judged_by_its_layers():
    trt = library.load()
    builder = trt.Builder(library.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    x = network.add_input("x", trt.float32, (4, 4))
    network.add_activation(x, trt.ActivationType.RELU)
    assert hardware.network_reason((7, 5), network, rtx=True) is None
    network.add_matrix_multiply(x, trt.MatrixOperation.NONE, x, trt.MatrixOperation.NONE)
    assert "float32 matrix product" in hardware.network_reason((7, 5), network, rtx=True)
    assert hardware.network_reason((8, 6), network, rtx=True) is None


def test_which_cards_are_refused_and_which_get_a_trial():
    cards = [(7, 0), (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)]
    assert [card for card in cards if hardware.card_reason(card)] == [(7, 0)]
    assert [card for card in cards if not has_tf32(card)] == [(7, 0), (7, 5)]
    doubtful = [card for card in cards[1:] if hardware.is_doubtful(card, rtx=True, version="1.4.0.76")]
    assert doubtful == [(8, 0), (10, 0)]
    assert hardware.is_doubtful((9, 0), rtx=True, version="1.5.0.1")
    assert not hardware.is_doubtful((10, 0), rtx=False, version="10.16.0")


def test_a_library_without_a_call_gives_an_engine_error():
    with pytest.raises(EngineError, match=r"lacks cuGraphGetEdges_v2; update it"):
        driver.entry_point(ctypes.pythonapi, "cuGraphGetEdges_v2")


def test_doctor_names_an_unsupported_card_or_driver():
    assert doctor.card_notes((7, 0))[0].startswith("unsupported: TensorRT needs compute capability 7.5")
    assert "bfloat16" in doctor.card_notes((7, 5))[0]
    assert doctor.card_notes((8, 9)) == []
    assert "this PyTorch needs one for CUDA 13.0 (release 580)" in doctor.describe_driver((12, 8), "13.0")
    assert doctor.describe_driver((12, 2), "12.8") == f"too old: {graph_limit((12, 2))}"
    assert doctor.describe_driver((12, 3), "12.8") == "for CUDA 12.3"
