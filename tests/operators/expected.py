"""The samples that are known not to run in TensorRT, and why. Any other that does not is a failure."""

DECLINED = {}
"""Words from the reason, and the rows that have samples which are declined with it."""

WRONG = {
    "wrong_deconvolution": "TensorRT-RTX 1.4 runs it and is wrong, which verification finds",
}
