import os
import tempfile

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import pytest
import torch

if not torch.cuda.is_available():  # Triton then runs its kernels in NumPy.
    os.environ.setdefault("TRITON_INTERPRET", "1")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and there is none"))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="measures the whole GPU; run it without -n"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Every test starts from the same seed and an empty engine cache."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("POROSX_CACHE_DIR", folder)
        yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except (
            RuntimeError
        ):  # The context is lost, and would fail every later test. xdist starts another worker.
            os._exit(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
