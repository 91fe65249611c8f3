"""The kernels that choose a token, on a GPU and else in Triton's interpreter."""

import pytest
import torch

from tests.engines.triton.conftest import runnable  # noqa: F401

pytest.importorskip("triton")
pytest.importorskip("transformers")

from porosx.frontends.generation import argmax
from porosx.frontends.generation.sampling import State


@pytest.mark.usefixtures("runnable")
@pytest.mark.parametrize("padding", [False, True])
def test_they_choose_as_argmax_does_and_count_on(device, padding):
    with torch.device(device):
        scores, overwrite = -torch.rand(7, 2500) - 1, torch.full((2500,), torch.nan)
        scores[1, [1030, 2499]], scores[2], scores[3, 5], scores[3, 2000] = 3.0, -torch.inf, -0.0, 0.0
        scores[4, 9], scores[4, [1500, 2100]], scores[5, 77], overwrite[77] = (
            torch.inf,
            -torch.nan,
            9,
            -torch.inf,
        )
        state = State(scores, torch.zeros(7, 1).long(), torch.zeros(7, 9).long(), torch.arange(11) + 3)
        done, is_end, best = torch.arange(7) == 6, torch.arange(2500) == 1030, torch.empty(7, 3).long()
        ends = (done, is_end, torch.tensor(-4)) if padding else (done, None, None)
    work = argmax.launches(state, scores, overwrite, best, ends)
    if device == "cuda":
        argmax.run(work, scores.device)
    for one in work if device == "cpu" else ():
        is_mask = lambda arg: getattr(arg, "dtype", None) == torch.bool  # noqa: E731
        one.kernel[(one.programs,)](*(arg.view(torch.uint8) if is_mask(arg) else arg for arg in one.args))
    expected = torch.where(overwrite.isnan(), scores, overwrite).argmax(1).tolist()
    assert expected[1:5] == [1030, 0, 5, 1500] and expected[5] != 77
    expected[6] = -4 if padding else expected[6]
    assert state.tokens[:, 0].tolist() == state.sequences[:, 5].tolist() == state.sequences.sum(1).tolist()
    assert state.tokens[:, 0].tolist() == expected and state.counters.tolist() == list(range(4, 15))
    assert done.nonzero().flatten().tolist() == ([1, 6] if padding else [6])
