import subprocess
import sys
import threading

import pytest

from porosx.engines.tensorrt import library
from tests.tensorrt.tools import needs_tensorrt

WITHOUT_TENSORRT = """
import sys
sys.modules["tensorrt"] = sys.modules["tensorrt_rtx"] = None
import torch
from porosx.engines.tensorrt import library
from porosx.errors import EngineError
from tests.support.graphs import graph_of
from tests.tensorrt.tools import reasons

graph = graph_of(lambda x: (x @ x).relu().lgamma().cholesky_inverse(), torch.eye(2))
print(reasons(graph, use_nvidia_tf32=False)[-1])
try:
    library.load()
except EngineError as error:
    print(error)
"""


def log_error(text):
    library.logger().log(library.load().ILogger.ERROR, text)


def test_without_tensorrt_ops_are_still_judged_and_the_error_says_what_to_install(request):
    command = [sys.executable, "-c", WITHOUT_TENSORRT]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert "no converter for aten::cholesky_inverse" in done.stdout, done.stderr
    assert 'TensorRT is not installed; install it with `pip install "porosx[tensorrt]"`' in done.stdout


@needs_tensorrt
def test_there_is_one_library_and_one_logger():
    assert library.load().__name__ in library.FLAVOURS
    assert library.load() is library.load()
    assert library.logger() is library.logger()


@needs_tensorrt
def test_errors_are_collected_and_nothing_is_printed(capfd):
    log_error("before")
    with library.collect_errors() as outer, library.collect_errors() as inner:
        library.logger().log(library.load().ILogger.WARNING, "only a warning")
        log_error("during")
    log_error("after")
    assert outer == inner == ["during"]
    assert capfd.readouterr() == ("", "")


@needs_tensorrt
@pytest.mark.parametrize("listens", [True, False])
def test_a_thread_keeps_its_errors_unless_nobody_listens_there(listens):
    heard = []

    def work():
        if not listens:
            return log_error("worker")
        with library.collect_errors() as errors:
            log_error("worker")
        heard.extend(errors)

    with library.collect_errors() as errors:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert (heard, errors) == ((["worker"], []) if listens else ([], ["worker"]))
