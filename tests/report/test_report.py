import io
import json
import math
import re
from html.parser import HTMLParser

import pytest
from rich.console import Console

from porosx import PorosError
from porosx.report.records import Check, Op, PassRecord, Segment, TensorInfo
from porosx.report.report import Report

SUFFIXES = [".txt", ".json", ".dot", ".html"]
AWKWARD = ["<script>", "=1+1", "[bold]x[/nope]", ":smile:", 'a"b\\', "&lt;", "</style>", "名前"]


def small(name="x"):
    image = TensorInfo(name, "float32", ["1..32", "3", "224", "224"])
    features = TensorInfo("relu", "float16", ["1..32", "64", "112", "112"])
    erfinv = Op("aten::erfinv", f"head.{name}", "net.py:12", "no converter", "call register_converter", 100)
    return Report(
        f"Net{name}",
        "cuda:0",
        "tensorrt",
        "fp16",
        inputs=[image],
        segments=[
            Segment(
                "tensorrt",
                [Op("aten::conv2d", flops=700), Op("aten::relu", flops=50), Op("aten::relu", flops=50)],
                [image],
                [features],
                check=Check("verified", 1.2e-3, 5e-3),
                build_seconds=2.5,
                milliseconds=0.25,
            ),
            Segment("torch", [erfinv], [features], [features], after=[0], region=f"region {name}"),
            Segment("tensorrt", [Op("aten::add", flops=100)], [features], [features], [0, 1], cached=True),
        ],
        passes=[PassRecord("fold_batch_norm", 7, 6, {"aten::batch_norm": 1}), PassRecord("idle", 6, 6)],
        check=Check("verified", 2e-3, 8e-3),
        notes=[f"about {name}"],
        compile_seconds=3.0,
    )


def large():
    value = TensorInfo("x", "float32", ["8", "128"])
    segments = [
        Segment(
            "torch" if index % 2 else "tensorrt",
            [Op("aten::relu", f"blocks.{index}.{part}", "net.py:3", "listed", flops=9) for part in range(10)],
            [value],
            [value],
            after=[source for source in (0, index - 7, index - 1) if 0 <= source < index],
        )
        for index in range(200)
    ]
    return Report("Deep", "cuda:0", "tensorrt", "fp32", segments=segments)


def saved(report, folder, suffix):
    report.save(folder / f"report{suffix}")
    return (folder / f"report{suffix}").read_text(encoding="utf-8")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


@pytest.mark.parametrize("form", ["str", ".txt", ".dot", ".html"])
def test_every_form_shows_segments_and_fallbacks(form, tmp_path):
    text = str(small()) if form == "str" else saved(small(), tmp_path, form)
    segment = ["tensorrt", "aten::relu x2", "float32[1..32, 3, 224, 224]", "80.0%", "2.50 s", "1.2e-03"]
    fallback = ["aten::erfinv", "no converter", "head.x", "net.py:12", "call register_converter"]
    for expected in [*segment, "0.250 ms", "cached", *fallback]:
        assert expected in text


def test_text_is_ascii_and_short_however_large_the_model():
    lines = str(large()).splitlines()
    assert len(lines) < 160
    assert max(map(len, lines)) <= 80
    assert all(line.isascii() for line in lines)
    assert "170 more segments" in str(large())


@pytest.mark.parametrize("suffix", [".txt", ".json", ".html"])
def test_files_leave_no_fallback_out(suffix, tmp_path):
    found = set(re.findall(r"blocks\.\d*[13579]\.\d", saved(large(), tmp_path, suffix)))
    assert len(found) == 1000


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text(name, tmp_path):
    report = small(name)
    console = Console(file=io.StringIO(), width=100)
    console.print(report)
    page = Page(saved(report, tmp_path, ".html"))
    for text in (str(report), console.file.getvalue(), page.text):
        assert f"head.{name}" in text
        assert f"{name}: float32" in text
        assert f"about {name}" in text
    assert page.tags == Page(saved(small(), tmp_path, ".html")).tags
    assert json.loads(saved(report, tmp_path, ".json"))["inputs"][0]["name"] == name

    def outside_strings(one):
        return re.sub(r'"(?:[^"\\]|\\.)*"', "", saved(one, tmp_path, ".dot"))

    assert outside_strings(report) == outside_strings(small())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_control_characters_are_escaped(suffix, tmp_path):
    text = saved(small("\x1b[2J\x00\udc80"), tmp_path, suffix)
    assert text.replace("\n", "").isprintable()


def test_page_is_self_contained_and_its_links_lead_somewhere(tmp_path):
    source = saved(large(), tmp_path, ".html")
    page = Page(source)
    assert "http:" not in source and "https:" not in source
    assert not {"script", "link", "img"} & set(page.tags)
    assert {link.removeprefix("#") for link in page.values("href")} == {f"segment-{i}" for i in range(200)}
    assert set(page.values("id")) >= {f"segment-{i}" for i in range(200)}
    assert page.values("class").count("edge") == sum(len(segment.after) for segment in large().segments)


@pytest.mark.parametrize("suffix", [".txt", ".html"])
def test_files_show_what_each_pass_changed(suffix, tmp_path):
    text = saved(small(), tmp_path, suffix)
    assert "fold_batch_norm" in text and "aten::batch_norm" in text


@pytest.mark.parametrize("error", [1e-3, math.inf, math.nan, None])
def test_json_is_strict_and_reads_back(error):
    report = small("nan")
    report.check = report.segments[0].check = Check("inconclusive", error, math.inf)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    restored = Report.from_dict(data)
    assert repr(restored.error) == repr(error)
    assert restored.to_dict() == data
    assert restored.segments[1:] == report.segments[1:]
    assert data["coverage"] == 0.8
    assert data["segments"][1]["ops"] == ["aten::erfinv"]
    assert data["segments"][1]["reason"] == "no converter"


def test_an_unproven_error_is_never_shown_bare():
    report = small()
    report.segments[0].check = Check("inconclusive", 1e-9, math.inf, "the outputs hardly vary")
    row = next(line for line in str(report).splitlines() if line.startswith("0 "))
    assert "inconclusive" in row and "1.0e-09" not in row
    assert "hardly vary" in str(report)


@pytest.mark.parametrize("data", [None, {}, {**small().to_dict(), "segments": [3]}])
def test_other_data_is_refused(data):
    with pytest.raises(PorosError, match="not a report"):
        Report.from_dict(data)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_empty_report_saves(suffix, tmp_path):
    assert "Identity" in saved(Report("Identity", "cpu", "onnxruntime", "fp32"), tmp_path / "new", suffix)


def test_bad_paths_are_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PorosError, match=r"\.txt, \.json, \.dot, \.html"):
        small().save(tmp_path / "report.pdf")
    with pytest.raises(PorosError, match="cannot write"):
        small().save(tmp_path / "file" / "report.txt")
    with pytest.raises(PorosError, match="saved to a path"):
        small().save(None)
