"""The arithmetic on sizes that a graph may hold."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from porosx.utils.compat import SYM_MATH

ARITHMETIC: dict[Any, str] = {
    operator.getitem: "{}[{}]",
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.pow: "({}) ** {}",
    operator.lshift: "{} << {}",
    operator.rshift: "{} >> {}",
    operator.and_: "{} & {}",
    operator.or_: "{} | {}",
    operator.xor: "{} ^ {}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.neg: "-({})",
    operator.pos: "{}",
    operator.abs: "abs({})",
    operator.not_: "not {}",
    round: "round({})",
    math.floor: "math.floor({})",
    math.ceil: "math.ceil({})",
    math.trunc: "int({})",
    torch.sym_int: "int({})",
    torch.sym_float: "float({})",
    torch.sym_not: "not {}",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_sum: "sum({})",
    torch.sym_ite: "{1} if {0} else {2}",
    **{function: f"math.{name}({{}})" for name, function in SYM_MATH.items()},
    SYM_MATH["log2"]: "math.log(float({}), 2.0)",
}
"""Everything that a graph may call besides operators, and its source."""


_NUMBERS = {bool: (bool, torch.SymBool), int: (int, torch.SymInt), float: (float, torch.SymFloat)}


def number_type(arg: Any) -> type | None:
    """`bool`, `int` or `float`, if a node or constant is such a number."""
    value = arg.meta.get("val") if isinstance(arg, fx.Node) else arg
    return next((number for number, kinds in _NUMBERS.items() if isinstance(value, kinds)), None)
