import pytest
import torch


@pytest.fixture
def runnable(device, monkeypatch):
    """Kernels run on a GPU, and else in Triton's interpreter, with few tiles to choose from."""
    triton = pytest.importorskip("triton")
    from porosx.engines.triton import tuning
    from porosx.engines.triton.kernels import tiles

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    if device == "cpu" and triton.__version__.startswith("3.6."):
        pytest.skip("this Triton's interpreter fails with current NumPy")
    monkeypatch.setattr(tuning, "_rankings", {})
    monkeypatch.setattr(tiles, "MAX_CANDIDATES", 2)
