import itertools

import torch
from torch import nn

from porosx import ir
from porosx.engines.onnx import plans
from tests.support.small import compiled


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.inner, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8 * 16, 10)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.inner(x) + x).relu().flatten(1))


def mlp(*widths):
    widths = widths or (32, 32, 16)
    layers = (one for pair in itertools.pairwise(widths) for one in (nn.ReLU(), nn.Linear(*pair)))
    return nn.Sequential(*list(layers)[1:]).eval().requires_grad_(False)


def batches(count=8, shape=(4, 32)):
    return [torch.randn(shape) for _ in range(count)]


def quantized(model, data, **options):
    return compiled(model, data[0], **{"quantize": "int8", "calibration": data, "cache_dir": None, **options})


def formats(module):
    return [layer.format for layer in module.report.quantization]


def error(got, expected):
    return float(((got - expected).norm() / expected.norm()).detach())


def fused_ops(module, folder):
    """The ops that ONNX Runtime runs, once it has fused the plan."""
    import onnx
    import onnxruntime

    (part,) = module._compiled.programs[-1].parts
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(
        plans.with_values(part.plan, plans.by_name(ir.constants(part.graph))), settings
    )
    return [node.op_type for node in onnx.load(folder / "fused.onnx").graph.node]
