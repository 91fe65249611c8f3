import pytest
import torch

from porosx import ir
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.engine import TensorRTEngine
from porosx.options import PorosOptions

needs_tensorrt = pytest.mark.skipif(
    not any(map(library._is_installed, library.FLAVOURS)), reason="TensorRT is not installed"
)


def engine_for(device="cpu", **options):
    return TensorRTEngine(PorosOptions(**options), torch.device(device))


def reasons(graph, device="cpu", **options):
    """Why each op that the engine declines is declined."""
    engine = engine_for(device, **options)
    ops = [node for node in ir.calls(graph) if not ir.is_scalar(node) and not ir.is_getitem(node)]
    return [f"{node.target}: {reason}" for node in ops if (reason := engine.supports(node))]


def build(graph, device="cpu", **options):
    """The plan of a graph whose every op the engine accepts."""
    graph.graph.eliminate_dead_code()
    assert reasons(graph, device, **options) == []
    return engine_for(device, **options).build(graph)
