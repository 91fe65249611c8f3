import functools
import subprocess
import sys
import threading

import pytest
import torch

from porosx.engines.tensorrt import library
from porosx.errors import EngineError
from tests.engines.tensorrt.tools import needs_tensorrt, reasons
from tests.support.graphs import graph_of

IMPORTS = """
import sys
from porosx.engines.tensorrt import engine, registry
assert registry.built_in()
print([name for name in sys.modules if name.startswith("tensorrt")])
"""


@pytest.fixture
def flavours(monkeypatch):
    """Makes the loader look afresh, for modules of other names."""
    monkeypatch.setattr(library, "_search", functools.cache(library._search.__wrapped__))
    return lambda *names: monkeypatch.setattr(library, "FLAVOURS", names)


def log_error(text):
    library.logger().log(library.load().ILogger.ERROR, text)


def test_the_converters_do_not_import_tensorrt(request):
    command = [sys.executable, "-c", IMPORTS]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert done.stdout == "[]\n", done.stderr


def test_without_tensorrt_ops_are_still_judged_and_the_error_says_what_to_install(flavours):
    flavours("not_installed")
    assert reasons(graph_of(lambda x: x @ x, torch.eye(2)), use_nvidia_tf32=False) == []
    with pytest.raises(
        EngineError, match=r'not installed; install it with `pip install "porosx\[tensorrt\]"`'
    ):
        library.load()


@needs_tensorrt
def test_a_broken_flavour_is_named_or_passed_over(flavours, monkeypatch, tmp_path):
    (tmp_path / "broken_flavour.py").write_text("raise ImportError('libnvinfer.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    working = library.load()
    flavours("broken_flavour")
    library._search.cache_clear()
    with pytest.raises(EngineError, match=r"broken_flavour does not work here \(libnvinfer.so is missing\)"):
        library.load()
    flavours("broken_flavour", working.__name__)
    library._search.cache_clear()
    assert library.load() is working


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


def test_a_release_without_cumulative_layers_is_named(flavours, monkeypatch, tmp_path):
    (tmp_path / "old_flavour.py").write_text("__version__ = '10.7.0'\nclass INetworkDefinition: ...")
    monkeypatch.syspath_prepend(tmp_path)
    flavours("old_flavour")
    with pytest.raises(EngineError, match=r"10.7.0 is older than TensorRT 10.8"):
        library.load()


@needs_tensorrt
def test_plugins_are_registered(flavours, monkeypatch):
    calls, working = [], library.load()
    flavours(working.__name__)
    monkeypatch.setattr(working, "init_libnvinfer_plugins", lambda *args: calls.append(args), raising=False)
    library._search.cache_clear()
    library.load()
    assert len(calls) == 1
