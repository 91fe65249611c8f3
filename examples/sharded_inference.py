"""Share a batch job among processes that all load the same compiled file.

    torchrun --standalone --nproc-per-node 2 examples/sharded_inference.py model.porosx

The first process compiles the model and writes the file. Each then takes its share of the batches, on a GPU
of its own where there are enough.
"""

import argparse

import torch
import torch.distributed as dist
from common import DEVICE, pretrained

import porosx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("file", help="where to write the compiled model")
parser.add_argument("--device", choices=["cpu", "cuda"], default=DEVICE)
parser.add_argument("--model", default="resnet18")
parser.add_argument("--batches", type=int, default=9)
parser.add_argument("--size", type=int, default=224)
args = parser.parse_args()


def read_batch(index: int) -> torch.Tensor:
    """Stands for reading images from storage."""
    return torch.randn(8, 3, args.size, args.size, generator=torch.Generator().manual_seed(index))


dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
if args.device == "cuda":
    gpu = dist.get_node_local_rank() % torch.cuda.device_count()
    device, options = torch.device("cuda", gpu), porosx.PorosOptions(device="GPU", device_id=gpu)
else:
    device, options = torch.device("cpu"), porosx.PorosOptions(device="CPU")

if rank == 0:
    model = pretrained(args.model).to(device)
    porosx.save(porosx.compile(model, [read_batch(0).to(device)], options), args.file)
dist.barrier()

compiled = porosx.load(args.file, options)
scores = {index: compiled(read_batch(index).to(device)).cpu() for index in range(rank, args.batches, ranks)}

shards = [None] * ranks if rank == 0 else None
dist.gather_object(scores, shards)
if rank == 0:
    for sender, shard in enumerate(shards):
        print(f"rank {sender} ran batches {list(shard)}")
    scores = {index: batch for shard in shards for index, batch in shard.items()}
    with torch.no_grad():
        expected = torch.cat([model(read_batch(index).to(device)).cpu() for index in scores])
    error = (torch.cat(list(scores.values())) - expected).norm() / expected.norm()
    print(f"{len(expected)} images, relative error {error:.1e}")
dist.destroy_process_group()
