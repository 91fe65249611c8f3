"""The HTTP service, started as a user starts it."""

import contextlib
import copy
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import porosx
from tests.support.small import compiled

pytest.importorskip("litserve")
save_file = pytest.importorskip("safetensors.torch").save_file
ROOT = Path(__file__).parents[2]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 8), nn.Linear(8, 3)
        self.eval().requires_grad_(False)

    def forward(self, ids, scale):
        return {"scores": self.head(self.table(ids).mean(1) * scale)}


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def service(request, tmp_path_factory):
    folder, model, device = tmp_path_factory.mktemp("service"), Tagger(), request.param
    ids = porosx.Input(min_shape=(1, 2), max_shape=(4, 16), dtype=torch.int64)
    scale = porosx.Input(min_shape=(1, 1), max_shape=(4, 1))
    module = compiled(copy.deepcopy(model).to(device), (ids, scale), cache_dir=None, use_nvidia_tf32=False)
    porosx.save(module, folder / "model.porosx")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder / "log"
    flags = f"model.porosx --weights new.safetensors --port {port} --device {device}"
    flags += " --wait 0.1 --max-request 100000"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return DIRECT.open(f"{url}/health", timeout=10).status == 200

    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, ROOT / "examples/serve.py", *flags.split()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        until(is_ready)
        yield SimpleNamespace(url=url, port=port, model=model, folder=folder, log=log)
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # Its workers too.
        process.wait()
        print(log.read_text())


def post(service, body):
    data = body if isinstance(body, bytes) else json.dumps({"inputs": body}).encode()
    request = urllib.request.Request(f"{service.url}/predict", data, {"Content-Type": "application/json"})
    try:
        with DIRECT.open(request, timeout=120) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def sample(length=5):
    return {"ids": torch.randint(100, (length,)).tolist(), "scale": [1.5]}


def is_answer_of(model, body, answer):
    expected = model(**{name: torch.tensor([value]) for name, value in body.items()})["scores"][0]
    return answer[0] == 200 and torch.allclose(
        torch.tensor(answer[1]["outputs"]["scores"]), expected, atol=1e-5
    )


MALFORMED = [
    b"{not json",
    b"[]",
    b'{"inputs": {"ids": [1, 2], "scale": [NaN]}}',
    b'{"inputs": {"scale": [1], "ids": ' + b"[" * 500 + b"]" * 500 + b"}}",
    b" " * 110_000,
    {"ids": [1, 2]},
    {"ids": [[1], [2, 3]], "scale": [1.0]},
    {"ids": "12", "scale": [1.0]},
    {"ids": [1.5, 2], "scale": [1.0]},
    {"ids": [2**70, 2], "scale": [1.0]},
    {"ids": [1] * 17, "scale": [1.0]},
    {"ids": [1, 2, 3, 4, 100], "scale": [1.0]},  # It has the shape of good ones, and so shares their batch.
    {"ids": [1, 2, 3, 4, 5], "scale": [1e39]},
]


def test_concurrent_answers_match_eager_and_a_malformed_request_harms_no_other(service):
    good = [sample(length) for length in (5, 5, 5, 2, 16, 5) * 7]
    bodies = [body for index, bad in enumerate(MALFORMED) for body in (*good[3 * index : 3 * index + 3], bad)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda body: post(service, body), bodies))
    for body, answer in zip(bodies, answers, strict=True):
        assert 400 <= answer[0] < 500 if body in MALFORMED else is_answer_of(service.model, body, answer), (
            body
        )
    assert max(answer["batch"] for status, answer in answers if status == 200) > 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_listens_on_the_loopback_alone(service):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    bound = {row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{service.port:04X}")}
    assert bound == {f"0100007F:{service.port:04X}"}


def test_new_weights_are_taken_while_it_answers_and_bad_ones_are_not(service):
    def publish(state):
        save_file(state, service.folder / "next")
        (service.folder / "next").replace(service.folder / "new.safetensors")

    old, new, body = service.model, Tagger(), sample()
    new.head.bias += 1  # Both may have been drawn from the same seed.
    publish(new.state_dict() | {"head.bias": torch.zeros(4)})
    until(lambda: "kept the old weights" in service.log.read_text())
    publish(new.state_dict() | {"head.bias": torch.full((3,), torch.nan)})
    until(lambda: "head.bias holds NaN" in service.log.read_text())
    assert is_answer_of(old, body, post(service, body))
    publish(new.state_dict())

    def has_changed():
        answer = post(service, body)
        return not is_answer_of(old, body, answer) and (
            is_answer_of(new, body, answer) or pytest.fail(answer)
        )

    until(has_changed)
    service.model = new
