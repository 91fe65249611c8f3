"""The extras ask for releases that exist and that go together. This needs no index."""

import tomllib

import pytest
from packaging.requirements import Requirement


@pytest.fixture
def wanted(request):
    extras = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]

    def of(extra, python="3.12"):
        found = {}
        for one in map(Requirement, extras[extra]):
            if one.marker is None or one.marker.evaluate({"python_version": python}):
                found[one.name] = one.specifier
                for inner in one.extras if one.name == "porosx" else ():
                    found |= of(inner, python)
        return found

    return of


def test_the_benchmarks_take_the_pinned_tensorrt_and_leave_torch_free(wanted):
    assert not [name for name in wanted("bench") if name.startswith("torch-tensorrt")]
    assert wanted("bench")["tensorrt-rtx"] == wanted("rtx")["tensorrt-rtx"]


@pytest.mark.parametrize("cuda", ["", "-cu12"])
def test_each_tensorrt_has_a_wheel_and_the_layers_that_are_used(wanted, cuda):
    assert "1.4.0.76" not in wanted(f"rtx{cuda}", "3.14")[f"tensorrt-rtx{cuda}"]
    assert "10.7.0" not in wanted(f"tensorrt{cuda}")[f"tensorrt{cuda}"]
