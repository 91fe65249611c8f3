import pytest

from porosx.lowering.quantization import search, speed


@pytest.fixture(autouse=True)
def timings(monkeypatch):
    """What the search is told that a layer, and a whole model, takes before and after. No test is timed."""
    seconds = {"layer": [2.0, 1.0], "model": [2.0, 1.0]}
    monkeypatch.setattr(speed, "race", lambda *given: seconds["layer"])
    monkeypatch.setattr(search, "race", lambda *given: seconds["model"])
    return seconds
