"""Runs an order on the engine, and yields the reply's bytes."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json

from gpt2_engine.engine import Engine
from gpt2_engine.results import Chunk
from gpt2_engine.server.choices import Choice
from gpt2_engine.server.errors import ApiError
from gpt2_engine.server.metrics import Metrics
from gpt2_engine.server.orders import Order
from gpt2_engine.server.spelling import Spelling

logger = logging.getLogger("gpt2_engine.server")

MOST_INLINE_LOGPROBS = 1000  # more take milliseconds to write, so a thread does it while streams go on


class Completer:
    def __init__(
        self, engine: Engine, name: str, spelling: Spelling, metrics: Metrics, stream_interval: float
    ) -> None:
        self._engine, self._name, self._spelling = engine, name, spelling
        self._metrics, self._interval = metrics, stream_interval

    async def whole(self, order: Order) -> AsyncGenerator[bytes, None]:
        """One JSON object. Nothing is yielded until all is known, so a failure still sets the status."""
        n, samples = order.body.n, order.job.options.n
        choices = [b""] * (len(order.job.prompts) * n)
        rivals: defaultdict[int, list[Chunk]] = defaultdict(list)
        made = 0
        async with aclosing(self._chunks(order)) as chunks:
            async for chunk in chunks:
                made += len(chunk.token_ids)
                number = chunk.index // samples
                placed = [(chunk.index, chunk)]
                if samples > n:
                    rivals[number].append(chunk)
                    if len(rivals[number]) < samples:
                        continue
                    placed = list(enumerate(sorted(rivals.pop(number), key=_rank)[:n], number * n))
                for index, kept in placed:
                    choices[index] = await _written(Choice(order, self._spelling, number), kept, index)
        yield b'%b%b],"usage":%b}' % (self._opening(), b",".join(choices), _usage(order, made))

    async def events(self, order: Order) -> AsyncGenerator[bytes, None]:
        """Server-sent events."""
        opening, counts = b"data: " + self._opening(), order.body.stream_options.include_usage
        closing = b'],"usage":null}\n\n' if counts else b"]}\n\n"
        choices: dict[int, Choice] = {}
        made = 0
        try:
            async with aclosing(self._chunks(order)) as chunks:
                async for chunk in chunks:
                    made += len(chunk.token_ids)
                    index = chunk.index
                    choice = choices.pop(index, None) or Choice(order, self._spelling, index // order.body.n)
                    if not chunk.finish_reason:
                        choices[index] = choice
                    yield opening + await _written(choice, chunk, index) + closing
        except ApiError as error:  # the status has been sent
            ending = b"data: %b\n\n" % to_json(error.body)
        else:
            ending = b'%b],"usage":%b}\n\n' % (opening, _usage(order, made)) if counts else b""
        yield ending + b"data: [DONE]\n\n"

    async def _chunks(self, order: Order) -> AsyncGenerator[Chunk, None]:
        metrics, stream = self._metrics, order.body.stream
        metrics.prompt_tokens.inc(sum(map(len, order.job.prompts)))
        began, first = time.perf_counter(), stream
        requests = order.job.requests(interval=self._interval)
        try:
            async with aclosing(self._engine.client.arun(requests, stream)) as chunks:
                async for chunk in chunks:
                    if first:
                        metrics.first_token_seconds.observe(time.perf_counter() - began)
                        first = False
                    metrics.completion_tokens.inc(len(chunk.token_ids))
                    yield chunk
        except Exception as error:
            logger.exception("the engine failed")
            metrics.failures.inc()
            raise ApiError(f"the engine failed: {error}", status=500) from error
        metrics.completion_seconds.observe(time.perf_counter() - began)

    def _opening(self) -> bytes:
        """A reply, up to its first choice."""
        head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._name,
            "choices": [],
        }
        return to_json(head).removesuffix(b"]}")


async def _written(choice: Choice, chunk: Chunk, index: int) -> bytes:
    def write() -> bytes:
        return to_json(choice.write(chunk, index))

    size = sum(len(part) * (len(part[0].top) + 1) for part in (chunk.logprobs, chunk.prompt_logprobs) if part)
    return write() if size <= MOST_INLINE_LOGPROBS else await asyncio.to_thread(write)


def _rank(chunk: Chunk) -> tuple[float, int]:
    """For best_of: the highest mean log-probability comes first."""
    logprobs = [entry.logprob for entry in chunk.logprobs or ()]
    return -sum(logprobs) / max(len(logprobs), 1), chunk.index


def _usage(order: Order, made: int) -> bytes:
    given = sum(map(len, order.job.prompts))
    return to_json({"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made})
