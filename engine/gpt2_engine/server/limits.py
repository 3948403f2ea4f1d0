"""How much one request, and all of them together, may ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpt2_engine.options import whole_number
from gpt2_engine.server.errors import ApiError

# Seconds between a stream's events. An event costs the server and its client about as much CPU as a token
# costs a batch, and readers see no difference at 25 a second.
STREAM_INTERVAL = 0.04


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 8 << 20
    max_prompts: int = 4096  # each counted n times
    max_n: int = 128
    max_stops: int = 256
    max_stop_length: int = 1024
    max_logit_bias: int = 2048
    max_logprobs: int = 100
    max_request_tokens: int = 1 << 20  # prompt and new, over all choices
    max_reply_logprobs: int = 1 << 21
    max_queue: int = 1024  # requests running or waiting
    max_queue_bytes: int = 1 << 30
    max_stall_seconds: int = 30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole_number(name, value, 1)

    def check(self, limit: str, amount: int, what: str, param: str | None = None, status: int = 400) -> None:
        if amount > (most := getattr(self, limit)):
            message = f"{what} is {amount}, and this server's limit ({limit}) is {most}"
            raise ApiError(message, param, "limit_exceeded", status)


class Queue:
    """Counts the requests in the server, and the memory promised to them. Only the event loop uses it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.length = self.bytes = 0

    @contextmanager
    def enter(self) -> Iterator["Place"]:
        if self.length >= self.limits.max_queue:
            raise _full(f"{self.length} requests")
        place = Place(self)
        self.length += 1
        try:
            yield place
        finally:
            self.length -= 1
            self.bytes -= place.bytes


@dataclass
class Place:
    """One request's share of the queue."""

    queue: Queue
    bytes: int = 0

    def claim(self, size: int) -> None:
        """A request that is alone always fits, or it would be told to retry for ever."""
        queue = self.queue
        if queue.length > 1 and queue.bytes + size > queue.limits.max_queue_bytes:
            raise _full(f"{queue.bytes} bytes of work")
        self.bytes += size
        queue.bytes += size


def _full(amount: str) -> ApiError:
    return ApiError(f"the queue is full, with {amount}; try again shortly", code="queue_full", status=429)
