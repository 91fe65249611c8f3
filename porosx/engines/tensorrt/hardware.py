"""What TensorRT and TensorRT-RTX lack on a card, from NVIDIA's support matrices. None of it needs a GPU."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from porosx.cuda.hardware import Capability

TURING = (7, 5)
_LISTED_FOR_RTX = {TURING, (8, 6), (8, 9), (12, 0)}
_LAYER_TYPES = {"FLOAT": torch.float32, "BF16": torch.bfloat16}


def card_reason(card: Capability) -> str | None:
    """Why neither library runs on a card."""
    if card < TURING:
        return f"TensorRT needs compute capability 7.5 or later, and this GPU has {card[0]}.{card[1]}"
    return None


def is_doubtful(card: Capability, *, rtx: bool, version: str) -> bool:
    """Whether only a trial can tell if the library runs on a card. RTX 1.4 runs on Hopper, unlisted."""
    return rtx and card not in _LISTED_FOR_RTX and not (card == (9, 0) and version.startswith("1.4."))


def op_reason(
    card: Capability | None,
    dtypes: Collection[torch.dtype | None],
    *,
    rtx: bool,
    gemm: bool = False,
    conv3d: bool = False,
) -> str | None:
    """Why a card cannot run an op on these types. TensorRT-RTX would crash, or return zeros."""
    if card != TURING:
        return None
    if torch.bfloat16 in dtypes:
        return "Turing GPUs have no bfloat16; use float16"
    if rtx and conv3d:
        return "TensorRT-RTX has no 3-D convolution on Turing GPUs; TensorRT has"
    if rtx and gemm and torch.float32 in dtypes:
        return "TensorRT-RTX has no float32 matrix product on Turing GPUs; set use_fp16, or use TensorRT"
    return None


def network_reason(card: Capability | None, definition: Any, *, rtx: bool) -> str | None:
    """`op_reason` for a network's layers, which may come from an ONNX file or be wider than their op."""
    for layer in map(definition.get_layer, range(definition.num_layers if card == TURING else 0)):
        results, kind = [layer.get_output(index) for index in range(layer.num_outputs)], layer.type.name
        if reason := op_reason(
            card,
            [_LAYER_TYPES.get(result.dtype.name) for result in results],
            rtx=rtx,
            gemm=kind in ("MATRIX_MULTIPLY", "EINSUM", "ATTENTION_OUTPUT"),
            conv3d=kind == "CONVOLUTION" and results[0].shape.__len__() == 5,
        ):
            return reason
    return None
