"""Plan and run a graph: on a GPU, and else with each launch in Triton's interpreter."""

import dataclasses
import functools

import torch

from porosx import ir
from porosx.engines.triton import dynamic, executor, fusion, tuning
from porosx.engines.triton.compiler import run_time_arguments
from porosx.engines.triton.growing import GrowingSession
from porosx.engines.triton.plan import Kernel, Plan, Target
from porosx.engines.triton.recorder import Descriptor

HOPPER, AMPERE = Target(90, 2, 232448), Target(80, 2, 166912)


class Interpreter:
    """In the compiler's place: a kernel's name is the number of the launch that it came from."""

    def __init__(self):
        self.launches = []

    def compile(self, launches):
        self.launches = list(launches)
        return {one: Kernel(str(index), b"", 0, 0, 0, []) for index, one in enumerate(self.launches)}

    def launch(self, plan, step, memory, programs=None, numbers=None):
        from triton.tools.tensor_descriptor import TensorDescriptor

        launch = self.launches[int(plan.kernels[step.work].name)]
        views = dict(zip(map(id, run_time_arguments(launch)), step.args, strict=True))

        def real(arg):
            if type(arg) is list:
                return tuple(numbers or map(real, arg))
            if not isinstance(arg, torch.Tensor | Descriptor):
                return arg
            view = views[id(arg)]
            if isinstance(arg, Descriptor):
                return TensorDescriptor.from_tensor(executor.tensor_of(view, memory), list(arg.block))
            tensor = executor.tensor_of(dataclasses.replace(view, shape=[], strides=[]), memory)
            return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor

        # The interpreter has none of Hopper's inline assembly.
        launch.kernel[(programs or step.programs,)](*map(real, launch.args[:-1]), False)


class Launcher:
    """A recording keeps its grids, as a CUDA graph does."""

    def __init__(self, interpreter, plan, memory):
        self.run = lambda step, *how: interpreter.launch(plan, step, memory, *how)
        self.write_sizes = functools.partial(self.run, plan.steps[0], 1)

    def launch(self, steps, grids):
        for step, programs in zip(steps, grids, strict=True):
            self.run(step, programs)

    def replays(self):
        return True

    def record(self, steps, grids):
        return functools.partial(self.launch, steps, grids)


def planned(graph, device, target=AMPERE, donated=(), growing=False, copies=True):
    """The names of the fused graph's ops, its plan after a round trip through bytes, and a session."""
    device = torch.empty(0, device=device).device
    fused = fusion.fuse(graph)
    fused.meta["copies nothing"] = not copies
    names = [
        ir.op_name(n) if isinstance(n.target, ir.OpOverload) else type(n.target).__name__
        for n in ir.calls(fused)
    ]
    compiler = Interpreter() if device.type == "cpu" else None
    plan = tuning.build(fused, target if compiler else Target.of(device), device, compiler)
    plan = Plan.from_bytes(plan.to_bytes(), device)
    arena = torch.full((plan.arena_bytes,), 0xFF, dtype=torch.uint8, device=device)  # NaN
    if compiler is None:
        return (
            names,
            plan,
            executor.TritonExecutable(plan, device).session(None if growing else arena, donated),
        )

    def dynamic_session(plan):
        memory = dict(enumerate([torch.full((plan.arena_bytes,), 0xFF, dtype=torch.uint8), *plan.constants]))
        launcher = Launcher(compiler, plan, memory)
        return dynamic.DynamicSession(plan, dynamic.Sizes(plan), memory, launcher, donated)

    if plan.range:
        session = GrowingSession(plan, dynamic.Sizes(plan), dynamic_session) if growing else None
        return names, plan, session or dynamic_session(plan)
    return (
        names,
        plan,
        lambda inputs: executor.execute(
            plan, device, inputs, arena, lambda *step: compiler.launch(plan, *step), donated
        ),
    )
