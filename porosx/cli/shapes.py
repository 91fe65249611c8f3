"""An input on the command line: `[NAME=]SHAPE[:DTYPE]`."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from porosx.calls.inputs import Input

_SHORT_TYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class InputFlag(NamedTuple):
    name: str | None
    spec: Input


def parse_input(text: str) -> InputFlag:
    """Such as `1x3x224x224` or `ids=1..8..32,128:int64`. An empty shape is a scalar. Raises `ValueError`."""
    name, _, rest = text.rpartition("=")
    shape, _, type_name = rest.partition(":")
    low, best, high = [], [], []
    for size in re.findall(r"[^,xX×\s]+", shape.strip().strip("[]()")):
        if not re.fullmatch(r"\d{1,99}(\.\.\d{1,99}){0,2}", size):
            raise ValueError(f"{text!r} is not a shape; write 1x3x224x224, or 1..32x3x224x224 for a range")
        ends = list(map(int, size.split("..")))
        low.append(ends[0])
        best.append(ends[min(1, len(ends) - 1)])
        high.append(ends[-1])
    dtype = _dtype(type_name) if type_name else None
    return InputFlag(name or None, Input(min_shape=low, opt_shape=best, max_shape=high, dtype=dtype))


def _dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_TYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{text!r} is not a type; write float32, float16, int64, bool or another of torch's")
    return dtype
