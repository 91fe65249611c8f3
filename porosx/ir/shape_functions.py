"""Shape functions for the ops that fail, specialise a symbolic size or are slow on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from porosx import ir
from porosx.ir.fake_tensors import TensorMetadata
from porosx.utils.compat import is_any_autocast_enabled

aten = torch.ops.aten


def _recurrent(x: Tensor, hidden: Any, *rest: Any) -> tuple[Tensor, ...]:
    """PyTorch unrolls the sequence, which is also slow."""
    states = [hidden] if isinstance(hidden, Tensor) else list(hidden)
    *_, bidirectional, batch_first = rest
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    torch._check(states[0].shape[1] == batch)
    output = x.new_empty(steps, batch, states[0].shape[2] * (2 if bidirectional else 1))
    return (output.transpose(0, 1) if batch_first else output, *(s.new_empty(s.shape) for s in states))


def _cell(x: Tensor, hidden: Any, *weights: Any) -> Any:
    """On a GPU, PyTorch's fused kernels for these have no shape functions."""
    states = [hidden] if isinstance(hidden, Tensor) else list(hidden)
    torch._check(states[0].shape[0] == x.shape[0])
    results = tuple(state.new_empty(state.shape) for state in states)
    return results[0] if isinstance(hidden, Tensor) else results


def _max_pool1d(*args: Any, **kwargs: Any) -> Tensor:
    return aten.max_pool1d_with_indices.default(*args, **kwargs)[0]


def _like_input(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


def _is_plain_batch_norm(x: Tensor, *rest: Any) -> bool:
    """Whether the result is sure to be like `x`. PyTorch finds that out through a dozen ops."""
    *vectors, training, _, eps, _ = rest
    metadata = TensorMetadata.of(x)
    if training is not False or metadata is None or x.ndim < 2 or not x.is_contiguous() or not x.numel():
        return False
    if is_any_autocast_enabled() or not x.is_floating_point() or not isinstance(eps, float):
        return False
    expected = TensorMetadata(metadata.shape[1:2], (1,), 0, metadata.dtype, metadata.device)
    return eps > 0 and all(vector is not None and TensorMetadata.of(vector) == expected for vector in vectors)


def shape_function(op: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """The function that gives a call's shapes, unless that is the op itself."""
    if op is aten.batch_norm.default and len(args) == 9 and _is_plain_batch_norm(*args):
        return _like_input
    return _SHAPE_FUNCTIONS.get(op)


def original_name(node: fx.Node) -> str:
    """An op's name as the model had it before `traceable`."""
    return "aten::grid_sampler" if node.target is aten.grid_sampler_2d.default else ir.op_name(node)


def traceable(op: Any, args: Sequence[Any]) -> Any:
    """The same op in a form that runs on fakes. On a GPU, `grid_sampler` is cuDNN's, which does not."""
    if op is aten.grid_sampler.default and args[0].ndim == 4:
        return aten.grid_sampler_2d.default
    return op


_SHAPE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent),
    **dict.fromkeys((aten.lstm_cell.default, aten.gru_cell.default), _cell),
    aten.max_pool1d.default: _max_pool1d,
}
