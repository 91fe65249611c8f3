"""Whether a runtime's integer sums are exact here.

An x86 processor without VNNI adds two products of an unsigned and a signed byte in 16 bits, which saturate.
A runtime may also be told to leave VNNI alone, so this asks the runtime and not the processor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from porosx.ir.quantization import PAIR_TOP, pair_sums

SAFE_WEIGHT = 64
"""No sum saturates with weights up to this."""
_WIDTH, _CHANNELS = 64, 16


def pairs_fit(weights: Sequence[torch.Tensor]) -> bool:
    """Whether a segment's constants are known, and ONNX Runtime's sums cannot saturate with any of them."""
    layers = (one for one in weights if one.dtype == torch.int8 and one.ndim > 1 and one.numel())
    return bool(weights) and all(int(pair_sums(one.short()).abs().max()) <= PAIR_TOP for one in layers)


def saturates(run: Callable[[bytes, np.ndarray], np.ndarray]) -> bool:
    """`run` gives an ONNX model's result for its input `x`."""
    import onnx.parser  # Slow to import.

    weights = ", ".join(["127"] * _WIDTH * _CHANNELS)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        sums (float[8, {_WIDTH}] x) => (float[8, {_CHANNELS}] y)
        <float step = {{1}}, uint8 zero = {{0}}, int8 middle = {{0}},
         int8[{_WIDTH}, {_CHANNELS}] w = {{{weights}}}>
        {{
            bytes = QuantizeLinear(x, step, zero)
            rounded = DequantizeLinear(bytes, step, zero)
            wide = DequantizeLinear(w, step, middle)
            y = MatMul(rounded, wide)
        }}""")
    sums = run(model.SerializeToString(), np.full((8, _WIDTH), 255, np.float32))
    return bool((sums != 255 * 127 * _WIDTH).any())
