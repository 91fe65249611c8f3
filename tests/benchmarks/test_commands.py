"""The measuring tools tell right from wrong, and outlive the jobs that they run."""

import json
import math
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.accuracy import detection_error, relative_error
from benchmarks.speed import schedule
from benchmarks.speed_report import ratios
from benchmarks.zoo import verdict

FAILING_JOBS = """
import json, os, time
from benchmarks import pool

def finishes(worker):
    with worker.alone():
        worker.record(answer=42)

def raises(worker):
    worker.record(answer=1)
    raise ValueError("no")

def dies(worker):
    with worker.alone():
        os._exit(3)

def hangs(worker):
    time.sleep(1000)

jobs = [pool.Job(work.__name__, work) for work in (finishes, raises, dies)]
done = [*pool.run(jobs, 2, limit=100), *pool.run([pool.Job("hangs", hangs)], 1, limit=0.1)]
print(json.dumps({job.name: job.result for job in done}))
"""


def python(*arguments):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], cwd=root, check=True, stdout=subprocess.PIPE).stdout


def test_a_job_that_fails_costs_only_itself():
    assert json.loads(python("-c", FAILING_JOBS)) == {
        "finishes": {"answer": 42},
        "raises": {"answer": 1, "failure": "ValueError: no"},
        "dies": {"failure": "the process ended with status 3"},
        "hangs": {"failure": "not done in 0.1 s"},
    }


def test_the_zoo_writes_its_table(tmp_path):
    python("-m", "benchmarks.zoo", "lstm_tagger", "--out", tmp_path, "--limit", "600")
    (row,) = json.loads((tmp_path / "zoo.json").read_text())["rows"]
    assert (verdict(row), row["coverage"]) == ("matches", 1.0)
    assert "| lstm_tagger | scripted | 1 | 100.0% |" in (tmp_path / "zoo.md").read_text()


def test_a_wrong_shape_or_a_nan_is_infinitely_far():
    x = torch.ones(2, 3)
    assert relative_error((x, x * 1.5), (x, x)) == 0.5
    assert relative_error(x[:1], x) == relative_error(x * math.nan, x) == math.inf


def test_detections_are_compared_as_sets():
    boxes = torch.tensor([[0.0, 0, 4, 4], [5, 5, 9, 9]])
    found = {"boxes": boxes, "scores": torch.tensor([0.9, 0.8]), "labels": torch.tensor([1, 2])}
    assert detection_error([{key: value.flip(0) for key, value in found.items()}], [found]) == 0
    assert detection_error([found | {"labels": torch.tensor([1, 3])}], [found]) == 0.5


def test_a_ratio_is_against_the_best_peer_that_ran():
    cases = {
        "one": {"ours": {"milliseconds": 2}, "a": {"milliseconds": 6}, "b": {"milliseconds": 3}},
        "two": {"ours": {"milliseconds": 2}, "a": {"failure": "no"}},
    }
    assert ratios(cases, "ours", ["a", "b"]) == {"one": 1.5}


def test_rivals_compile_side_by_side_and_before_max_autotune():
    assert schedule(["bert-b1", "unet-b4"], ["autotune", "max-autotune", "inductor", "static-optimum"]) == [
        ("unet-b4", "autotune"),
        ("unet-b4", "inductor"),
        ("bert-b1", "autotune"),
        ("bert-b1", "inductor"),
        ("unet-b4", "max-autotune"),
        ("bert-b1", "max-autotune"),
    ]
