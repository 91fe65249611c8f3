import pkgutil
from pathlib import Path

import pytest

from tests.released import interface


def test_every_released_name_argument_and_flag_remains():
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    assert len(released) > 200
    assert sorted(set(released) - set(interface())) == []


@pytest.mark.parametrize(
    "path",
    [
        "porosx.backend:backend",
        "porosx.cli:main",
        "porosx.storage.reading:from_bytes",
        "porosx.passes:register_pass",
        "porosx.passes:fold_constants",
        "porosx.passes.fold_constants:fold_constants",
        "porosx.errors:ShapeMissError",
        "porosx.ir:arguments",
    ],
)
def test_released_paths_still_import(path):
    assert callable(pkgutil.resolve_name(path))
