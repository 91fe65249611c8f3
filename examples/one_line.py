"""Classify an image with `porosx.Model`: in fp32 and fp16, compiled or not, pruned or not.

Pruning puts zeros in dense weights, which take the same arithmetic: expect other answers, not more speed.
"""

import argparse
import itertools

import torch
from common import DEVICE, milliseconds, pretrained
from PIL import Image
from torchvision.models import ResNet18_Weights

import porosx

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="a photograph; without one, a fractal")
parser.add_argument("--device", default=DEVICE)
parser.add_argument("--models", nargs="+", default=["squeezenet1_1", "resnet18"])
parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
parser.add_argument("--pruning", nargs="+", type=float, default=[0.0, 0.1, 0.3])
parser.add_argument("--size", type=int, default=224)
args = parser.parse_args()

picture = (
    Image.open(args.image) if args.image else Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50)
)
prepare = ResNet18_Weights.DEFAULT.transforms(crop_size=args.size, resize_size=args.size * 8 // 7)
image = prepare(picture.convert("RGB"))[None].to(args.device)
classes = ResNet18_Weights.DEFAULT.meta["categories"]
networks = {name: pretrained(name) for name in args.models}

print(f"{'model':14} precision  {'engine':11}  pruned  {'top-1 class':18} probability  frames/s")
for name, precision, trt_mode, share in itertools.product(
    networks, args.precisions, (False, True), args.pruning
):
    x = image.to(DTYPES[precision])
    model = porosx.Model(networks[name], x, trt_mode, share)
    probability, index = model(x)[0].float().softmax(0).max(0)
    engine = model.report.engine if model.report else "torch"
    rate = 1000 / milliseconds(model, x, seconds=0.2)
    variant = f"{name:14} {precision:9}  {engine:11}  {share:6.0%}"
    print(f"{variant}  {classes[index]:18.18} {probability:11.3f}  {rate:8.0f}")
