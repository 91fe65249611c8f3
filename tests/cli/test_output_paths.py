"""A path that cannot be written is found before anything is built."""

import os
from pathlib import Path

import pytest
import torch

from porosx.cli import main
from porosx.compare.result import Comparison, Row
from tests.support import onnx_models

LONG = "n" * 300


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile m.pt --report report.pdf", ".txt, .json"),
        ("compile m.pt --report file/report.txt", "file is not a folder"),
        ("compile m.pt --report old/summary.json", "it is a folder"),
        ("compile m.pt --report new.txt/", "ends in a slash"),
        ("compile m.pt -o same.json --report ./same.json", "would overwrite"),
        ("compile m.pt -o new/", "ends in a slash"),
        ("compile m.pt -o new/.", "it is a folder"),
        ("compile m.pt -o file/a/b.pt", "file is not a folder"),
        pytest.param(f"compile m.pt -o new/{LONG}.pt", "too long", id="long"),
        ("compile m.pt --dump-dir file", "dump_dir file"),
        ("compile openvino_fp32.onnx --dump-dir file/dump", "dump_dir file"),
        ("explain m.pt -o report", ".txt, .json"),
        ("explain m.pt -o link.txt", "would overwrite m.pt"),
        ("compare m.pt -o file", "file is not a folder"),
        ("compare m.pt -o old", "summary.json cannot be written"),
        ("compare openvino_fp32.onnx -o .", "would overwrite openvino_fp32.onnx"),
    ],
)
def test_is_refused_first(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.jit.save(torch.jit.script(torch.nn.Linear(4, 4)), "m.pt")
    onnx_models.denoiser("openvino_fp32.onnx")
    Path("file").touch()
    Path("old/summary.json").mkdir(parents=True)
    Path("link.txt").symlink_to("m.pt")
    before = sorted(os.listdir())
    assert main([*command.split(), "-i", "1x5"]) == 1  # Neither model runs on it, which would be the error.
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == before


def test_a_trailing_slash_makes_a_comparison_a_folder(tmp_path):
    result = Comparison("m", "cpu", [], 1, [Row("original")])
    result.save(f"{tmp_path}/v1.2/")
    assert len(os.listdir(tmp_path / "v1.2")) == 4
