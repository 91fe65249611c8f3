"""Check that the passes and the partitioner take time and memory in proportion to the number of ops."""

from __future__ import annotations

import argparse
import sys
import time
import tracemalloc

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.command import table
from porosx import PorosOptions, ir
from porosx.engines import make_engine
from porosx.partition import Partitioner, mark_unsupported
from porosx.passes import default_passes
from porosx.passes.manager import PassContext, run_passes

_SLACK = 1.2
"""Ten times the ops may cost twelve times as much."""
_BLOCK = 20


def chain(ops: int) -> fx.GraphModule:
    """Blocks with a skip connection, a write and one `erf` each, none of which a pass can remove."""

    def forward(x: Tensor) -> tuple[Tensor]:
        for _ in range(ops // _BLOCK):
            y = x
            for _ in range((_BLOCK - 4) // 2):
                y = y.sin() * x
            x = (y.cos().relu_() + x).erf()
        return (x,)

    graph = make_fx(forward, tracing_mode="fake", pre_dispatch=True)(torch.zeros(4, 8))
    for node in ir.calls(graph):
        node.meta["origin"] = ir.Origin(ir.op_name(node))
    # Keeping one op of each block in PyTorch makes the number of segments grow too.
    mark_unsupported(graph, ["aten::erf"])
    return graph


def lower(graph: fx.GraphModule) -> int:
    """Run the passes and the partitioner, and count the segments."""
    options, device = PorosOptions(), torch.device("cpu")
    engine = make_engine("tensorrt", options, device)
    context = PassContext(options, device, engine.name, engine.supports)
    optimised, _ = run_passes(graph, default_passes(context), context)
    return len(Partitioner(optimised, engine.supports, options.unconst_ops_thres).partition())


def measure(ops: int) -> tuple[int, float, float]:
    """Segments, CPU seconds and peak MiB. Tracing memory is slow, so it has a run of its own."""
    graph = chain(ops)
    start = time.process_time()
    segments = lower(graph)
    seconds = time.process_time() - start
    tracemalloc.start()
    lower(graph)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return segments, seconds, peak / 2**20


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs=2, default=[2_000, 20_000], help="the two lengths of chain")
    short, long = parser.parse_args(argv).ops
    lower(chain(_BLOCK))  # The first run pays for imports.
    figures = {ops: measure(ops) for ops in (short, long)}
    ratios = [after / before for before, after in zip(figures[short], figures[long], strict=True)]
    rows = [[f"{ops:,}", count, f"{s:.2f} s", f"{mib:.1f} MiB"] for ops, (count, s, mib) in figures.items()]
    print(table(["Ops", "Segments", "Time", "Memory"], [*rows, ["Ratio", *(f"{r:.1f}×" for r in ratios)]]))
    return int(max(ratios) > _SLACK * long / short)


if __name__ == "__main__":
    sys.exit(main())
