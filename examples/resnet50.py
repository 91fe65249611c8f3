"""Compile a scripted ResNet50, on the GPU if there is one, and compare it with eager PyTorch."""

import argparse

import torch
from common import DEVICE, milliseconds, pretrained

import porosx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default=DEVICE)
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--fp16", action="store_true")
args = parser.parse_args()

model = pretrained("resnet50").to(args.device)
example = torch.randn(args.batch, 3, args.size, args.size, device=args.device)

options = porosx.PorosOptions(use_fp16=args.fp16)
compiled = porosx.compile(torch.jit.script(model), [example], options)
print(compiled.report)

x = torch.randn_like(example)
with torch.no_grad():
    expected = model(x)
difference = compiled(x) - expected
eager, fast = milliseconds(model, x), milliseconds(compiled, x)

print(f"\nlargest difference  {difference.abs().max():.1e}")
print(f"relative error      {difference.norm() / expected.norm():.1e}")
print(f"eager latency       {eager:.2f} ms")
print(f"porosx latency      {fast:.2f} ms")
print(f"speed-up            {eager / fast:.1f}x")
