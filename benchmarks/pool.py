"""Jobs that compile side by side, each in a process of its own, and take turns to be timed alone.

While one job is timed the others are stopped, so the GPU and the CPUs are otherwise idle. The time that
a job spends stopped counts neither towards its limit nor on its clock.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

_CACHES = ("POROSX_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_ALONE, _RESUME = "alone", "resume"


@dataclass
class Job:
    name: str
    work: Callable[[Worker], None]
    result: dict[str, Any] = field(default_factory=dict)
    """What `work` recorded, and under `failure` why it did not finish."""
    log: str = ""
    """All that it printed."""


class Clock:
    """Seconds, less those during which jobs were stopped."""

    def __init__(self) -> None:
        self.stopped = multiprocessing.RawValue("d", 0.0)

    def __call__(self) -> float:
        return time.monotonic() - self.stopped.value


@dataclass
class Worker:
    """A job's line to the pool."""

    clock: Clock
    _pipe: Connection

    def record(self, **fields: Any) -> None:
        """Add to the job's result at once, so that a later crash does not lose it."""
        self._pipe.send(fields)

    @contextmanager
    def alone(self) -> Iterator[None]:
        self._pipe.send(_ALONE)
        self._pipe.recv()
        try:
            yield
        finally:
            self._pipe.send(_RESUME)


def _serve(job: Job, worker: Worker, folder: str, threads: int) -> None:
    # A group of its own lets the pool stop the compilers that the job starts, too.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    log = os.open(Path(folder, "log"), os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log, all_threads=False)
    os.environ.update({name: os.path.join(folder, name) for name in _CACHES})
    tempfile.tempdir = folder
    torch.set_num_threads(threads)
    try:
        job.work(worker)
    except Exception as error:
        traceback.print_exc()
        cause = next((line for line in str(error).splitlines() if line.strip()), "")
        worker.record(failure=f"{type(error).__name__}: {cause[:300]}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Running:
    def __init__(self, job: Job, method: str, clock: Clock, threads: int) -> None:
        self.job = job
        self.started = clock()
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        Path(self.folder.name, "log").touch()
        self.pipe, other_end = multiprocessing.Pipe()
        arguments = (job, Worker(clock, other_end), self.folder.name, threads)
        self.process = multiprocessing.get_context(method).Process(target=_serve, args=arguments)
        sys.stdout.flush()
        self.process.start()
        other_end.close()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def receive(self) -> str | None:
        """Take one message, and return it if it is a request."""
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return _RESUME
        if isinstance(message, str):
            return message
        self.job.result.update(message)
        return None

    def expire(self, limit: float) -> None:
        self.job.result.setdefault("failure", f"not done in {limit:g} s")
        # The job answers with its stack, which shows in the log where the time went.
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGUSR1)
        time.sleep(0.1)
        self.process.kill()
        self.process.join()

    def close(self) -> Job:
        if self.process.exitcode:
            self.job.result.setdefault("failure", f"the process ended with status {self.process.exitcode}")
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.job.log = Path(self.folder.name, "log").read_text(errors="replace")
        self.pipe.close()
        self.folder.cleanup()
        return self.job


def _give_turn(chosen: _Running, running: list[_Running], clock: Clock, limit: float) -> None:
    others = [each for each in running if each is not chosen]
    start = time.monotonic()
    for other in others:
        other.signal(signal.SIGSTOP)
    chosen.pipe.send(None)
    while chosen.pipe.poll(limit):
        if chosen.receive() == _RESUME:
            break
    else:
        chosen.expire(limit)
    clock.stopped.value += time.monotonic() - start
    for other in others:
        other.signal(signal.SIGCONT)


def _start_method() -> str:
    """Forking saves each job its imports, but only works while no import has initialised CUDA."""
    if not torch.cuda.is_available():
        return "fork"
    probe = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    probe.start()
    probe.join()
    return "spawn" if probe.exitcode else "fork"


def run(jobs: list[Job], processes: int, limit: float, threads: int = 1) -> Iterator[Job]:
    """Start `jobs` in order, each with empty caches and `limit` seconds, and yield them as they end."""
    method, clock = _start_method(), Clock()
    waiting = jobs[::-1]
    running: list[_Running] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                running.append(_Running(waiting.pop(), method, clock, threads))
            wait([each.pipe for each in running], timeout=0.2)
            for each in list(running):
                ended = not each.process.is_alive()
                if each.pipe.poll() and (request := each.receive()) != _RESUME:
                    if request == _ALONE and not ended:
                        _give_turn(each, running, clock, limit)
                elif ended:
                    running.remove(each)
                    yield each.close()
                elif clock() - each.started > limit:
                    each.expire(limit)
    finally:
        signal.signal(signal.SIGTERM, previous)
        for each in running:
            each.close()
