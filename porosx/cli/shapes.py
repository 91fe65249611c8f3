"""An input on the command line: `[NAME=]SHAPE[:DTYPE]`, or `[NAME=]@VALUES[:DTYPE]`."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

import torch

from porosx.calls.inputs import Input
from porosx.compare.tensor_files import parse_dtype, parse_values


class InputFlag(NamedTuple):
    name: str | None
    spec: Input | torch.Tensor


def parse_input(text: str) -> InputFlag:
    """Such as `1x3x224x224` or `ids=1..8..32,128:int64`. An empty shape is a scalar. Raises `ValueError`."""
    if real := re.fullmatch(
        r"(?:(.*?)=)?@(.+?)(?::([\w.]*\d|bool|long|int|half|float|double))?", text, re.DOTALL
    ):
        name, values, type_name = real.groups()
        try:
            values = json.loads(values) if values.startswith("[") else values
        except (ValueError, RecursionError):
            raise ValueError(f"{text[:80]!r} is not a list of numbers, such as @[[1, 2], [3, 4]]") from None
        return InputFlag(name or None, parse_values(values, parse_dtype(type_name) if type_name else None))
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
    dtype = parse_dtype(type_name) if type_name else None
    return InputFlag(name or None, Input(min_shape=low, opt_shape=best, max_shape=high, dtype=dtype))
