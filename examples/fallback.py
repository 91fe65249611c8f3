"""A model with an op that no engine has: see the partition, then run it."""

import argparse

import torch
from common import DEVICE
from torch import nn

import porosx


class Whitened(nn.Module):
    """Decorrelates its features with a Cholesky factorisation, which TensorRT lacks."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)
        )
        self.head = nn.Sequential(nn.Conv1d(16, 32, 1), nn.ReLU(), nn.Conv1d(32, 10, 1))
        self.register_buffer("ridge", 0.01 * torch.eye(16))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.features(image).flatten(2)
        covariance = x @ x.transpose(1, 2) / x.size(2) + self.ridge
        x = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), x, upper=False)
        return self.head(x).mean(2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default=DEVICE)
parser.add_argument("--save", metavar="PATH", help="also write the report, such as to report.html")
args = parser.parse_args()

model = Whitened().to(args.device).eval()
example = torch.randn(4, 3, 32, 32, device=args.device)

compiled = porosx.compile(model, [example])
report = compiled.profile(example)
print(report)
if args.save:
    report.save(args.save)

x = torch.randn_like(example)
with torch.no_grad():
    expected = model(x)
print(f"\nrelative error {(compiled(x) - expected).norm() / expected.norm():.1e}")
