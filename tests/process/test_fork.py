import importlib.util
import subprocess
import sys

import pytest

PROGRAM = """
import gc, io, os, signal, sys, threading, torch, porosx

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit(0)
    status = os.waitpid(child, 0)[1]
    assert status == 0, (work.__name__, status)

def nothing():
    pass

def call():
    torch.testing.assert_close([module(x) for module in modules], [expected] * len(modules))

def delete():
    modules.clear()
    gc.collect()

def call_and_delete():
    call()
    delete()

def load():
    modules.append(porosx.load(io.BytesIO(saved)))
    call()

def compile_again():
    assert gc.get_threshold() == thresholds
    modules.append(porosx.compile(model, x, porosx.PorosOptions(cache_dir=None)))
    call()

class Waiting(torch.nn.Module):
    def forward(self, x):
        if torch.compiler.is_exporting():
            tracing.set()
            forked.wait()
        return x + 1

torch.set_num_threads(2)
model, x = torch.nn.Linear(64, 64).eval().requires_grad_(False), torch.randn(32, 64)
expected, thresholds = model(x), gc.get_threshold()
modules = [porosx.compile(model, x, porosx.PorosOptions(engine=name)) for name in sys.argv[1:]]
call()
saved = modules[-1].save_to_buffer()
torch.set_num_threads(1)  # torch's own OpenMP threads do not survive a fork.
for work in (nothing, delete, call_and_delete, load):
    in_child(work)
tracing, forked = threading.Event(), threading.Event()
threading.Thread(target=porosx.explain, args=(Waiting().eval(), x), daemon=True).start()
tracing.wait()
in_child(compile_again)
call()
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_can_call_delete_compile_and_exit():
    engines = [name for name in ("onnxruntime", "openvino") if importlib.util.find_spec(name)]
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", PROGRAM, *engines], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
