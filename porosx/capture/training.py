"""Training mode: switched off where it can be, and pointed out where a trace has recorded it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from porosx import ir


def leave_training_mode(module: nn.Module, name: str) -> str | None:
    """Put a private copy in eval mode. Returns what to warn the user of, if anything."""
    # An exported graph has the flag set, and never reads it.
    exported = {part for one in module.modules() if _is_exported(one) for part in one.modules()}
    # Nor do the layers that PyTorch's quantisers have just made.
    quantized = (one for one in module.modules() if ".quantized." in type(one).__module__)
    unread = exported | {part for one in quantized for part in one.modules()}
    parts = [part for part in module.modules() if getattr(part, "training", False)]
    if any(part not in exported for part in parts) and not exported:
        module.eval()
    for part in parts:
        part.training = False
    if recorded := next(_recorded_training_ops(module), None):
        return (
            f"{name} was traced in training mode, so its {recorded} keeps behaving as in training; "
            "call .eval() before tracing"
        )
    if any(part not in unread for part in parts):
        return f"{name} is in training mode, so a copy in eval mode is compiled; call .eval() first"
    return None


def _is_exported(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and hasattr(module, "_in_spec") and "eval" in vars(module)


def _recorded_training_ops(module: nn.Module) -> Iterator[str]:
    if isinstance(module, torch.jit.ScriptModule):
        calls = _script_calls(module) if module._c._has_method("forward") else iter(())
    else:
        calls = _graph_calls(module) if isinstance(module, fx.GraphModule) else iter(())
        for child in module.children():
            yield from _recorded_training_ops(child)
    for op, arguments in calls:
        if True in (arguments.get("train"), arguments.get("training")):
            if "dropout" in op and arguments.get("p") != 0:
                yield "dropout"
            elif "batch_norm" in op and arguments.get("running_mean", True) is not None:
                yield "batch norm"


def _script_calls(module: torch.jit.ScriptModule) -> Iterator[tuple[str, dict[str, Any]]]:
    for node in module.inlined_graph.nodes():
        if node.kind().startswith("aten::") and ("dropout" in node.kind() or "batch_norm" in node.kind()):
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            values = (v.toIValue() if v.node().kind() == "prim::Constant" else v for v in node.inputs())
            yield node.kind(), dict(zip(names, values, strict=False))


def _graph_calls(module: fx.GraphModule) -> Iterator[tuple[str, dict[str, Any]]]:
    for node in ir.calls(module):
        is_op = isinstance(node.target, ir.OpOverload)
        yield ir.op_name(node), ir.arguments(node) if is_op else dict(node.kwargs)
