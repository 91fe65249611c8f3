"""Trained models with real data: photographs from scikit-image, and the text of Python's own help."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pydoc_data.topics import topics
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

Calls = list[tuple[Tensor, ...]]
PHOTOGRAPHS = {
    "calibration": "astronaut.png brick.png coins.png ihc.png motorcycle_left.png rocket.jpg",
    "test": "camera.png chelsea.png clock_motion.png coffee.png grass.png gravel.png hubble_deep_field.jpg",
}
"""No photograph is on both sides. scikit-image's documentation of `skimage.data` credits each."""
TOKENS = 128


@dataclass
class Case:
    model: nn.Module
    calibration: Calls
    test: Calls
    measure: str
    score: Callable[[Calls, list[Tensor], list[Tensor]], float]
    """From the calls, a model's results and float32's. Higher is better, and float32 has 1."""


def crops(side: str, count: int, mean: Any, deviation: Any) -> Calls:
    """Seeded random crops and flips, of at least a third of a photograph."""
    folder = resources.files("skimage") / "data"
    images = [Image.open(str(folder / name)).convert("RGB") for name in PHOTOGRAPHS[side].split()]
    steps = [v2.RandomResizedCrop(224, scale=(1 / 3, 1)), v2.RandomHorizontalFlip(), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, deviation)])
    torch.manual_seed(0)
    return [(transform(images[n % len(images)]).as_subclass(Tensor)[None],) for n in range(count)]


def paragraphs(side: str) -> list[str]:
    """Paragraphs of prose. None is on both sides."""
    found = {
        " ".join(one.split()) for text in topics.values() for one in text.split("\n\n") if one[:1].isalpha()
    }
    long = sorted(one for one in found if len(one) > 300)
    random.Random(0).shuffle(long)
    return long[side == "test" :: 2]


def agreement(calls: Calls, results: list[Tensor], expected: list[Tensor]) -> float:
    return float((torch.cat(results).argmax(1) == torch.cat(expected).argmax(1)).float().mean())


def cosine(calls: Calls, results: list[Tensor], expected: list[Tensor]) -> float:
    return float(functional.cosine_similarity(torch.cat(results), torch.cat(expected)).mean())


def perplexity_ratio(calls: Calls, results: list[Tensor], expected: list[Tensor]) -> float:
    def loss(logits: list[Tensor]) -> float:
        pairs = zip(logits, calls, strict=True)
        return sum(float(functional.cross_entropy(one[0, :-1], ids[0, 1:])) for one, (ids,) in pairs) / len(
            calls
        )

    return math.exp(loss(expected) - loss(results))


class Logits(nn.Module):
    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.settings).logits


class Embedder(nn.Module):
    """The mean over the real tokens, as sentence-transformers takes it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden, weights = self.model(ids, mask).last_hidden_state, mask.unsqueeze(-1).float()
        return (hidden * weights).sum(1) / weights.sum(1)


def _classifier(model: nn.Module, tests: int, mean: Any, deviation: Any) -> Case:
    calibration, test = crops("calibration", 64, mean, deviation), crops("test", tests, mean, deviation)
    return Case(model.eval(), calibration, test, "top-1 agreement", agreement)


def resnet(depth: int) -> Case:
    """timm's weights in torchvision's class, which PyTorch's own quantiser takes."""
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = torchvision.models.get_model(f"resnet{depth}")
    model.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return _classifier(model, 210, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def vit() -> Case:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return _classifier(Logits(model), 210, (0.5,) * 3, (0.5,) * 3)


def minilm(batch: int = 8) -> Case:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def calls(side: str) -> Calls:
        settings = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        tokens = tokenizer(paragraphs(side)[: 10 * batch], **settings)
        return list(zip(tokens["input_ids"].split(batch), tokens["attention_mask"].split(batch), strict=True))

    return Case(
        Embedder(AutoModel.from_pretrained(name)).eval(),
        calls("calibration"),
        calls("test"),
        "mean cosine",
        cosine,
    )


def distilgpt2() -> Case:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def calls(side: str) -> Calls:
        ids = torch.tensor(
            [token for one in paragraphs(side) for token in tokenizer(one + "\n")["input_ids"]]
        )
        return [(one[None],) for one in ids.split(TOKENS)[:32]]

    model = Logits(AutoModelForCausalLM.from_pretrained(name), use_cache=False).eval()
    return Case(
        model, calls("calibration"), calls("test"), "float32's perplexity over its own", perplexity_ratio
    )


CASES: dict[str, Callable[[], Case]] = {
    "resnet18": lambda: resnet(18),
    "resnet50": lambda: resnet(50),
    "vit_b_16": vit,
    "minilm": minilm,
    "distilgpt2": distilgpt2,
}
