"""The element types that torch and ONNX share."""

import torch
from onnx_ir import DataType

ONNX_TYPES = {
    torch.bool: DataType.BOOL,
    torch.uint8: DataType.UINT8,
    torch.int8: DataType.INT8,
    torch.int16: DataType.INT16,
    torch.int32: DataType.INT32,
    torch.int64: DataType.INT64,
    torch.float16: DataType.FLOAT16,
    torch.bfloat16: DataType.BFLOAT16,
    torch.float32: DataType.FLOAT,
    torch.float64: DataType.DOUBLE,
}
TORCH_TYPES: dict[int, torch.dtype] = {onnx: dtype for dtype, onnx in ONNX_TYPES.items()}
