"""Export a 3-D CNN for video clips to ONNX, then compile the file with a dynamic batch."""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import torch
from common import DEVICE, milliseconds, settled
from torch import nn

import porosx


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(), nn.MaxPool3d(2))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default=DEVICE)
parser.add_argument("--size", type=int, default=64, help="a frame's height and width, at least 8")
args = parser.parse_args()

clip = (3, 16, args.size, args.size)
layers = [
    block(3, 32),
    block(32, 64),
    block(64, 128),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(128, 10),
]
model = settled(nn.Sequential(*layers), torch.randn(2, *clip))

logging.getLogger("torch.onnx").setLevel(logging.ERROR)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "clips.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.randn(2, *clip),),
            path,
            input_names=["clip"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )

    clips = porosx.Input(min_shape=(1, *clip), opt_shape=(2, *clip), max_shape=(4, *clip))
    model, x = model.to(args.device), torch.randn(2, *clip, device=args.device)
    with torch.no_grad():
        expected = model(x)
    lines = [f"eager             {milliseconds(model, x):8.3f} ms"]
    for use_fp16 in (False, True):
        options = porosx.PorosOptions(device="GPU" if x.is_cuda else "CPU", use_fp16=use_fp16)
        compiled = porosx.compile(path, {"clip": clips}, options)
        error = (compiled(clip=x) - expected).norm() / expected.norm()
        label = f"{compiled.report.engine} {compiled.report.precision}"
        lines.append(f"{label:<18}{milliseconds(compiled, x):8.3f} ms, relative error {error:.1e}")

print(compiled.report, "", *lines, sep="\n")
