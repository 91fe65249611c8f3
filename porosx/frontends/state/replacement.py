"""A buffer of the model's state that is assigned a new tensor, as by `self.hidden = torch.zeros(8)`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from porosx import ir
from porosx.capture.records import storage_users
from porosx.runtime.program import Program


class StateRecord:
    """A tensor that programs read and write where it is. Its contents may change, but not its memory."""

    armed = False

    def __init__(self, path: str, tensor: torch.Tensor) -> None:
        self.path, self.tensor = path, tensor
        with torch.inference_mode(False):
            self._memory = tensor.detach()
        self._users = storage_users(self._memory)
        self.changed = False

    def is_untouched(self) -> bool:
        if self.tensor.layout != torch.strided or not self._memory.numel():
            return self.tensor.shape == self._memory.shape
        return self.tensor.device == self._memory.device and self.tensor.is_set_to(self._memory)

    def adopt(self, new: torch.Tensor, programs: Sequence[Program]) -> bool:
        """Move `new` into the programs' memory, and the tensor that it replaces out, with their values.

        That is refused where a view of either would be left behind.
        """
        old, memory = self.tensor, self._memory
        alike = all(getattr(new, name) == getattr(memory, name) for name in ("shape", "dtype", "device"))
        alone = storage_users(new) == 1 and not new.requires_grad
        if not (alike and alone) or storage_users(memory) > self._users - (new is old):
            return False
        before = memory.clone()
        memory.copy_(new)
        if new is not old:
            for program in programs:
                _repoint(program, old, memory)
            old.data = before
        new.data = memory
        self.tensor, self._users = new, storage_users(memory)
        return True


def _repoint(program: Program, old: torch.Tensor, new: torch.Tensor) -> None:
    stand_in = torch.nn.Parameter(new, False) if isinstance(old, torch.nn.Parameter) else new
    for graph in (program.graph, program._code):
        for node in graph.graph.find_nodes(op="get_attr"):
            if ir.attribute(node) is old:
                setattr(graph, str(node.target), stand_in)
    program.state = ir.state(program.graph)
