"""Counts the ops that run in TensorRT: `python -m tests.operators.count FOLDER`.

The folder is the one that `POROSX_OPERATOR_RESULTS` named during `pytest tests/operators -m gpu`. An op
counts once with its overloads, aliases and in-place forms, and only if at least 80% of its applicable samples
ran in an engine and matched eager, some of them on inputs that are not constants.
"""

import collections
import json
import os
import sys
from pathlib import Path

SHARE = 0.8
GOAL = 250

_SAME_OP = """
    bitwise_and __and__ | bitwise_or __or__ | bitwise_xor __xor__ | bitwise_left_shift __lshift__ |
    bitwise_right_shift __rshift__ | div true_divide | sign sgn | to _to_copy | cat concat | expand
    broadcast_to | layer_norm native_layer_norm | pad constant_pad_nd reflection_pad2d replication_pad2d
    _pad_circular | split split_with_sizes | linalg_cross cross | max_pool1d max_pool1d_with_indices |
    max_pool2d max_pool2d_with_indices | max_pool3d max_pool3d_with_indices | nll_loss nll_loss_nd |
    linalg_vector_norm norm frobenius_norm | alias detach lift_fresh_copy | reshape view | dot vdot | cdist
    _cdist_forward | zeros empty | zeros_like empty_like zero | new_zeros new_empty | full_like fill |
    conv2d convolution | prelu _prelu_kernel | log_sigmoid log_sigmoid_forward | softmax _safe_softmax |
    rms_norm _fused_rms_norm | group_norm native_group_norm | batch_norm native_batch_norm
    _native_batch_norm_legit_no_training | scaled_dot_product_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention_for_cpu | clone contiguous
    positive dropout | transpose mT | permute numpy_T
"""
ALIASES = {name: same.split()[0] for same in _SAME_OP.split("|") for name in same.split()}


def save(name, trials):
    if folder := os.environ.get("POROSX_OPERATOR_RESULTS"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        records = [
            {
                "sample": str(trial.case),
                "ops": trial.ops,
                "has_input": bool(trial.case.inputs),
                "outcome": trial.outcome,
                "detail": trial.detail,
            }
            for trial in trials
        ]
        Path(folder, f"{name[:120]}.json").write_text(json.dumps(records, indent=0))


def tally(records):
    """The ops that count, and for each other op how many of its samples matched, out of how many."""
    samples = collections.defaultdict(list)
    for record in records:
        names = (op.removeprefix("aten::") for op in record["ops"] if op.startswith("aten::"))
        for op in {ALIASES.get(name, name) for name in names}:
            samples[op].append(record)
    counted, short = [], {}
    for op, own in sorted(samples.items()):
        matched = [record for record in own if record["outcome"] == "matched"]
        if len(matched) >= SHARE * len(own) and any(record["has_input"] for record in matched):
            counted.append(op)
        else:
            short[op] = (len(matched), len(own))
    return counted, short


def main(folder):
    records = [
        record for path in sorted(Path(folder).glob("*.json")) for record in json.loads(path.read_text())
    ]
    counted, short = tally(records)
    print(f"{len(records)} samples: {dict(collections.Counter(record['outcome'] for record in records))}")
    print("Counted:", " ".join(counted))
    print("Not counted:", ", ".join(f"{op} {matched}/{total}" for op, (matched, total) in short.items()))
    print(f"{len(counted)} ops run in TensorRT")
    return int(len(counted) < GOAL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
