"""The catalogue of models: offline, seeded, each with the form it is compiled in and its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from benchmarks import networks, weights

Inputs = tuple[Any, ...] | dict[str, Any]
"""The positional or the keyword arguments of one call."""
Sizes = dict[str, int]


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@dataclass(frozen=True)
class Spec:
    group: str
    construct: Callable[[], nn.Module]
    make_inputs: Callable[..., Inputs]
    form: Literal["scripted", "traced", "module"] = "scripted"
    rescale: bool = False
    """Whether the weights need scaling because no norm keeps the activations in range."""
    span: list[Sizes] = field(default_factory=list)
    """The largest and the smallest sizes, where shapes are dynamic."""
    unseen: list[Sizes] = field(default_factory=lambda: [{}, {}])
    """The sizes of the inputs to check on."""

    def build(self, device: str) -> nn.Module:
        """The eager model, in eval mode; the same weights every time."""
        torch.manual_seed(0)
        with torch.no_grad():
            with torch.device(device):
                model = self.construct().to(device)
            weights.vary_constants(model)
            batch = self.inputs(device, seed=1000, batch=8 if device == "cuda" else 2)
            weights.calibrate(model, lambda: call(model, batch), self.rescale)
        return model.requires_grad_(False)

    def inputs(self, device: str, seed: int = 0, **sizes: int) -> Inputs:
        torch.manual_seed(seed)
        with torch.device(device):
            return self.make_inputs(**sizes)

    def examples(self, device: str, **sizes: int) -> list[Inputs]:
        """The calls to compile for: the ends of the span, if any, then the optimum."""
        return [self.inputs(device, **each) for each in [*self.span, sizes]]

    def fresh_inputs(self, device: str, **sizes: int) -> list[Inputs]:
        """Calls that share no values with the examples."""
        return [self.inputs(device, seed, **sizes | each) for seed, each in enumerate(self.unseen, 1)]

    def source(self, model: nn.Module, example: Inputs) -> nn.Module:
        """`model` in the form that is handed to the compiler."""
        if self.form == "traced":
            return torch.jit.trace(model, example, check_trace=False)
        return torch.jit.script(model) if self.form == "scripted" else model


def _pictures(batch: int, channels: int, *extent: int) -> Tensor:
    """Noise over coarse blobs: pooled white noise would look the same in every picture."""
    blobs = F.interpolate(torch.randn(batch, channels, *[4] * len(extent)), extent)
    return 0.7 * (blobs + torch.randn_like(blobs))


def images(batch: int = 1, size: int = 224, width: int | None = None, channels: int = 3) -> Inputs:
    return (_pictures(batch, channels, size, width or size),)


def image_list(batch: int = 1) -> Inputs:
    return (list(_pictures(batch, 3, 320, 320).sigmoid()),)


def image_pair(batch: int = 1) -> Inputs:
    first = _pictures(batch, 3, 128, 160).tanh()
    return first, first.roll((3, 5), (2, 3))


def clips(batch: int = 1, size: int = 112) -> Inputs:
    return (_pictures(min(batch, 4), 3, 16, size, size),)


def sentences(batch: int = 1, length: int = 128) -> Inputs:
    """Token ids and a mask that pads up to half of each row."""
    mask = (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()
    return {"input_ids": torch.randint(1, 10_000, (batch, length)) * mask, "attention_mask": mask}


def words(batch: int = 4, length: int = 32) -> Inputs:
    return (torch.randint(10_000, (batch, length)),)


def spectrograms(batch: int = 1) -> Inputs:
    return (_pictures(batch, 80, 3000),)


def denoising_step(batch: int = 2, size: int = 32, tokens: int = 20) -> Inputs:
    return _pictures(batch, 4, size, size), torch.randint(1000, (batch,)), torch.randn(batch, tokens, 128)


def _torchvision(name: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(torchvision.models.get_model, name, weights=None, **settings)


def _classifier(name: str, size: int = 224, rescale: bool = False, **settings: Any) -> Spec:
    return Spec("classification", _torchvision(name, **settings), partial(images, size=size), rescale=rescale)


def _detector(name: str, gain: float = 0.2, **settings: Any) -> Spec:
    def construct() -> nn.Module:
        model = _torchvision(name, weights_backbone=None, num_classes=21, **settings)()
        # Quiet residual branches, as training leaves them, keep rounding from changing what is detected.
        for block in model.modules():
            if isinstance(block, torchvision.models.resnet.Bottleneck):
                nn.init.constant_(block.bn3.weight, gain)
        return model

    return Spec("detection", construct, image_list, rescale=True)


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=False)


def _grasp_network() -> nn.Module:
    from examples.grasp_network import GraspNet

    return GraspNet()


def _bert() -> nn.Module:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig())


def _gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def _t5_encoder() -> nn.Module:
    from transformers import T5Config, T5EncoderModel

    return T5EncoderModel(T5Config())


def _whisper_encoder() -> nn.Module:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    return WhisperEncoder(WhisperConfig())


_NORMED_CLASSIFIERS = """
    convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s maxvit_t mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_y_400mf resnet18 resnet50 resnext50_32x4d shufflenet_v2_x0_5 swin_t swin_v2_t
    vit_b_16 wide_resnet50_2
"""
_TIMM = """
    convnextv2_atto deit_tiny_distilled_patch16_224 dla34 edgenext_xx_small eva02_tiny_patch14_224
    ghostnet_050 levit_128s mixer_s32_224 mobilevit_xxs nf_regnet_b0 poolformer_s12 pvt_v2_b0 repvgg_a0
    tf_efficientnet_lite0 xcit_nano_12_p16_224
"""
_SMALL_IMAGES = {"min_size": 320, "max_size": 320}

MODELS: dict[str, Spec] = {
    **{name: _classifier(name) for name in _NORMED_CLASSIFIERS.split()},
    **{n: _classifier(n, rescale=True) for n in ("alexnet", "squeezenet1_0", "squeezenet1_1", "vgg16")},
    "googlenet": _classifier("googlenet", aux_logits=False, init_weights=False),
    "inception_v3": _classifier("inception_v3", 299, aux_logits=False, init_weights=False),
    **{
        name: Spec("segmentation", _torchvision(name, weights_backbone=None), images)
        for name in ("deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large")
    },
    "fasterrcnn_mobilenet_v3_large_320_fpn": _detector("fasterrcnn_mobilenet_v3_large_320_fpn"),
    "maskrcnn_resnet50_fpn": _detector(
        "maskrcnn_resnet50_fpn", 0.05, rpn_post_nms_top_n_test=200, **_SMALL_IMAGES
    ),
    "retinanet_resnet50_fpn": _detector("retinanet_resnet50_fpn", **_SMALL_IMAGES),
    "ssdlite320_mobilenet_v3_large": _detector("ssdlite320_mobilenet_v3_large"),
    **{name: Spec("video", _torchvision(name), clips) for name in ("mc3_18", "r2plus1d_18", "r3d_18")},
    "swin3d_t": Spec("video", _torchvision("swin3d_t"), clips),
    **{name: Spec("video", _torchvision(name), partial(clips, size=224)) for name in ("mvit_v2_s", "s3d")},
    "shufflenet_v2_3d": Spec("video", networks.shufflenet_v2_3d, clips),
    "mobilenet_v2_3d": Spec("video", networks.mobilenet_v2_3d, clips),
    "raft_small": Spec("optical flow", _torchvision("raft_small"), image_pair),
    "grasp_network": Spec("other", _grasp_network, partial(images, channels=4), "traced"),
    "yolo": Spec("other", networks.Yolo, partial(images, size=320), "traced"),
    "lstm_tagger": Spec("text", networks.LstmTagger, words, rescale=True),
    "bert": Spec("text", _bert, sentences, "module"),
    "gpt2": Spec("text", _gpt2, sentences, "module"),
    "t5_encoder": Spec("text", _t5_encoder, sentences, "module"),
    "whisper_encoder": Spec("other", _whisper_encoder, spectrograms, "module"),
    **{name: Spec("timm", partial(_timm, name), images, "module") for name in _TIMM.split()},
    "deformable_resnet": Spec("fallback", networks.deformable_resnet, images),
    "diffusion_unet": Spec(
        "dynamic",
        networks.DiffusionUNet,
        denoising_step,
        "module",
        span=[{"batch": 4, "size": 64, "tokens": 77}, {"batch": 1, "size": 16, "tokens": 4}],
        unseen=[{}, {"batch": 3, "size": 41, "tokens": 50}, {"batch": 1, "size": 24, "tokens": 7}],
    ),
}
MODELS["resnet50_dynamic"] = replace(
    MODELS["resnet50"],
    group="dynamic",
    span=[{"batch": 32, "size": 320}, {"batch": 1, "size": 160}],
    unseen=[{}, {"batch": 3, "size": 199, "width": 288}, {"batch": 17, "size": 256}],
)
MODELS["bert_dynamic"] = replace(
    MODELS["bert"],
    group="dynamic",
    span=[{"length": 512}, {"length": 8}],
    unseen=[{}, {"length": 9}, {"length": 77}, {"length": 400}],
)
