"""The callers' side of the loop: blocking and asyncio access, from any thread and after a fork."""

import os
import queue
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import suppress
from typing import Any

from gpt2_engine.backends.seam import Backend
from gpt2_engine.runtime.loop import Loop, Stepper
from gpt2_engine.runtime.requests import Call, Request


class Client:
    def __init__(self, backend: Backend, speculate: bool, prefix_cache: bool) -> None:
        self._backend: Backend | None = backend
        self._settings = speculate, prefix_cache
        self._loops: dict[int, Loop] = {}

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise RuntimeError("this engine is closed; make a new one")
        return self._backend

    @property
    def loop(self) -> Loop:
        """Each process has its own: a forked child inherits no thread, and perhaps half a step."""
        pid = os.getpid()
        return self._loops.get(pid) or self._loops.setdefault(
            pid, Loop(Stepper(self.backend, *self._settings))
        )

    def close(self) -> None:
        self._backend = None
        if loop := self._loops.get(os.getpid()):
            loop.close()
        self._loops.clear()

    def run(self, requests: Iterable[Request], streaming: bool = False) -> Generator[Any, None, None]:
        """Yields the requests' events. Leaving early cancels the rest."""
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        call = Call(iter(requests), events.put, streaming)
        try:
            self.loop.submit(call)
            while (event := events.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                yield event
        finally:
            call.cancelled = True

    async def arun(self, requests: Iterable[Request], streaming: bool = False) -> AsyncGenerator[Any, None]:
        import asyncio

        events: asyncio.Queue[Any] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def deliver(event: Any) -> None:
            if event_loop.is_closed():
                call.cancelled = True
            with suppress(RuntimeError):
                event_loop.call_soon_threadsafe(events.put_nowait, event)

        call = Call(iter(requests), deliver, streaming)
        try:
            self.loop.submit(call)
            while (event := await events.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                yield event
        finally:
            call.cancelled = True
