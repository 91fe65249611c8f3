"""Configs and shapes past the limits are refused clearly, in a process with little memory and time."""

import json
import re
import subprocess
import sys

import pytest
import torch

import porosx
from porosx.compare.config import read_config

CAPPED = """
import contextlib, io, json, resource, sys
import porosx.compare.torch_variants
from porosx.cli import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for name, command in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        status = main(command.split())
    print(json.dumps([name, [status, shown.getvalue()]]), flush=True)
"""


def chain(first, link, length):
    return f"- &a0 {first}\n" + "".join(f"- &a{n + 1} {link(f'*a{n}')}\n" for n in range(length))


def shape(text):
    return f"device: cpu\ninput: {{input: {{use_shape: {text}}}}}"


CONFIGS = {
    "aliases": (chain("[1]", lambda a: f"[{','.join([a] * 9)}]", 12), "aliases expanded"),
    "merges": (chain("{k: 1}", lambda a: f"{{<<: [{a},{a},{a},{a}]}}", 14), "aliases expanded"),
    "aliased-text": (f"- &a {'x' * 200_000}\n" + "- *a\n" * 20_000, "aliases expanded"),
    "values": (shape(f"[{'1,' * 400_000}]"), "50,000 values"),
    "cycle": ("input: &a {x: *a}", r"\*a is inside the value"),
    "depth": ("input: " + "[" * 600 + "]" * 600, "limit is 32 levels"),
    "indented": ("".join(f"{' ' * n}a:\n" for n in range(600)), "limit is 32 levels"),
    "aliased-depth": (chain("[1]", lambda a: f"[{a}]", 600), "limit is 32 levels"),
    "bytes": ("#" * (2 << 20), "limit is 1,048,576 bytes"),
    "int": (shape("[!!int abc]"), "input.input.use_shape must be sizes"),
    "bool": ("device: !!bool abc", "device must be cpu"),
    "timestamp": ("device: !!timestamp abc", "line 1: .* the tag !!timestamp"),
    "map": ("input: !!map abc", "line 1: expected a mapping"),
    "key": ("[1]: 2", "a key must be a name"),
    "escape": (r'device: "\UFFFFFFFF"', "escape .* out of range"),
    "digits": (shape(f"[{'9' * 5000}]"), "use_shape must be sizes"),
    "elements": (shape("[1000000000000]"), "input.input.use_shape is too large; the limit"),
    "axes": (shape("1x" * 100 + "1"), "has 101 axes; the limit is 64"),
    "memory": (shape("[65536, 65536]"), "16.0 GiB"),
}
REFUSED = {name: (f"compare m.pt -c {name}.yml", message) for name, (_, message) in CONFIGS.items()} | {
    "endless": ("compare m.pt -c /dev/zero", "too large for a config"),
    "flag": ("compile m.pt -i 1000000x1000000", "too large; the limit"),
    "range": ("explain m.pt -i 1..1..1000000000000x4", "max_shape is too large"),
    "flag-memory": ("compile m.pt --device cpu -i 1..65536x65536", "16.0 GiB"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    torch.jit.save(torch.jit.script(torch.nn.ReLU().eval()), folder / "m.pt")
    for name, (text, _) in CONFIGS.items():
        (folder / f"{name}.yml").write_text(text)
    commands = {
        name: command.replace("m.pt", f"{folder}/m.pt").replace(f" {name}.yml", f" {folder}/{name}.yml")
        for name, (command, _) in REFUSED.items()
    }
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(commands)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the process as Linux does")
@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_in_one_line(outcomes, name):
    status, shown = outcomes[name]
    assert status in (1, 2) and shown.count("\n") == 1 and len(shown) < 500 and "--debug" not in shown
    assert re.search(REFUSED[name][1], shown), shown


@pytest.mark.parametrize("sizes", [(10**12,), (2**17, 2**17, 2), (0, 10**30), (1,) * 65])
def test_an_input_has_the_same_limits(sizes):
    with pytest.raises(porosx.PorosError, match="the limit is"):
        porosx.Input(sizes)


def test_a_large_real_config_is_inside_them(tmp_path):
    text = "input:\n  first: &cache {use_shape: !!python/tuple [64, 8, 131072, 128]}\n"
    (tmp_path / "c.yml").write_text(text + "".join(f"  past.{n}: {{<<: *cache}}\n" for n in range(1000)))
    inputs = read_config(tmp_path / "c.yml").inputs
    assert len(inputs) == 1001 and inputs["past.999"].max_shape == (64, 8, 131072, 128)
