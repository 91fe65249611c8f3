"""Serve new shapes on a second engine, while the first compiles its kernels for them in the background."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from porosx.cuda import driver
from porosx.engines import Session
from porosx.runtime.slots import Run, Workspace

may_wait = contextvars.ContextVar("may_wait", default=False)
"""Whether this thread prepares shapes itself."""
_background = ThreadPoolExecutor(1, "porosx-prepare")


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    token = may_wait.set(True)
    try:
        yield
    finally:
        may_wait.reset(token)


class Standby:
    """`bind` is like `Program.bind`."""

    def __init__(self, workspace: Workspace, bind: Callable[..., Run]) -> None:
        self._workspace, self._bind = workspace, bind
        self._shapes: dict[Any, list[torch.Size]] = {}

    def make(self) -> Run:
        return self._bind(self._session, forked=False)

    def _session(self, part: Any) -> Session:
        workspace, shapes = self._workspace, self._shapes
        session = part.standby_session(workspace.scratch)

        def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            shapes[part] = [tensor.shape for tensor in inputs]
            workspace.stats.standby_calls += part.standby is not None
            return session(inputs)

        return run

    def prepare(self) -> Future[Run]:
        """A run on the first engines that is ready for the shapes of the last call."""
        return _background.submit(self._prepared, dict(self._shapes))

    def _prepared(self, shapes: dict[Any, list[torch.Size]]) -> Run:
        # It records no graph, since the user's threads may synchronise the device at any time.
        scratch, stream = self._workspace.scratch, self._workspace.stream
        with driver.gpu_setup, torch.cuda.device(scratch.device), torch.cuda.stream(stream):
            driver.ignore_other_captures()
            return self._bind(lambda part: part.prepared_session(scratch, shapes[part]), forked=True)
