import io
import pickle
import zipfile

import pytest
import torch
from torch import nn

from porosx.capture import Source, file_kind
from porosx.errors import FileError

X = torch.ones(2, 4)


class Touch:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def write_onnx(model, path):
    import onnx

    graph = onnx.parser.parse_graph("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    onnx.save(onnx.helper.make_model(graph), path, format="protobuf")


WRITERS = {
    "torchscript": lambda model, path: torch.jit.script(model).save(path),
    "exported": lambda model, path: torch.export.save(torch.export.export(model, (X,)), path),
    "onnx": write_onnx,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_files_are_known_by_content_and_truncation_is_noticed(kind, tmp_path):
    model, path = nn.Linear(4, 4).eval(), tmp_path / "model.bin"
    WRITERS[kind](model, tmp_path / "model.pt2")
    (tmp_path / "model.pt2").rename(path)
    assert file_kind(path) == kind
    if kind != "onnx":
        assert torch.equal(Source.open(path).module(X), model(X))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FileError, match="truncated"):
        file_kind(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("hello"), "not a model file"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "holds no model"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "pickled module"),
        (
            lambda path: torch.save(nn.Linear(1, 1), path, _use_new_zipfile_serialization=False),
            "pickled module",
        ),
        (lambda path: torch.save(nn.Linear(1, 1).state_dict(), path), "state dict"),
        (lambda path: path.write_bytes(pickle.dumps(Touch(path.parent / "ran"))), "is a pickle"),
    ],
)
def test_other_files_say_what_they_are(write, message, tmp_path):
    write(tmp_path / "model.pt")
    with pytest.raises(FileError, match=message):
        Source.open(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_damaged_weight_is_noticed(tmp_path):
    model, path = nn.Linear(4, 4).eval(), tmp_path / "model.pt"
    WRITERS["torchscript"](model, path)
    weight = model.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(FileError, match="damaged"):
        Source.open(path)


def test_a_pickle_inside_an_exported_file_is_not_run(tmp_path):
    WRITERS["exported"](nn.Linear(4, 4).eval(), tmp_path / "good.pt2")
    payload = io.BytesIO()
    torch.save(Touch(tmp_path / "ran"), payload)
    with zipfile.ZipFile(tmp_path / "good.pt2") as good, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, payload.getvalue() if "sample_inputs" in name else good.read(name))
    with pytest.raises(FileError, match="never unpickles"):
        Source.open(tmp_path / "bad.pt2")
    assert not (tmp_path / "ran").exists()
