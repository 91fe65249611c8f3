"""A padded batch is packed only where no output can tell."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from porosx.engines.triton.kernels import gemm, tiles
from porosx.engines.triton.recorder import Recorder
from tests.engines.triton.harness import HOPPER
from tests.engines.triton.test_dynamic import check, mask

pytestmark = pytest.mark.usefixtures("runnable")
TOKENS = {"ranges": {"n": (1, 4), "t": (1, 80)}, "calls": [[2, 21], [1, 1], [4, 10], [3, 70]]}
CONSTANTS = [(80, 16), (48, 16), (16, 16)]


def layer(x, seen, positions, qkv, mlp, causal=False):
    n, t, _ = x.shape
    q, k, v = F.linear(x, qkv).view(n, t, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
    mixed = F.scaled_dot_product_attention(q * positions[:t, :8], k, v, seen, is_causal=causal)
    x = F.layer_norm(x + mixed.transpose(1, 2).reshape(n, t, 16), [16])
    return x + F.gelu(F.linear(x, mlp))


def keys(mask):
    return mask.bool()[:, None, None]


def mean_pooled(x, mask, *weights):
    return (layer(x, keys(mask), *weights) * mask[..., None].to(x.dtype)).sum(1)


PACKED = {
    "mean": mean_pooled,
    "filled": lambda x, m, *w: layer(x, keys(m), *w).masked_fill(m[..., None] == 0, 0.5),
    "first token": lambda x, m, *w: layer(x, keys(m), *w).select(1, 0) + 1,
    "causal": lambda x, m, *w: layer(x, None, *w, causal=True) * m[..., None],
    "two masks": lambda x, m, *w: layer(x, keys(m), *w) * m.roll(2, 1)[..., None],
}
WHOLE = {
    "every token": lambda x, m, *w: layer(x, keys(m), *w),
    "last token": lambda x, m, *w: layer(x, keys(m), *w).select(1, -1) + 1,
    "unmasked attention": lambda x, m, *w: layer(x, None, *w) * m[..., None],
    "a plain mean too": lambda x, m, *w: ((y := layer(x, keys(m), *w)) * m[..., None], y.mean(1)),
    "later tokens": lambda x, m, *w: layer(x, keys(m), *w).roll(-1, 1) * m[..., None],
}


@pytest.mark.parametrize("name", PACKED | WHOLE)
def test_packing_changes_no_result(device, name):
    function = (PACKED | WHOLE)[name]
    sizes = TOKENS if name in ("mean", "causal") else TOKENS | {"calls": [[4, 10]]}
    names, plan, _ = check(
        device, function, [("n", "t", 16), mask], CONSTANTS, **sizes, target=HOPPER, tolerance=3e-3
    )
    assert ("Starts" in names) == (name in PACKED) and not plan.unfused


def test_split_k_adds_up_the_packed_rows(device, monkeypatch):
    monkeypatch.setattr(gemm, "_LIBRARY_FROM", 0)
    monkeypatch.setattr(Recorder, "_fastest", lambda self, problem, offered, run: offered[-1])
    split = tiles.SplitK(tiles._SPLIT_TILES[1], 2)
    monkeypatch.setattr(tiles, "with_split_k", lambda others, *problem: [*others[:1], split])
    names, plan, _ = check(device, mean_pooled, [("n", "t", 16), mask], CONSTANTS, **TOKENS, tolerance=3e-3)
    assert "Starts" in names
    assert any(list(getattr(one, "shape", ()))[1:] == [2, 48] for step in plan.steps for one in step.args)


def test_the_padding_is_never_read(device):
    _, _, session = check(device, mean_pooled, [("n", "t", 16), mask], CONSTANTS, TOKENS["ranges"], [[2, 9]])
    x, lengths = torch.randn(3, 12, 16, device=device).half(), torch.tensor([[12], [1], [5]], device=device)
    kept = torch.arange(12, device=device) < lengths
    poisoned = x.masked_fill(~kept[..., None], torch.nan)
    assert torch.equal(session([poisoned, kept.long()])[0], session([x, kept.long()])[0])
