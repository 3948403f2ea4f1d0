"""An engine in its own process, frozen between its turns so that its idle threads cannot spin."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from bench.peers import Entrant
from bench.peers.runner import Runner

T = TypeVar("T")

# Lets a thawed pool finish spinning and the last engine's threads come to rest before the clock starts.
_PAUSE_SECONDS = 0.05


class WorkerError(Exception):
    """The engine raised an exception, or its process died."""


class Worker:
    def __init__(self, entrant: Entrant, model: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, entrant, model, threads))
        self._process.start()
        far_end.close()

    def call(self, task: Callable[[Runner], T]) -> T:
        """Run a picklable task on the engine, which the first call loads."""
        self._signal(signal.SIGCONT)
        time.sleep(_PAUSE_SECONDS)
        try:
            self._pipe.send(task)
            result: T = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        self._signal(signal.SIGSTOP)
        if isinstance(result, WorkerError):
            raise result
        return result

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()  # in case it has no group yet
        self._process.join()
        self._pipe.close()

    def _signal(self, number: signal.Signals) -> None:
        if self._process.pid is not None and self._process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def _serve(pipe: Connection, entrant: Entrant, model: str, threads: int) -> None:
    # A group of its own takes in any converter it starts, and if the race is killed, the system hangs up
    # on a stopped group instead of leaving it frozen.
    os.setpgrp()
    os.dup2(2, 1)  # stdout is for results
    runner = None
    with suppress(EOFError, ConnectionError):
        while True:
            task = pipe.recv()
            try:
                runner = runner or entrant.load(model, threads)
                result = task(runner)
            except Exception as error:
                result = WorkerError(f"{type(error).__name__}: {error}")
            pipe.send(result)
