"""Kernels compile in worker processes. Each case has its own process, where Triton does not interpret."""

import ast
import io
import os
import pickletools
import pkgutil
import subprocess
import sys
import time
from importlib import import_module

import psutil
import pytest
import torch

pytest.importorskip("triton")


def compiled():
    from porosx.engines.triton import fusion, tuning
    from porosx.engines.triton.plan import Target
    from tests.support.graphs import graph_of

    graph = graph_of(lambda x: x.softmax(1).tanh(), torch.ones(4, 32))
    plan = tuning.build(fusion.fuse(graph), Target(90, 100, 232448), torch.device("cpu"))
    assert plan.kernels and all(one.cubin.startswith(b"\x7fELF") for one in plan.kernels)
    return [one._replace(cubin=b"") for one in plan.kernels]


def workers():
    return [one for one in psutil.Process().children(recursive=True) if one.status() != psutil.STATUS_ZOMBIE]


def workers_compile_without_torch_and_end_when_idle():
    from porosx.engines.triton import pool, worker

    worker.compile_kernel = None  # This process's own.
    first = compiled()
    assert len(started := workers()) == pool.SIZE + 1
    assert not any("libtorch" in one.path for process in started for one in process.memory_maps())
    if (child := os.fork()) == 0:
        os._exit(compiled() != first)
    assert os.waitpid(child, 0)[1] == 0
    pool._IDLE_SECONDS = 0.1
    assert not psutil.wait_procs(started, timeout=60)[1]
    pool._IDLE_SECONDS = 60
    assert compiled() == first


def killed_workers_are_no_loss():
    first = compiled()
    for one in workers():
        one.kill()
    while workers():
        time.sleep(0.01)
    assert compiled() == first


def an_embedded_python_starts_no_worker():
    sys.executable = ""
    assert compiled() and not workers()


def every_function_arrives_with_its_globals():
    from triton.runtime.jit import JITCallable

    from porosx.engines.triton import kernels, worker

    names = [one.name for one in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")]
    values = (value for name in names for value in vars(import_module(name)).values())
    functions = [one for one in values if isinstance(one, JITCallable) and "porosx" in one.__module__]
    assert len(functions) > 20
    for function in functions:
        worker.Pickler(sent := io.BytesIO(), protocol=2).dump(function)
        imported = [name for op, name, _ in pickletools.genops(sent.getvalue()) if op.name == "GLOBAL"]
        assert not [name for name in imported if name.startswith(("torch", "porosx"))], function
        got = worker._Unpickler(io.BytesIO(sent.getvalue())).load()
        read = {node.id for node in ast.walk(function.parse()) if isinstance(node, ast.Name)}
        wanted = (read & function.__globals__.keys()) - set(function.fn.__code__.co_varnames)
        assert got.src == function.src and wanted <= got.__globals__.keys(), function


@pytest.mark.parametrize(
    "case",
    [
        workers_compile_without_torch_and_end_when_idle,
        killed_workers_are_no_loss,
        an_embedded_python_starts_no_worker,
        every_function_arrives_with_its_globals,
    ],
)
def test_pool(case):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engines.triton.test_pool", case.__name__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
