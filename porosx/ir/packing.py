"""JSON and a table of tensors as one run of bytes, in pieces that are the tensors' own memory."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import Any

import torch

from porosx.calls.signature import dtype_name
from porosx.ir.aliasing import as_bytes
from porosx.ir.fake_tensors import TensorMetadata
from porosx.process import quiet


def pack(data: Any, tensors: Sequence[torch.Tensor]) -> list[bytes | memoryview]:
    """A line of JSON, the bytes of each contiguous tensor, and then the others as `torch.save` has them."""
    head, pieces, rest = _parts(data, [tensor.cpu() for tensor in tensors])
    return [head, *(piece.numpy().data for piece in pieces), rest]


def joined(data: Any, tensors: Sequence[torch.Tensor]) -> bytes:
    """The pieces of `pack` as one. A GPU's tensors are copied straight to their place in it."""
    head, pieces, rest = _parts(data, tensors)
    file, sizes = io.BytesIO(head), list(map(len, pieces))
    file.seek(len(head) + sum(sizes))
    file.write(rest)
    with file.getbuffer() as buffer:
        places = torch.frombuffer(buffer, dtype=torch.uint8).split([len(head), *sizes, len(rest)])
        for index, piece in enumerate(pieces, 1):
            places[index].copy_(piece)
    return file.getvalue()  # With no view of it left, this is no copy.


def _parts(data: Any, tensors: Sequence[torch.Tensor]) -> tuple[bytes, list[torch.Tensor], memoryview]:
    layouts: list[Any] = []
    pieces, others = [], []
    for tensor in tensors:
        if TensorMetadata.of(tensor) and tensor.is_contiguous() and tensor.numel():
            layouts.append([dtype_name(tensor.dtype), tensor.shape, tensor.stride(), tensor.nbytes])
            pieces.append(as_bytes(tensor))
        else:
            layouts.append(None)
            others.append(tensor.cpu())
    rest = io.BytesIO()
    torch.save(others, rest)
    return json.dumps([data, layouts]).encode() + b"\n", pieces, rest.getbuffer()


@quiet()  # torch warns that bytes cannot be written.
def unpack(packed: bytes, *, copy: bool = True) -> tuple[Any, list[torch.Tensor]]:
    """Without `copy` the tensors are unaligned views of `packed`, good only for copying elsewhere."""
    start = packed.index(b"\n") + 1
    data, layouts = json.loads(packed[:start])
    end = start + sum(layout[-1] for layout in layouts if layout)
    others = iter(torch.load(io.BytesIO(packed[end:]), weights_only=True))
    tensors = []
    for layout in layouts:
        if layout is None:
            tensors.append(next(others))
            continue
        dtype, shape, strides, length = layout
        flat = torch.frombuffer(packed, dtype=torch.uint8, count=length, offset=start)
        flat = flat.clone() if copy else flat
        tensors.append(flat.view(getattr(torch, dtype)).as_strided(shape, strides))
        start += length
    return data, tensors
