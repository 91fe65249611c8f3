"""Every program builds with PyTorch's shapes and types, and on a GPU gives PyTorch's values."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.engines.tensorrt.programs import PROGRAMS
from tests.engines.tensorrt.tools import build, engine_for, needs_tensorrt
from tests.support.graphs import graph_of

pytestmark = [needs_tensorrt, pytest.mark.filterwarnings("ignore:Using padding='same'")]
ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


def prepare(program, device):
    """The program's graph, its constants, and the inputs of each call."""

    def placed(tensors):
        return [t.to(device, program.dtype if t.dtype == torch.float32 else None) for t in tensors]

    calls = [placed(program.make(*sizes)) for sizes in program.sizes]
    constants = placed(program.constants())
    ranges = {}
    for index, tensors in enumerate(zip(*calls, strict=True)):
        for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
            if min(sizes) < max(sizes):
                ranges.setdefault(index, {})[axis] = (min(sizes), max(sizes))
    return graph_of(program.function, *calls[0], constants=constants, ranges=ranges), constants, calls


def typical(tensor):
    magnitudes = tensor[tensor.isfinite() & (tensor != 0)].abs()
    return magnitudes.median().item() if magnitudes.numel() else 0


def mismatches(program, expected, found):
    for (name, wanted), got in zip(expected.items(), found, strict=True):
        tolerance = max(program.tolerance, ROUNDING.get(wanted.dtype, 0)) * wanted.is_floating_point()
        # A sum of products is only as exact as its largest terms.
        floor = typical(wanted) if tolerance else 0
        try:
            torch.testing.assert_close(
                got, wanted, rtol=tolerance, atol=tolerance * 4 * floor, equal_nan=True
            )
        except AssertionError as error:
            yield f"{name}: {' '.join(str(error).split())}"


SLOW = ("resizing-dynamic", "volume_sampling-dynamic", "image_sampling-dynamic", "padding-dynamic")
"""Built only where they are also run, as the half types are."""


@pytest.mark.parametrize(
    "name", [n for n in PROGRAMS if PROGRAMS[n].dtype == torch.float32 and n not in SLOW]
)
def test_builds(name):
    graph, _, _ = prepare(PROGRAMS[name], "cpu")
    assert build(graph)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager(name):
    program = PROGRAMS[name]
    graph, constants, calls = prepare(program, "cuda")
    session = engine_for("cuda").load(build(graph, "cuda")).session()
    wrong = []
    for sizes, inputs in zip(program.sizes, calls, strict=True):
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's kernels disagree on rows that are wholly masked.
            expected = program.function(*inputs, *constants)
        wrong += [f"{sizes} {one}" for one in mismatches(program, expected, session(inputs))]
    assert not wrong, "\n".join(wrong)
