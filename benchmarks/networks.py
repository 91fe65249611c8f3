"""Kinds of network that neither torchvision, timm nor transformers ships."""

import math

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn


def _conv3d(
    inputs: int, outputs: int, kernel: int = 1, stride: int | tuple[int, int, int] = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv3d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm3d(outputs))


def _video_head(channels: int, width: int) -> list[nn.Module]:
    return [_conv3d(channels, width), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, 600)]


class ShuffleUnit3d(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        half = outputs // 2
        self.splits = stride == 1
        self.left: nn.Module = nn.Identity()
        if not self.splits:
            self.left = nn.Sequential(
                _conv3d(inputs, inputs, 3, stride, groups=inputs), _conv3d(inputs, half), nn.ReLU(True)
            )
        self.right = nn.Sequential(
            _conv3d(half if self.splits else inputs, half),
            nn.ReLU(True),
            _conv3d(half, half, 3, stride, groups=half),
            _conv3d(half, half),
            nn.ReLU(True),
        )

    def forward(self, x: Tensor) -> Tensor:
        left, right = x, x
        if self.splits:
            left, right = x[:, : x.size(1) // 2], x[:, x.size(1) // 2 :]
        y = torch.cat([self.left(left), self.right(right)], 1)
        n, c, t, h, w = y.shape
        return y.view(n, 2, c // 2, t, h, w).permute(0, 2, 1, 3, 4, 5).contiguous().view(n, c, t, h, w)


def shufflenet_v2_3d() -> nn.Module:
    layers: list[nn.Module] = [_conv3d(3, 24, 3, (1, 2, 2)), nn.ReLU(True), nn.MaxPool3d(3, 2, 1)]
    channels = 24
    for width, repeats in [(116, 4), (232, 8), (464, 4)]:
        for index in range(repeats):
            layers.append(ShuffleUnit3d(channels, width, 1 if index else 2))
            channels = width
    return nn.Sequential(*layers, *_video_head(channels, 1024))


class InvertedResidual3d(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        expand = [_conv3d(inputs, hidden), nn.ReLU6(True)] if expansion > 1 else []
        self.residual = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *expand, _conv3d(hidden, hidden, 3, stride, hidden), nn.ReLU6(True), _conv3d(hidden, outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.residual else self.body(x)


def mobilenet_v2_3d() -> nn.Module:
    layers: list[nn.Module] = [_conv3d(3, 32, 3, (1, 2, 2)), nn.ReLU6(True), InvertedResidual3d(32, 16, 1, 1)]
    channels = 16
    for width, repeats, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for index in range(repeats):
            layers.append(InvertedResidual3d(channels, width, 1 if index else stride, 6))
            channels = width
    return nn.Sequential(*layers, *_video_head(channels, 1280))


def _conv2d(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU(True))


class CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.split = _conv2d(inputs, outputs)
        self.body = nn.Sequential(_conv2d(half, half, 3), _conv2d(half, half, 3))
        self.merge = _conv2d(3 * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept, worked = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([kept, worked, worked + self.body(worked)], 1))


class Yolo(nn.Module):
    """A three-scale detector that decodes its boxes in place, as the YOLO family does."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv2d(12, 32, 3), _conv2d(32, 64, 3, 2), CrossStage(64, 64))
        self.stages = nn.ModuleList(
            nn.Sequential(_conv2d(width, 2 * width, 3, 2), CrossStage(2 * width, 2 * width))
            for width in (64, 128, 256)
        )
        self.pyramid = _conv2d(3 * 512, 512)
        self.necks = nn.ModuleList([CrossStage(512 + 256, 256), CrossStage(256 + 128, 128)])
        self.heads = nn.ModuleList(nn.Conv2d(width, 3 * (classes + 5), 1) for width in (512, 256, 128))
        self.anchors = nn.Buffer(torch.tensor([[1.2, 1.6], [2.0, 3.8], [4.1, 2.9]]).view(1, 3, 1, 1, 2))

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(torch.cat([image[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        pooled = F.max_pool2d(x, 5, 1, 2)
        levels = [self.pyramid(torch.cat([x, pooled, F.max_pool2d(pooled, 5, 1, 2)], 1))]
        for neck, skip in zip(self.necks, features[1::-1], strict=True):
            levels.append(neck(torch.cat([F.interpolate(levels[-1], scale_factor=2.0), skip], 1)))
        scales = zip(self.heads, levels, (32, 16, 8), strict=True)
        return torch.cat([self.decode(head(level), stride) for head, level, stride in scales], 1)

    def decode(self, raw: Tensor, stride: int) -> Tensor:
        n, _, h, w = raw.shape
        y = raw.view(n, 3, -1, h, w).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        rows, columns = torch.meshgrid(
            torch.arange(h, device=raw.device), torch.arange(w, device=raw.device), indexing="ij"
        )
        # Boxes are shares of the image, so that they do not drown the scores in a relative error.
        y[..., :2] = (y[..., :2] * 2 - 0.5 + torch.stack([columns, rows], 2)) / w
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors * (stride / 320)
        return y.view(n, 3 * h * w, -1)


class DenoisingBlock(nn.Module):
    """A residual block that is told the time step, then attends to the prompt."""

    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))
        self.second = nn.Sequential(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, 1, 1))
        self.time = nn.Linear(condition, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1)
        self.norm = nn.LayerNorm(outputs)
        self.query = nn.Linear(outputs, outputs)
        self.key_value = nn.Linear(condition, 2 * outputs)

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        query = self.query(self.norm(x.flatten(2).transpose(1, 2)))
        heads = [
            t.unflatten(2, (4, -1)).transpose(1, 2) for t in (query, *self.key_value(prompt).chunk(2, 2))
        ]
        return x + F.scaled_dot_product_attention(*heads).transpose(2, 3).reshape(x.shape)


class DiffusionUNet(nn.Module):
    def __init__(self, width: int = 64, condition: int = 128) -> None:
        super().__init__()
        self.frequencies = condition // 2
        self.time = nn.Sequential(nn.Linear(condition, condition), nn.SiLU())
        self.stem = nn.Conv2d(4, width, 3, 1, 1)
        self.down = DenoisingBlock(width, width, condition)
        self.shrink = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.middle = DenoisingBlock(2 * width, 2 * width, condition)
        self.up = DenoisingBlock(3 * width, width, condition)
        self.head = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 4, 3, 1, 1))

    def forward(self, latent: Tensor, step: Tensor, prompt: Tensor) -> Tensor:
        exponents = torch.arange(self.frequencies, device=step.device) / self.frequencies
        angles = step[:, None].float() * torch.exp(-math.log(10_000) * exponents)
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1).to(latent.dtype))
        skip = self.down(self.stem(latent), time, prompt)
        x = F.interpolate(self.middle(self.shrink(skip), time, prompt), size=skip.shape[2:])
        return self.head(self.up(torch.cat([x, skip], 1), time, prompt))


class LstmTagger(nn.Module):
    def __init__(self, words: int = 10_000, width: int = 128, tags: int = 17) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(2 * width, tags)

    def forward(self, words: Tensor) -> Tensor:
        return self.tags(self.lstm(self.embedding(words))[0]).log_softmax(-1)


class Deformable(nn.Module):
    """A deformable convolution, which TensorRT does not have."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(channels, 18, 3, padding=1)
        self.conv = torchvision.ops.DeformConv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x, self.offsets(x))


def deformable_resnet() -> nn.Module:
    model = torchvision.models.resnet18()
    model.layer2.append(Deformable(128))
    return model
