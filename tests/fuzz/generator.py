"""A Hypothesis strategy for small programs with views, writes, branches and mixed dtypes.

Every value is a small multiple of 1/4, which each float type holds exactly. So rounding can neither
flip a branch nor excuse a difference.
"""

import textwrap

import torch
from hypothesis import strategies as st

VIEWS = [
    "{a}.t()",
    "{a}[1]",
    "{a}[:, 2]",
    "{a}[-1:]",
    "{a}[:, :1]",
    "{a}.diagonal()",
    "{a}.view(-1, 4)",
    "{a}.reshape(-1)[2:6]",
    "{a}.unsqueeze(0).squeeze(0)",
    "{a}.chunk(4, -1)[1]",
    "{a}.unbind(0)[2]",
    "{a}.contiguous()",
    "{a}.detach()",
]
CASTS = [f"{{a}}.to(torch.{name})" for name in ("float32", "float16", "float64", "int32", "int64", "bool")]
ARITHMETIC = [
    "{a} + {b}",
    "{a} * {b}",
    "torch.sub({a}, {b}, alpha=2)",
    "{a} * 1",
    "{a} * 0.5",
    "{a} / 2",
    "{a} % 3",
    "torch.div({a}, 2, rounding_mode='floor')",
    "-{a}",
    "{a}.abs()",
    "{a}.relu()",
    "{a}.clamp(-1, 2)",
    "{a}.clone()",
    "{a} > {b}",
    "torch.maximum({a}, {b})",
    "torch.where({a} > 0, {a}, {b})",
    "{a}.float() @ {b}.float()",
    "{a}.sum(-1, keepdim=True)",
    "{a}.amax(0)",
    "{a}.cumsum(0)",
    "{a}.flip(0)",
    "{a}.roll(1, -1)",
    "{a}.expand(4, 4) + 0",
    "torch.cat([{a}, {b}])[2:6]",
    "{a}.gather(0, {b}.long() % 4)",
    "torch.zeros_like({a})",
]
# The clones keep a source from overlapping its destination, which PyTorch leaves undefined.
WRITES = [
    "{a}.add_(1)",
    "{a}.mul_(2)",
    "{a}.relu_()",
    "{a}.zero_()",
    "{a}.sub_({b}.clone())",
    "{a}.copy_({b}.clone())",
    "{a}.masked_fill_({b} > 0, 3)",
    "{a}[1:3] = 2",
    "{a}[..., ::2].neg_()",
    "{a}[0] = {b}[-1].clone()",
    "{a}[{a} < 0] = 1",
]
_KEPT = "add mul relu t view reshape select slice to clone sum matmul where cat copy_ gather"
KEPT_OPS = [f"aten::{name}" for name in _KEPT.split()]
ARGUMENTS = {"x": torch.float32, "y": torch.float32, "i": torch.int64, "h": torch.float16}
CALLS = 3


def arguments(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-3, 4, (len(ARGUMENTS), 4, 4), generator=generator)
    return tuple(v.to(device, dtype, copy=True) for v, dtype in zip(values, ARGUMENTS.values(), strict=True))


def source(statements, results):
    body = textwrap.indent("\n".join([*statements, f"return {', '.join(results)}"]), " " * 8)
    signature = f"def forward(self, {', '.join(ARGUMENTS)}):"
    return f"import torch\n\nclass Program(torch.nn.Module):\n    {signature}\n{body}\n"


def _is_exact(statements, names):
    """Whether the program runs on every call, and all its values stay exact."""
    scope = {}
    exec(source(statements, names), scope)
    try:
        values = [v.double() for seed in range(CALLS + 1) for v in scope["Program"]()(*arguments(seed))]
    except (RuntimeError, IndexError, TypeError):
        return False
    return all(v.numel() and v.abs().max() <= 32 and not (v * 4).frac().any() for v in values)


@st.composite
def _statement(draw, names, name):
    def fill(templates):
        # Recent values come first, so that chains of views and writes are common.
        operand = st.sampled_from(names[::-1])
        return draw(st.sampled_from(templates)).format(a=draw(operand), b=draw(operand))

    def assignment():
        return f"{name} = {fill(draw(st.sampled_from([ARITHMETIC, ARITHMETIC, VIEWS, VIEWS, CASTS])))}"

    kind = draw(st.sampled_from(["value"] * 9 + ["write"] * 4 + ["choice", "guarded write", "loop"]))
    if kind == "value":
        return assignment()
    if kind == "write":
        return fill(WRITES)
    if kind == "loop":
        return f"for _ in range(2):\n    {fill(WRITES)}"
    condition = fill(["if {a}.sum() > 0:"])
    if kind == "choice":
        return f"{condition}\n    {assignment()}\nelse:\n    {assignment()}"
    return f"{condition}\n    {fill(WRITES)}"


@st.composite
def programs(draw):
    """The source of a module called `Program`."""
    statements, names = ["v0 = x + y"], [*ARGUMENTS, "v0"]
    for _ in range(draw(st.integers(6, 16))):
        name = f"v{len(statements)}"
        statement = draw(_statement(names, name))
        known = [*names, name] if f"{name} = " in statement else names
        if _is_exact([*statements, statement], known):
            statements, names = [*statements, statement], known
    dropped = draw(st.sets(st.sampled_from(names[:-1])))
    return source(statements, [name for name in names[len(ARGUMENTS) :] if name not in dropped])
