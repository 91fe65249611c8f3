"""Workloads at the sizes that people run, of families other than the classifiers, each a plain nn.Module."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from benchmarks.models import Inputs, Spec, clips, images, spectrograms


def _conv(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            steps = ([_conv(n, after), nn.BatchNorm2d(after), nn.LeakyReLU(0.1)] for n in (before, after))
            return nn.Sequential(*(layer for step in steps for layer in step))

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(block(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False))
        self.head = _conv(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for index, block in enumerate(self.down):
            x = block(F.max_pool2d(x, 2) if index else x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0, mode="bilinear"), skip], 1))
        return self.head(x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.k, self.v = nn.Linear(context or width, width), nn.Linear(context or width, width)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        context = x if context is None else context
        operands = self.q(x), self.k(context), self.v(context)
        q, k, v = (one.unflatten(-1, (self.heads, -1)).transpose(1, 2) for one in operands)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Residual(nn.Module):
    """The block of diffusion models: group norm, SiLU and a convolution, twice."""

    def __init__(self, before: int, after: int, time: int = 0) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, n), nn.SiLU(), _conv(n, after)) for n in (before, after)
        )
        self.time = nn.Linear(time, after) if time else None
        self.skip = nn.Identity() if before == after else _conv(before, after, 1)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        y = self.first(x)
        if self.time is not None:
            y = y + self.time(F.silu(time))[:, :, None, None]
        return self.skip(x) + self.second(y)


class VaeDecoder(nn.Module):
    """Of Stable Diffusion's shape."""

    def __init__(self) -> None:
        super().__init__()
        self.start = nn.Sequential(_conv(4, 512), Residual(512, 512))
        self.norm, self.attention = nn.GroupNorm(32, 512), Attention(512, 1)
        layers: list[nn.Module] = [Residual(512, 512)]
        for before, after in ((512, 512), (512, 512), (512, 256), (256, 128)):
            layers += [Residual(before, after), Residual(after, after), Residual(after, after)]
            layers += [nn.Upsample(scale_factor=2.0), _conv(after, after)] if after > 128 else []
        self.rest = nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), _conv(128, 3))

    def forward(self, z: Tensor) -> Tensor:
        x = self.start(z)
        return self.rest(x + self.attention(self.norm(x).flatten(2).mT).mT.reshape(x.shape))


class SpatialTransformer(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norm, self.norms = nn.GroupNorm(32, width), nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.enter, self.leave = _conv(width, width, 1), _conv(width, width, 1)
        self.own, self.cross = Attention(width, width // 64), Attention(width, width // 64, context)
        self.wide, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        x = self.enter(self.norm(image)).flatten(2).mT
        x = x + self.own(self.norms[0](x))
        x = x + self.cross(self.norms[1](x), text)
        value, gate = self.wide(self.norms[2](x)).chunk(2, -1)
        x = x + self.narrow(value * F.gelu(gate))
        return image + self.leave(x.mT.reshape(image.shape))


def _timesteps(step: Tensor, like: nn.Linear) -> Tensor:
    half = like.in_features // 2
    angles = step[:, None] * torch.exp(torch.arange(half, device=step.device) * (-9.21 / half))
    return torch.cat([angles.cos(), angles.sin()], 1).to(like.weight.dtype)


class LatentUNet(nn.Module):
    """Stable Diffusion 2's widths, with one block for each level."""

    def __init__(self, widths: tuple[int, ...] = (320, 640, 1280), context: int = 1024) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(320, 1280), nn.SiLU(), nn.Linear(1280, 1280))

        def level(before: int, after: int, stride: int) -> nn.Module:
            resize = _conv(after, after, 3, stride) if stride else nn.Identity()
            return nn.ModuleList([Residual(before, after, 1280), SpatialTransformer(after, context), resize])

        self.start = _conv(4, widths[0])
        self.down = nn.ModuleList(map(level, (widths[0], *widths), widths, (2, 2, 0)))
        joined = [a + b for a, b in zip((widths[-1], *widths[::-1]), widths[::-1], strict=False)]
        self.up = nn.ModuleList(map(level, joined, widths[::-1], (1, 1, 0)))
        self.end = nn.Sequential(nn.GroupNorm(32, widths[0]), nn.SiLU(), _conv(widths[0], 4))

    def forward(self, x: Tensor, step: Tensor, text: Tensor) -> Tensor:
        time, x, skips = self.time(_timesteps(step, self.time[0])), self.start(x), []
        for residual, transformer, resize in self.down:
            skips.append(transformer(residual(x, time), text))
            x = resize(skips[-1])
        for residual, transformer, resize in self.up:
            x = transformer(residual(torch.cat([x, skips.pop()], 1), time), text)
            x = resize(F.interpolate(x, scale_factor=2.0)) if skips else x
        return self.end(x)


class DiffusionTransformer(nn.Module):
    """DiT-B/2: each block is shifted, scaled and gated by the time step."""

    def __init__(self, width: int = 768, depth: int = 12, tokens: int = 1024) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(4, width, 2, 2), nn.Parameter(torch.randn(tokens, width))
        self.time, self.head = nn.Linear(256, width), nn.Linear(width, 16)

        def block() -> nn.Module:
            mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
            return nn.ModuleList([nn.Linear(width, 6 * width), Attention(width, width // 64), mlp])

        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, image: Tensor, step: Tensor) -> Tensor:
        x = self.patches(image).flatten(2).mT + self.positions
        time = F.silu(self.time(_timesteps(step, self.time)))
        for modulation, *layers in self.blocks:
            for layer, triple in zip(layers, modulation(time)[:, None].chunk(2, -1), strict=True):
                shift, scale, gate = triple.chunk(3, -1)
                x = x + gate * layer(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        patches = self.head(F.layer_norm(x, x.shape[-1:])).mT.unflatten(2, (image.shape[2] // 2, -1))
        return F.pixel_shuffle(patches, 2)


class DenseBlock(nn.Module):
    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.grow = nn.ModuleList(_conv(width + index * growth, growth) for index in range(4))
        self.last = _conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.grow:
            features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


class SuperResolution(nn.Module):
    """ESRGAN's dense blocks, and 4× by pixel shuffles."""

    def __init__(self, blocks: int = 12) -> None:
        super().__init__()
        self.start, self.body = _conv(3, 64), nn.Sequential(*(DenseBlock() for _ in range(blocks)))
        steps = [layer for _ in range(2) for layer in (_conv(64, 256), nn.PixelShuffle(2), nn.PReLU(64))]
        self.end = nn.Sequential(*steps, _conv(64, 3))

    def forward(self, image: Tensor) -> Tensor:
        x = self.start(image)
        return self.end(x + self.body(x))


def _unit(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(before, after, size, stride), nn.BatchNorm2d(after), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, before: int, after: int, depth: int = 1) -> None:
        super().__init__()
        half = after // 2
        self.enter, self.leave = _unit(before, after), _unit((2 + depth) * half, after)
        pairs = (nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))
        self.blocks = nn.ModuleList(pairs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """Of YOLOv8s's shape, up to the boxes and scores before suppression."""

    def __init__(self) -> None:
        super().__init__()
        stages = ((32, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 1))
        self.stem = _unit(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(a, b, 3, 2), CrossStage(b, b, n)) for a, b, n in stages
        )
        self.squeeze, self.pooled = _unit(512, 256), _unit(1024, 512)
        self.neck = nn.ModuleList(map(CrossStage, (768, 384, 384, 768), (256, 128, 256, 512)))
        self.shrink = nn.ModuleList(_unit(n, n, 3, 2) for n in (128, 256))
        heads = (
            nn.Sequential(_unit(n, 128, 3), _unit(128, 128, 3), _conv(128, 144, 1)) for n in (128, 256, 512)
        )
        self.heads = nn.ModuleList(heads)

    def forward(self, image: Tensor) -> Tensor:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pools = [self.squeeze(maps[4])]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        top = self.pooled(torch.cat(pools, 1))
        middle = self.neck[0](torch.cat([F.interpolate(top, scale_factor=2.0), maps[3]], 1))
        levels = [self.neck[1](torch.cat([F.interpolate(middle, scale_factor=2.0), maps[2]], 1))]
        for neck, shrink, other in zip(self.neck[2:], self.shrink, (middle, top), strict=True):
            levels.append(neck(torch.cat([shrink(levels[-1]), other], 1)))
        found = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        bins, scores = found.split([64, 80], 1)
        steps = torch.arange(16, device=image.device, dtype=image.dtype)[:, None]
        return torch.cat([(bins.unflatten(1, (4, 16)).softmax(2) * steps).sum(2), scores.sigmoid()], 1)


def _transformers(family: str, **settings: Any) -> nn.Module:
    library = importlib.import_module("transformers")
    model = getattr(library, f"{family}Model")(getattr(library, f"{family}Config")(**settings))
    return model.encoder if family == "Whisper" else model


def _tokens(batch: int = 1, length: int = 2048) -> Inputs:
    return (torch.randint(1, 30_000, (min(batch, 2), length)),)


def _latents(batch: int = 1, text: bool = False) -> Inputs:
    prompt = (torch.randn(batch, 77, 1024),) if text else ()
    return *images(batch, 64, channels=4), torch.randint(1000, (batch,)), *prompt


def _spec(construct: Any, inputs: Any, rescale: bool = False) -> Spec:
    return Spec("workload", construct, inputs, "module", rescale)


_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "num_key_value_heads": 8}
_WHISPER = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
_DEEPLAB = partial(torchvision.models.segmentation.deeplabv3_resnet50, weights_backbone=None)

WORKLOADS: dict[str, tuple[Spec, int]] = {
    "unet": (_spec(UNet, partial(images, size=512)), 4),
    "vae_decoder": (_spec(VaeDecoder, lambda batch=1: images(1, 64, channels=4)), 1),
    "dinov2_base": (_spec(partial(_transformers, "Dinov2", image_size=518), partial(images, size=518)), 4),
    "whisper_base": (
        _spec(
            partial(_transformers, "Whisper", decoder_layers=0, decoder_attention_heads=8, **_WHISPER),
            spectrograms,
        ),
        8,
    ),
    "llama_prefill": (_spec(partial(_transformers, "Llama", use_cache=False, **_LLAMA), _tokens), 1),
    "latent_unet": (_spec(LatentUNet, partial(_latents, text=True)), 2),
    "super_resolution": (_spec(SuperResolution, partial(images, size=256), rescale=True), 1),
    "detector": (_spec(Detector, partial(images, size=640)), 8),
    "modernbert": (_spec(partial(_transformers, "ModernBert"), _tokens), 2),
    "dit": (_spec(DiffusionTransformer, _latents), 8),
    "deeplabv3": (_spec(_DEEPLAB, partial(images, size=512)), 4),
    "wav2vec2": (
        _spec(partial(_transformers, "Wav2Vec2"), lambda batch=1: (torch.randn(batch, 160_000),)),
        4,
    ),
    "r2plus1d": (_spec(torchvision.models.video.r2plus1d_18, clips), 4),
}
"""Each model, and its batch."""
HELD_OUT = ("dit", "deeplabv3", "wav2vec2", "r2plus1d")
"""Never profiled or tuned on, so that they show what to expect of a model that nobody has looked at."""
