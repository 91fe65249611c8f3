"""The samples that are known not to run in TensorRT, and why. Any other that does not is a failure."""

DECLINED = {
    "raises integers exactly only": "pow",
    "updates its running statistics": "batch_norm instance_norm",
    "no converter for aten::linspace": "linspace",
    "no converter for aten::one_hot": "one_hot one_hots",
    "its channels or its kernel have a dynamic size": "inner_spellings",
    "with both a stride and a dilation": "conv_transpose3d",
    "wrong at some sizes": "conv_transpose3d volume_deconvolutions inner_spellings",
    "orders at most": "argsort msort sort",
    # Its start is a tensor, so that it reads a value on the host.
    "torch cannot trace it": "narrow",
}
"""Words from the reason, and the rows that have samples which are declined with it."""

WRONG = {
    "volume_deconvolutions": "TensorRT-RTX 1.4 is wrong on the larger ones, which verification finds",
}

ONLY_ON_GPU = {"aten._scaled_dot_product_efficient_attention"}
"""Converters of ops that PyTorch cannot run on a CPU."""

NOT_IN_ONNX = {
    "loses precision": "erfc expm1 log1p logaddexp",
    "wrong for some values": "atan2 xlogy isclose",
    "has no form": "fmax fmin hypot median",
    "through floats": "prod",
}
HARD_DECLINED = {
    "onnxruntime": NOT_IN_ONNX | {"no CPU kernel for it on uint8": "neg __lshift__ __rshift__"},
    "openvino": {
        **NOT_IN_ONNX,
        "has no form": "fmax fmin hypot median cummax adaptive_max_pool2d",
        "not exact": "floor_divide remainder fmod div",
        "set long_to_int": "add sub mul neg to",
        "through float32": ...,
        "saturate": ...,
    },
    "tensorrt": {"does not compute in": "to _to_copy"},
}
"""For the table of hard values: by engine, words from the reason and the ops, or `...` for any op."""


def not_finite(wanted):
    return ~wanted.isfinite()


HARD_LIMITS = {
    "tensorrt": {
        "relu, relu6, hardtanh, hardsigmoid": not_finite,
        "max_pool1d, max_pool2d, max_pool indices, adaptive_max_pool2d": not_finite,
    },
}
"""By engine, rows of that table and the results that may differ. The README's limits list each."""
