"""Every file that porosx writes replaces the old one whole, and as its owner had set it up."""

import contextlib
import os
import signal
import stat
import sys

import pytest
import torch

import porosx
from porosx.compare.result import Comparison, Row
from porosx.utils import atomic
from tests.support.small import compiled

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX's modes, limits and signals")
NAMES = ["model.pt", "report.html", "report.json", "summary.xlsx", "summary.csv"]


@pytest.fixture(scope="module")
def save():
    module = compiled(torch.nn.Linear(4, 4).eval(), torch.randn(2, 4), cache_dir=None)
    writers = {"model": module, "report": module.report, "summary": Comparison("m", "cpu", [], 1, [Row("a")])}
    return lambda path: writers[os.path.basename(os.path.normpath(path)).split(".")[0]].save(path)


@contextlib.contextmanager
def full_disk(room):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", NAMES)
def test_permissions_and_links_are_kept(save, name, tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / name).symlink_to("real")
    save(tmp_path / name)
    assert (tmp_path / name).is_symlink() and (tmp_path / "real").read_bytes() != b"old"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_leaves_the_old_file(save, name, tmp_path):
    (tmp_path / name).write_text("old")
    room = 4096 if name.endswith(".xlsx") else 64  # Enough for openpyxl's own temporary files.
    with pytest.raises(porosx.PorosError, match="cannot be written"), full_disk(room):
        save(tmp_path / name)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_trailing_slash_is_not_a_file(save, name, tmp_path):
    with pytest.raises(porosx.PorosError, match="ends in a slash"):
        save(f"{tmp_path / name}/")
    assert not os.listdir(tmp_path)


def test_a_pipe_is_written_to_and_stays_one(save, tmp_path):
    os.mkfifo(tmp_path / "summary.csv")
    with open(os.open(tmp_path / "summary.csv", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        save(tmp_path / "summary.csv")
        assert pipe.read().startswith("Variant,") and (tmp_path / "summary.csv").is_fifo()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("nameless", [True, False])
def test_a_killed_save_leaves_no_partial_file(save, nameless, tmp_path, monkeypatch):
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if not (child := os.fork()):
        with atomic.replacing(tmp_path / "model.pt") as file:
            os.write(file.fileno(), b"half")
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert nameless or len(os.listdir(tmp_path)) == 1
    save(tmp_path / "model.pt")
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_save_in_progress_is_left_alone(save, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with atomic.replacing(tmp_path / "model.pt") as file:
        os.write(file.fileno(), b"slow")
        save(tmp_path / "model.pt")
    assert (tmp_path / "model.pt").read_bytes() == b"slow"
