"""The thread that owns a backend and runs its steps."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from gpt2_engine.backends.seam import Answer, Backend, Output, Span
from gpt2_engine.runtime.blocks import Blocks
from gpt2_engine.runtime.generation import Generation
from gpt2_engine.runtime.requests import Call, Request
from gpt2_engine.runtime.scheduler import Scheduler
from gpt2_engine.runtime.speculation import Speculator

IDLE_WINDOWS = 2  # the prefix cache keeps this many windows of tokens that no request holds
STEPS_AHEAD_OF_STREAMS = 8


class Stepper:
    """Schedule, step, record."""

    def __init__(self, backend: Backend, speculate: bool, prefix_cache: bool) -> None:
        self.backend = backend
        idle_limit = (
            IDLE_WINDOWS * -(-backend.config.n_positions // backend.block_size) if prefix_cache else 0
        )
        self.blocks = Blocks(backend.block_count, backend.block_size, idle_limit, backend.copy_block)
        self.scheduler = Scheduler(self.blocks, backend.max_rows, backend.max_batch)
        self.speculator = Speculator(backend, self.blocks) if speculate and backend.speculates else None

    def turn(self) -> bool:
        """Runs one step. Returns whether there may be more to do."""
        plan = self.scheduler.plan()
        if not plan:
            return bool(self.scheduler.running)
        try:
            spans, outputs = self._step(plan)
        except Exception as error:
            for request, _ in plan:
                self.scheduler.fail(request.call, error)
            return True
        for (request, _), span, output in zip(plan, spans, outputs, strict=True):
            try:
                request.record(span, output)
                self.scheduler.recorded(request)
            except Exception as error:
                self.scheduler.fail(request.call, error)
        return True

    def _step(self, plan: Sequence[tuple[Request, int]]) -> tuple[list[Span], list[Output]]:
        decoding = all(isinstance(request, Generation) and request.decoding for request, _ in plan)
        batch = cast(list[Generation], [request for request, _ in plan]) if decoding else []
        if batch and (steps := self._steps_ahead(batch)) > 1:
            return self._decode_ahead(batch, steps)
        speculator = self.speculator if batch else None
        if speculator:
            speculator.guess(batch)
        spans = [request.span(count) for request, count in plan]
        for (request, _), span in zip(plan, spans, strict=True):
            self.blocks.grow(request.table, span.start + len(span.tokens))
        began = time.perf_counter()
        outputs = self.backend.step(spans)
        if speculator:
            speculator.observe(spans, outputs, time.perf_counter() - began)
        return spans, outputs

    def _steps_ahead(self, batch: Sequence[Generation]) -> int:
        most = self.backend.steps_ahead
        if most == 1 or not all(request.is_simple for request in batch):
            return 1
        if len(batch) < len(self.scheduler.running):  # a follower has just been admitted
            return 1
        if any(request.call.streaming for request in batch):
            most = min(most, STEPS_AHEAD_OF_STREAMS)
        return min(most, 1 + min(request.room for request in batch))

    def _decode_ahead(self, batch: Sequence[Generation], steps: int) -> tuple[list[Span], list[Output]]:
        """Many steps in one trip to the device, recorded as a guess that was right."""
        for request in batch:
            self.blocks.grow(request.table, request.table.cached + steps)
        spans = [request.span(1) for request in batch]
        chosen = self.backend.decode(spans, steps)
        for request, span, tokens in zip(batch, spans, chosen, strict=True):
            request.guess = tokens[:-1]
            span.tokens += request.guess
        return spans, [Output(list(map(Answer, tokens))) for tokens in chosen]


class Loop:
    """Runs a Stepper for callers on any thread. Its own thread starts with the first call."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="gpt2-engine", daemon=True)
        self._lock = threading.RLock()
        self._closed = False

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("this engine is closed; make a new one")
            self.post(partial(self.stepper.scheduler.add, call))
            if self._thread.ident is None:
                self._thread.start()

    def post(self, task: Callable[[], None]) -> None:
        """Runs `task` on the loop's thread, between two steps. Safe to call from a finaliser."""
        self._inbox.put(task)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        error: BaseException = RuntimeError("the engine was closed during this call")
        try:
            busy = False
            while True:
                if busy and self._inbox.empty():
                    busy = self.stepper.turn()
                elif task := self._inbox.get():
                    task()
                    busy = True
                else:
                    break
        except Exception as fault:  # a bug of ours: callers must hear of it rather than wait for ever
            error = fault
            with self._lock:
                self._closed = True
            while not self._inbox.empty():
                if task := self._inbox.get():
                    task()
        scheduler = self.stepper.scheduler
        for call in (*scheduler.waiting, *(request.call for request in scheduler.running)):
            scheduler.fail(call, error)
