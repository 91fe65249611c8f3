import io
import os
import random
import signal
import zipfile

import pytest
import torch
from torch import nn

import porosx
from porosx.errors import FileError
from porosx.storage import checksum
from tests.storage.models import assert_same, compiled_case, run


@pytest.fixture(scope="module")
def saved():
    model, compiled, calls = compiled_case("optional-script", cache_dir=None)
    return compiled, compiled.save_to_buffer(), calls, run(model, calls)


def saved_again(data):
    return torch.jit.load(io.BytesIO(data)).save_to_buffer()


def test_every_truncation_and_bit_flip_is_an_error(saved):
    data, generator = saved[1], random.Random(0)
    places = [generator.randrange(len(data)) for _ in range(100)]
    for place in [*places, *range(len(data) - 120, len(data))]:
        flipped = data[:place] + bytes([data[place] ^ 1 << generator.randrange(8)]) + data[place + 1 :]
        for damaged in (data[:place], flipped):
            with pytest.raises(FileError):
                porosx.load(io.BytesIO(damaged))


def test_a_file_that_torch_saved_again_loads_unless_it_is_altered(saved):
    compiled, data, calls, expected = saved
    again = saved_again(data)
    assert_same(run(porosx.load(io.BytesIO(again)), calls), expected)
    plan = compiled._compiled.programs[0].parts[0].plan
    repacked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(repacked, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(plan, plan[::-1]))
    for altered in (again.replace(plan, plan[::-1]), repacked.getvalue()):
        with pytest.raises(FileError, match="altered"):
            porosx.load(io.BytesIO(altered))


def test_a_newer_format_says_so(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checksum, "FORMAT", 3)
        data = saved[0].save_to_buffer()
    for newer in (data, saved_again(data)):
        with pytest.raises(FileError, match=r"format 3.*newer porosx"):
            porosx.load(io.BytesIO(newer))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("text"), "not a file from porosx.save"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "not a file from porosx.save"),
        (lambda path: torch.jit.script(nn.Linear(1, 1)).save(path), "pass it to porosx.compile"),
    ],
)
def test_other_files_are_refused(write, message, tmp_path):
    write(tmp_path / "model.pt")
    with pytest.raises(FileError, match=message):
        porosx.load(tmp_path / "model.pt")


def test_what_cannot_be_written_is_an_error(saved, tmp_path):
    with pytest.raises(FileError, match="cannot be written"):
        porosx.save(saved[0], tmp_path / "missing" / "model.pt")
    with pytest.raises(FileError, match=r"result of porosx\.compile"):
        porosx.save(nn.Linear(1, 1), tmp_path / "model.pt")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_killed_while_saving_leaves_the_old_file(saved, tmp_path):
    import resource

    compiled, data, calls, expected = saved
    path = tmp_path / "model.pt"
    porosx.save(compiled, path)
    before = path.read_bytes()
    if (child := os.fork()) == 0:
        try:  # The kernel kills the process in the middle of the write that passes this size.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(data) // 2, len(data) // 2))
            porosx.save(compiled, path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert path.read_bytes() == before
    assert_same(run(porosx.load(path), calls), expected)


def test_the_file_holds_no_pickled_python(saved):
    import pickletools

    with zipfile.ZipFile(io.BytesIO(saved[1])) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith(".pkl")]
    names = {name for data in pickles for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name.split()[0].split(".")[0] for name in names} <= {"__torch__", "torch", "collections"}
