"""What a compiled module takes of the host's memory and the GPU's, and what it gives back."""

import ctypes
import gc
import resource

import pytest
import torch
from torch import nn

from tests.support.small import compiled, convnet, engines, image

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
POOL = ["aten::max_pool2d"]
MIB = 1 << 20


def host_bytes():
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # What is free but still held is no growth.
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()


def gpu_bytes():
    """All that is in use on the GPU, also outside torch's allocator."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def allocated_bytes():
    """What `malloc` has handed out. Unlike `host_bytes`, this leaves out the gaps in each thread's heap."""

    class Counts(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = Counts
    _, _, _, _, mapped, _, _, in_heaps, _, _ = mallinfo().fields
    return mapped + in_heaps


def bare_context(module):
    """A context of a module's first engine, made by TensorRT alone."""
    executable = module._compiled.programs[0].parts[0].executable
    return executable.engine.create_execution_context(executable._config)


def test_memory_is_flat_over_100000_calls():
    module, x = compiled(convnet("cuda"), image("cuda"), unsupport_op_list=POOL), image("cuda")

    def after(calls):
        for _ in range(calls):
            module(x)
        return gpu_bytes(), host_bytes()

    before, now = after(2000), after(100_000)
    print("growth of GPU and host memory:", now[0] - before[0], now[1] - before[1])
    assert now[0] <= before[0] and now[1] - before[1] < 1 << 20


def test_memory_is_flat_over_50_rounds_of_compile_and_delete():
    model, x = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()).cuda().eval(), torch.randn(64, 1024).cuda()
    model = torch.jit.script(model)

    def round_trip():
        module = compiled(model, x, cache_dir=None)
        module(x)
        assert module.stats.engine_calls == 1
        return module

    def growth(step):
        for index in range(58):
            if index == 8:
                before = gpu_bytes(), allocated_bytes()
            step()
        return gpu_bytes() - before[0], allocated_bytes() - before[1]

    kept = round_trip()
    (_, by_tensorrt), (gpu, host) = growth(lambda: bare_context(kept)), growth(round_trip)
    print("growth of GPU and host memory:", gpu, host, "and of the host by 50 bare contexts:", by_tensorrt)
    assert gpu <= 2 * MIB and host - by_tensorrt < MIB  # The driver counts in steps of 2 MiB.
    if host >= MIB:
        pytest.xfail(f"this TensorRT leaks {by_tensorrt / 50 / MIB:.1f} MiB for each execution context")


def test_del_frees_the_gpu_at_once():
    model, x = nn.Linear(4096, 4096).cuda().eval(), torch.randn(8, 4096).cuda()
    module = compiled(model, x)
    held = gpu_bytes()
    gc.disable()
    try:
        del module
        free, total = torch.cuda.mem_get_info()
    finally:
        gc.enable()
    print("freed:", held - (total - free))
    assert held - (total - free) >= model.weight.nbytes


def test_many_engines_do_not_multiply_memory():
    import torchvision

    model, x = torchvision.models.vit_b_16().cuda().eval(), image("cuda", 8, 224)
    nn.init.normal_(model.heads.head.weight, std=0.02)
    small = compiled(convnet("cuda"), image("cuda"))
    contexts = [bare_context(small) for _ in range(4)]  # These take what earlier contexts have left behind.
    before = gpu_bytes()
    contexts += [bare_context(small) for _ in range(25)]
    of_contexts = gpu_bytes() - before
    taken, modules = [], []
    for kept in ([], ["aten::layer_norm"]):
        model(x)
        before = gpu_bytes()
        modules.append(compiled(model, x, use_fp16=True, unsupport_op_list=kept))
        modules[-1](x)
        taken.append(gpu_bytes() - before)
        assert len(engines(modules[-1])) == (26 if kept else 1)
    print("GPU memory of one engine and of 26:", taken, "and of 25 bare contexts:", of_contexts)
    assert taken[1] - of_contexts <= 1.2 * taken[0]
    if taken[1] > 1.2 * taken[0]:
        pytest.xfail(f"this TensorRT takes {of_contexts / 25 / MIB:.0f} MiB for each execution context")
