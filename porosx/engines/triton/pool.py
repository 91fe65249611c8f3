"""Processes that compile kernels. Threads gain little, since a third of Triton's work holds Python's lock."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from porosx.engines.triton import worker
from porosx.process import PerProcess

SIZE = min(len(os.sched_getaffinity(0)), 16)
_IDLE_SECONDS = 15.0


class Pool:
    """Its workers start at the first need, and end once they have been idle for a while."""

    def __init__(self) -> None:
        self._lock, self._busy, self._used = threading.Lock(), 0, 0.0
        self._idle: queue.LifoQueue[Connection] | None = None

    def start(self) -> None:
        """Returns at once. The workers are ready about a second later."""
        with self._lock:
            self._used = time.monotonic()
            if self._idle is None:
                self._idle = queue.LifoQueue()
                ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(SIZE)), strict=True)
                for connection in ours[::-1]:
                    self._idle.put(connection)
                threading.Thread(target=self._keep, args=(ours, theirs), daemon=True).start()

    def _keep(self, ours: list[Connection], theirs: list[Connection]) -> None:
        descriptors, server = [one.fileno() for one in theirs], None
        path = [one for one in sys.path if isinstance(one, str)]
        code = f"import runpy, sys; sys.path[:] = {path}; "
        code += f"runpy.run_path({worker.__file__!r}, run_name='__main__')"
        if os.path.basename(sys.executable or "").startswith("python"):  # Not a program that embeds it.
            with contextlib.suppress(OSError):
                command, nowhere = [sys.executable, "-c", code, *map(str, descriptors)], subprocess.DEVNULL
                server = subprocess.Popen(
                    command, stdin=nowhere, stdout=nowhere, stderr=nowhere, pass_fds=descriptors
                )
        for connection in theirs:
            connection.close()
        while not self._retire():
            time.sleep(_IDLE_SECONDS / 10)
        for connection in ours:
            with connection, contextlib.suppress(OSError):
                connection.send_bytes(b"")  # A forked child may hold this end open.
        if server:
            server.wait()

    def _retire(self) -> bool:
        with self._lock:
            if not self._busy and time.monotonic() > self._used + _IDLE_SECONDS:
                self._idle = None
            return self._idle is None

    def compile_kernel(self, *args: Any) -> dict[str, Any] | str:
        """`worker.compile_kernel(*args)`; in this thread, if the worker has ended or could not start."""
        worker.Pickler(job := io.BytesIO()).dump(args)
        with self._lock:
            self._busy += 1
        try:
            self.start()
            assert self._idle is not None
            connection = self._idle.get()
            try:
                connection.send_bytes(job.getvalue())
                return connection.recv()
            except (EOFError, OSError):
                return worker.compile_kernel(*args)
            finally:
                self._idle.put(connection)
        finally:
            with self._lock:
                self._busy, self._used = self._busy - 1, time.monotonic()


pool = PerProcess(Pool)
