"""Every row of the table goes into TensorRT engines: built in CI, and compared with eager on a GPU."""

import collections
import logging
import os

import pytest
import torch

from porosx import ir
from porosx.engines.tensorrt import registry
from porosx.passes.decompositions import TABLE
from tests.operators import count, document, harness
from tests.operators.expected import DECLINED, ONLY_ON_GPU, WRONG
from tests.operators.table import ROWS

GROUP = 4
"""Rows to a test, which share their engines."""
GROUPS = [ROWS[start : start + GROUP] for start in range(0, len(ROWS), GROUP)]
SAMPLES = int(os.environ.get("POROSX_OPERATOR_SAMPLES", "12"))
BUDGETS = {
    "cpu": harness.Budget(1, 1, 1, types=2),
    "cuda": harness.Budget(SAMPLES, SAMPLES // 4, SAMPLES // 6),
}
USED = {}
"""For each lowered row: the names of the ops as traced, and the overloads that reached the engine."""


def name_of(rows):
    return "-".join(row.name for row in rows)


def lowered(row, device):
    # pytest hooks into this log of torch's, which then formats a stack for every fake tensor.
    logging.getLogger("torch.__trace").handlers.clear()
    trials = harness.trials_of(row, device, BUDGETS[device])
    for trial in trials:
        if trial.outcome == "unfinished":
            harness.lower(trial, harness.engine_for(device))
    accepted = [trial for trial in trials if trial.outcome == "unfinished"]
    if device == "cpu":
        USED[row] = (
            {op.removeprefix("aten::") for trial in accepted for op in trial.ops},
            {node.target for trial in accepted for node in ir.calls(trial.graph)},
        )
    return trials


def is_expected(trial):
    name = trial.case.row.name
    if trial.outcome == "declined":
        return any(name in rows.split() and reason in trial.detail for reason, rows in DECLINED.items())
    if trial.outcome == "wrong":
        return name in WRONG and "PyTorch" not in trial.detail
    return trial.outcome in ("built", "matched")


def describe(trials):
    """A few of each kind of failure."""
    kinds = collections.defaultdict(list)
    for trial in trials:
        kinds[trial.case.row.name, trial.outcome, trial.case.dtype].append(trial)
    return "\n".join(
        f"{trial.outcome} ({len(same)}) {trial.case}: {trial.detail}"
        for same in kinds.values()
        for trial in same[:3]
    )


def leave_if_gpu_is_lost():
    """After an illegal access CUDA fails every call, so the worker ends and pytest-xdist starts another."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise


@pytest.mark.parametrize("rows", GROUPS, ids=name_of)
def test_operators(rows, device):
    if device == "cpu":
        pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX builds engines without a GPU")
    engine = harness.engine_for(device)
    trials = [trial for row in rows for trial in lowered(row, device)]
    assert {trial.case.row for trial in trials} == set(rows), "a row has no applicable sample"
    if device == "cuda":
        count.save(name_of(rows), trials)  # If the process dies, what is unfinished counts as failed.
        try:
            harness.run_all(trials, engine)
        finally:
            count.save(name_of(rows), trials)
            leave_if_gpu_is_lost()
    else:
        harness.run_all(trials, engine)
    if unexpected := [trial for trial in trials if not is_expected(trial)]:
        pytest.fail(describe(unexpected), pytrace=False)


def test_the_table_exercises_every_converter_and_decomposition():
    for row in ROWS:
        if row not in USED:
            lowered(row, "cpu")
    traced, reached = (set().union(*sets) for sets in zip(*USED.values(), strict=True))

    converted = {converter.function for converter in map(registry.find, reached) if converter}
    unused = {str(op) for op, entry in registry.built_in().items() if entry.function not in converted}
    assert unused == ONLY_ON_GPU, f"no sample reaches the converters of {sorted(unused - ONLY_ON_GPU)}"
    decomposed = {entry.function for op, entry in TABLE.items() if document.name_of(op) in traced}
    assert {str(op) for op, entry in TABLE.items() if entry.function not in decomposed} == set()
    assert set(document.THROUGH_TORCH.split()) - traced == set()
    assert len({count.ALIASES.get(name, name) for name in traced}) >= count.GOAL


def test_the_list_of_operators_is_current():
    current = document.PATH.read_text(encoding="utf-8") == document.text()
    assert current, "docs/operators.md is stale; run `python -m tests.operators.document`"


def test_an_op_counts_once_and_only_with_enough_matches():
    def records(op, matched, others, has_input=True):
        outcomes = ["matched"] * matched + ["declined"] * others
        return [{"ops": [f"aten::{op}"], "outcome": outcome, "has_input": has_input} for outcome in outcomes]

    found = [*records("div", 3, 0), *records("true_divide", 1, 1), *records("sort", 3, 1)]
    assert count.tally([*found, *records("eye", 5, 0, False)]) == (["div"], {"sort": (3, 4), "eye": (5, 5)})
