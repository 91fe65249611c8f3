"""A grasp-detection network: an RGB-D image in, four maps of the same size out."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


def block(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


class GraspNet(nn.Module):
    """For each pixel: a grasp's quality, the cosine and sine of its angle, and the gripper's opening."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            block(nn.Conv2d(4, channels, 9, padding=4)),
            block(nn.Conv2d(channels, 2 * channels, 4, stride=2, padding=1)),
            block(nn.Conv2d(2 * channels, 4 * channels, 4, stride=2, padding=1)),
        )
        self.residuals = nn.Sequential(*(Residual(4 * channels) for _ in range(5)))
        self.decoder = nn.Sequential(
            block(nn.ConvTranspose2d(4 * channels, 2 * channels, 4, stride=2, padding=1, output_padding=1)),
            block(nn.ConvTranspose2d(2 * channels, channels, 4, stride=2, padding=2, output_padding=1)),
            nn.ConvTranspose2d(channels, channels, 9, padding=4),
        )
        self.quality = nn.Conv2d(channels, 1, 2)
        self.cosine = nn.Conv2d(channels, 1, 2)
        self.sine = nn.Conv2d(channels, 1, 2)
        self.width = nn.Conv2d(channels, 1, 2)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        x = self.decoder(self.residuals(self.encoder(image)))
        return self.quality(x), self.cosine(x), self.sine(x), self.width(x)
