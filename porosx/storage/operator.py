"""`porosx::run`, the one operator of ours that a saved file's TorchScript calls.

It returns nothing where the engine cannot run, and the TorchScript then runs the segment's own ops.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import torch

from porosx.engines import Executable, Session, engine_class, make_engine
from porosx.errors import OutOfProfileError, PorosError, summary, warn
from porosx.ir.serialization import tensor_bytes
from porosx.options import ENGINES, PorosOptions
from porosx.process import lock
from porosx.runtime.replay import Replayer
from porosx.runtime.slots import CpuSlots, GpuSlots, Run, Workspace
from porosx.runtime.stats import Stats


class _LoadedPlan:
    """A loaded plan, with slots of its own."""

    def __init__(self, executable: Executable, device: torch.device) -> None:
        self._sessions = _Sessions(executable)
        self._slots = (
            CpuSlots() if device.type == "cpu" else GpuSlots(device, executable.scratch_bytes, Stats())
        )

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self._slots.run(self._sessions, inputs))


class _Sessions:
    def __init__(self, executable: Executable) -> None:
        self._executable = executable

    def bind(self, session: Callable[[Executable], Session]) -> Run:
        return session(self._executable)

    def bind_to(self, workspace: Workspace) -> Run:
        session = functools.partial(self._executable.session, workspace.scratch)
        return Replayer(session, workspace, static=False).run if self._executable.capturable else session()


# By the plan's storage, so that an engine lives as long as the module that holds its plan.
_plans: weakref.WeakKeyDictionary[torch.UntypedStorage, _LoadedPlan | None] = weakref.WeakKeyDictionary()
_loading = lock()


def _load(
    name: str, plan: torch.Tensor, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> _LoadedPlan | None:
    if (
        name in ENGINES and engine_class(name).compiles_at_load
    ):  # It has no plan to run, only a graph to compile.
        return None
    device = next((tensor.device for tensor in inputs if not tensor.is_cpu), torch.device("cpu"))
    try:
        if name not in ENGINES:
            raise PorosError("this porosx has no such engine")
        engine = make_engine(name, PorosOptions(), device)
        if reason := engine.unavailable():
            raise PorosError(reason)
        own = [weight.clone() for weight in weights]  # The module's are anybody's to write, or to move.
        return _LoadedPlan(engine.load_with(tensor_bytes(plan), own), device)
    except PorosError as error:
        warn(f"the file's {name} segments run in PyTorch: {summary(error)}. porosx.load can rebuild them")
        return None


def _run(
    engine: str, plan: torch.Tensor, inputs: list[torch.Tensor], weights: list[torch.Tensor] | None = None
) -> list[torch.Tensor]:
    key = plan.untyped_storage()
    if key not in _plans:
        with _loading:
            if key not in _plans:
                _plans[key] = _load(engine, plan, inputs, weights or ())
    loaded = _plans[key]
    try:
        return loaded(inputs) if loaded else []
    except OutOfProfileError:
        return []


_library = torch.library.Library("porosx", "FRAGMENT")
if not hasattr(torch.ops.porosx, "run"):  # The C++ runtime may be in this process, with its own.
    _library.define("run(str engine, Tensor plan, Tensor[] inputs, Tensor[]? weights=None) -> Tensor[]")
    _library.impl("run", _run, "CompositeExplicitAutograd")
