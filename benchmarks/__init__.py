"""The measurements behind the documentation, and the models that they and the tests share."""

import os

# Asking the CUDA runtime whether there is a GPU would make it unusable in forked workers.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
