"""Decides which tokens go into each step."""

from collections import deque
from dataclasses import dataclass

from gpt2_engine.runtime.blocks import Blocks
from gpt2_engine.runtime.requests import Call, Request

ROWS_BESIDE_STREAMS = 96  # of prefill in a step that a stream waits for: more is faster, fewer is smoother
LEAST_SHARED = 8  # tokens that make it worth waiting a step for another request to compute them


@dataclass
class Following:
    """A wait for `leader` to cache the `shared` tokens with which both requests begin."""

    leader: Request
    shared: int


class Scheduler:
    """Running requests go first. Admission reserves a request's worst case, so none is ever preempted."""

    def __init__(self, blocks: Blocks, max_rows: int, max_batch: int) -> None:
        self.blocks = blocks
        self.running: list[Request] = []
        self.waiting: deque[Call] = deque()  # calls take turns
        self._max_rows = max_rows
        self._max_batch = max_batch
        self._following: dict[Request, Following] = {}

    def add(self, call: Call) -> None:
        if self._draw(call):
            self.waiting.append(call)

    def plan(self) -> list[tuple[Request, int]]:
        """Requests for the next step, each with its number of known tokens."""
        self._retire()
        self._admit()
        ready = [request for request in self.running if request not in self._following]
        plan = [(request, 1) for request in ready if request.pending == 1]
        room = self._max_rows - len(plan)
        if any(request.call.streaming for request, _ in plan):
            room = min(room, max(ROWS_BESIDE_STREAMS, self._max_batch))
        for request in ready:
            if request.pending > 1 and room > 0:
                plan.append((request, min(request.pending, room)))
                room -= request.pending
        return plan

    def recorded(self, request: Request) -> None:
        """Settles the cache and tells the caller, after a request has taken a step's output."""
        if not request.table.cached:
            self.blocks.cut(request.table)
        elif request.plain:
            self.blocks.publish(request.table, request.tokens)
        if not request.done and (event := request.event()) is not None:
            request.call.deliver(event)

    def fail(self, call: Call, error: BaseException) -> None:
        if not call.cancelled:
            call.cancelled = True
            call.deliver(error)

    def _retire(self) -> None:
        for request, wait in list(self._following.items()):
            leader = wait.leader
            if leader.plain and leader.table.cached >= wait.shared:
                self.blocks.fork(leader.table, request.table, wait.shared)
            elif leader.plain and not (leader.done or leader.call.cancelled or request.call.cancelled):
                continue
            del self._following[request]

        leaving = [request for request in self.running if request.done or request.call.cancelled]
        if leaving:
            gone = set(leaving)
            self.running = [request for request in self.running if request not in gone]
        for request in leaving:
            call = request.call
            self._following.pop(request, None)
            if not request.keeps_table:
                self.blocks.release(request.table)
            call.running -= 1
            if not call.cancelled:
                call.deliver(request.event())
                if not call.running and call.upcoming is None:
                    call.deliver(None)

    def _admit(self) -> None:
        # With no more than a step's worth of prefill admitted, a new call does not queue behind a long one.
        backlog = sum(request.pending for request in self.running if request not in self._following)
        passed = 0
        while passed < len(self.waiting) and len(self.running) < min(
            2 * self._max_batch, self._max_rows // 2
        ):
            call = self.waiting[0]
            request = call.upcoming
            if call.cancelled or request is None:
                self.waiting.popleft()
                continue
            if call.running >= self._max_batch or (call.running and backlog >= self._max_rows):
                passed += 1
            elif self.blocks.reserve(request.table, request.most_tokens):
                self._start(request)
                backlog += 0 if request in self._following else request.pending
                passed = 0
                self._draw(call)
            elif self.running:
                return  # it keeps its turn, or small requests would starve it
            else:
                self.fail(
                    call,
                    MemoryError("the KV cache is full of kept sequences; drop some, or raise cache_memory"),
                )
            self.waiting.rotate(-1)

    def _start(self, request: Request) -> None:
        leader = self.running[-1] if self.running else None
        if request.plain:
            self.blocks.match(request.table, request.tokens, request.first_wanted)
            if leader and leader.plain:
                limit = min(request.first_wanted, len(request.tokens) - 1, len(leader.tokens))
                shared = next((at for at in range(limit) if request.tokens[at] != leader.tokens[at]), limit)
                if shared >= request.table.cached + LEAST_SHARED:
                    self._following[request] = Following(leader, shared)
        self.running.append(request)
        request.call.running += 1

    def _draw(self, call: Call) -> bool:
        """Moves on to the call's next request that needs a step, if it has one."""
        call.upcoming = None
        try:
            for request in call.requests:
                request.call = call
                if not request.done:
                    call.upcoming = request
                    return True
                call.deliver(request.event())
        except Exception as error:
            self.fail(call, error)
        if not call.running and not call.cancelled:
            call.deliver(None)
        return False
