"""Compile a traced grasp-detection network from a shape alone, in fp32 and in fp16."""

import argparse

import torch
from common import DEVICE, milliseconds, settled
from grasp_network import GraspNet

import porosx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default=DEVICE)
parser.add_argument("--size", type=int, default=224, help="a multiple of 4")
args = parser.parse_args()

print("GraspNet: using random weights")
image = torch.randn(1, 4, args.size, args.size, device=args.device)
model = settled(GraspNet().to(args.device), torch.randn_like(image))
traced = torch.jit.trace(model, image)
with torch.no_grad():
    expected = torch.cat(model(image))
eager = milliseconds(model, image)
print(f"eager  {eager:7.2f} ms")

for precision in ("fp32", "fp16"):
    options = porosx.PorosOptions(use_fp16=precision == "fp16")
    compiled = porosx.compile(traced, [porosx.Input((1, 4, args.size, args.size))], options)
    quality, cosine, sine, width = compiled(image)
    error = (torch.cat([quality, cosine, sine, width]) - expected).norm() / expected.norm()
    latency = milliseconds(compiled, image)
    print(
        f"{precision}   {latency:7.2f} ms, speed-up {eager / latency:.1f}x, relative error {error:.1e}, "
        f"coverage {compiled.report.coverage:.0%}"
    )
