"""The samples that are known not to run in TensorRT, and why. Any other that does not is a failure."""

DECLINED = {
    "raises integers exactly only": "pow",
    "updates its running statistics": "batch_norm instance_norm",
    "orders at most": "argsort sort",
    # Its decomposition is a sort of more elements than TensorRT orders.
    "no converter for aten::msort": "msort",
    # Its start is a tensor, so that it reads a value on the host.
    "torch cannot trace it": "narrow",
}
"""Words from the reason, and the rows that have samples which are declined with it."""

WRONG = {
    "wrong_deconvolution": "TensorRT-RTX 1.4 runs it and is wrong, which verification finds",
}
