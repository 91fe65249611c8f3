"""Models that resize an image by a factor that they compute from its sides."""

import itertools

import torch
from torch import nn

from tests.support.scripts import Captured


class Resizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(4, 2)

    def forward(self, x):
        sides = torch.tensor(x.shape[-2:])
        scale = float(torch.min(16.0 / sides.min(), 32.0 / sides.max()))
        y = self.conv(nn.functional.interpolate(x, scale_factor=scale, recompute_scale_factor=True))
        rows = y.flatten(2).transpose(1, 2)
        counts = [level.shape[1] for level in [rows]]  # A list that is made empty, and then filled.
        if bool(rows.mean() > 100):
            rows = rows - 1
        # There are most rows at an aspect ratio of two, which is at no corner of the range.
        return self.head(rows) / counts[0]


def test_every_aspect_ratio_reaches_the_regions(device):
    def image(*sides):
        return (torch.rand(1, 3, *sides, device=device),)

    captured = Captured(Resizing().to(device), image(10, 10), image(60, 60), image(50, 60))
    shapes = list(itertools.product(range(10, 61, 10), [10, 13, 20, 29, 47, 60]))
    for sides in shapes:
        captured.check(image(*sides), atol=1e-2, rtol=1e-2)
    assert not captured.misses
    assert list(captured.hits.values()) == [len(shapes)] * 2
    assert len(captured.traces) == 2  # Neither region has a size built in.
