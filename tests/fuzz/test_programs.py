"""Generated programs give eager's results, however they are cut into segments.

`POROSX_FUZZ=N` asks for a long run of about N programs on each device, in shards for `pytest -n`.
"""

import importlib.util
import itertools
import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz.generator import CALLS, KEPT_OPS, arguments, programs
from tests.support.programs import Target, assert_like_eager

PROGRAMS = int(os.environ.get("POROSX_FUZZ", 24))
SHARDS = 14 if "POROSX_FUZZ" in os.environ else 2


def load(source, path):
    """TorchScript reads a module's source from its file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Program()


@pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_generated_programs_match_eager(device, shard, tmp_path):
    numbers, engine_calls = itertools.count(), []

    @seed(shard)
    @settings(
        max_examples=max(2, PROGRAMS // SHARDS),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        # Each step of shrinking is a compilation, and the programs are short as they are.
        phases=[Phase.generate],
    )
    @given(
        source=programs(),
        scripted=st.booleans(),
        kept=st.lists(st.sampled_from(KEPT_OPS), max_size=3, unique=True),
        threshold=st.sampled_from([0, 0, 0, 1, 3, -1]),
    )
    def check(source, scripted, kept, threshold):
        model = load(source, tmp_path / f"program_{shard}_{next(numbers)}.py")
        target = Target("tensorrt" if device == "cuda" else "onnxruntime", scripted)
        example = arguments(CALLS, device)
        compiled = target.compile(model, example, unsupport_op_list=kept, unconst_ops_thres=threshold)
        for call in range(CALLS):
            assert_like_eager(compiled, model, *arguments(call, device), tolerance=0)
        assert compiled.stats.misses == 0
        engine_calls.append(compiled.stats.engine_calls)

    check()
    print(f"{len(engine_calls)} programs, {sum(map(bool, engine_calls))} of them with engines")
    assert any(engine_calls)
