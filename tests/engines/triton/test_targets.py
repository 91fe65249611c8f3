"""Every kernel compiles for each GPU from Ampere on, and some tile of it fits. This needs no GPU."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from porosx.ir.quantization import CONV, FAKE_QUANTIZE, LINEAR, Rounding
from tests.engines.triton.programs import PROGRAMS
from tests.support.graphs import graph_of

pytest.importorskip("triton")

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
EVERY_KERNEL = [
    "squeeze-excite",
    "depthwise",
    "rope",
    "group norm",
    "bilinear",
    "embedding",
    "sliding window",
]
MASKED = [
    (F.scaled_dot_product_attention, [(1, 2, 512, size)] * 3 + [(1, 1, 512, 512)], []) for size in (80, 256)
]
LARGE = [
    (lambda x, w: F.gelu(F.linear(x, w)) + x, [(4096, 1024)], [(1024, 1024)]),
    (lambda x, w: F.conv2d(x, w, padding=1).relu() + x, [(4, 256, 64, 64)], [(256, 256, 3, 3)]),
]


def in_8_bits(format, x, *held):
    rounding = Rounding(format, "static", 0.1, 128)
    x = F.max_pool2d(FAKE_QUANTIZE(x, *rounding), 3, 1, 1)
    y = CONV(x, *held[:3], *rounding, [1, 1], [1, 1], [1, 1], 1).permute(0, 2, 3, 1)
    return LINEAR(y, *held[3:], *rounding)


def compile_for(capability):
    from porosx.engines.triton import fusion, tuning
    from porosx.engines.triton.compiler import KernelCompiler
    from porosx.engines.triton.plan import Target
    from tests.engines.triton.test_decoding import cross_attention
    from tests.engines.triton.test_dynamic import encoder, ids, mask
    from tests.engines.triton.test_padding import CONSTANTS, mean_pooled
    from tests.engines.triton.test_quantized import weights

    def made(given):
        return given if isinstance(given, torch.Tensor) else torch.ones(given, dtype=torch.half)

    target = Target(capability, 100, SHARED_BYTES[capability])
    compiler = KernelCompiler(target)
    # Within a generation the cards differ only in their shared memory, which the small kernels hardly use.
    small = [PROGRAMS[name][:3] for name in EVERY_KERNEL] if capability % 10 == 0 else []
    graphs = [
        graph_of(function, *map(made, inputs), constants=list(map(made, constants)))
        for function, inputs, constants in [*small, *MASKED, *LARGE]
    ]
    if small:
        ranges = {index: {0: (1, 4), 1: (4, 64)} for index in range(2)}
        constants = list(map(made, [(9, 16), (64, 16), (48, 16)]))
        graphs.append(graph_of(encoder, ids(2, 9), mask(2, 9), constants=constants, ranges=ranges))
    if capability == 90:
        shapes = [(1, 24), (1, 4, 70, 8), (1, 4, 70, 8), (1, 4, 1, 70), (24,), (32, 24), (32,)]
        inputs, constants = ([made(shape) for shape in some] for some in (shapes[:4], shapes[4:]))
        graphs.append(graph_of(cross_attention, *inputs, constants=constants))
        constants = list(map(made, CONSTANTS))
        graphs.append(graph_of(mean_pooled, made((2, 9, 16)), mask(2, 9), constants=constants, ranges=ranges))
    for format in {80: ["int8"], 89: ["fp8"], 90: ["int8", "fp8"]}.get(capability, []):
        held = [*weights((128, 128, 3, 3), "cpu", format), *weights((256, 128), "cpu", format)]
        graphs.append(graph_of(partial(in_8_bits, format), made((4, 128, 64, 64)), constants=held))
    for graph in graphs:
        plan = tuning.build(fusion.fuse(graph), target, torch.device("cpu"), compiler)
        assert " 0 are library calls that measured faster, and 0 are" in plan.summary, plan.summary
        assert all(one.cubin.startswith(b"\x7fELF") for one in plan.kernels)
        assert all(one.shared_bytes <= target.shared_bytes for one in plan.kernels)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engines.triton.test_targets", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    compile_for(int(sys.argv[1]))
