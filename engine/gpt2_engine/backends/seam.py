"""All that the scheduler knows of a backend, and all that a backend knows of requests."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2_engine.weights import Config, Floats

Precision = Literal["fp32", "half", "int8"]

# Applied in this order: add `bias`, push towards -inf by the factor `penalty`, subtract `cost`.
EDIT = np.dtype([("token", np.int32), ("bias", np.float32), ("penalty", np.float32), ("cost", np.float32)])
EMBEDDED = -1  # stands in a span for a token that is given as an embedding


class Rule(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0  # 0 keeps all


class Query(NamedTuple):
    """What is asked of one row of logits."""

    token: int = -1  # the token to report on, or -1 to choose one
    logprobs: int = -1  # how many alternatives to report, or -1 for no statistics at all
    rule: Rule = Rule()
    key: int = 0  # 64 bits that fix the noise; the next token's key is one more
    edits: NDArray[Any] | None = None  # of EDIT, at most one for a token
    noise: Floats | None = None  # [vocab] of Gumbel noise, instead of the key's


class Answer(NamedTuple):
    """The statistics are of the logits before edits and rule."""

    token: int  # -1 if the logits are not finite
    rank: int = 0
    logprob: float = 0.0
    entropy: float = 0.0
    lead: float = math.inf  # of a chosen token over the runner-up, in logits; the GPU does not report it
    alternatives: Sequence[tuple[int, float]] = ()  # (token, logprob) in any order


class Want(IntEnum):
    HIDDEN = 0
    LOGITS = 1
    ANSWERS = 2


@dataclass(slots=True)
class Span:
    """Consecutive new tokens of one sequence. Outputs are wanted for the last `wanted` of them."""

    tokens: list[int]
    start: int  # the cache slot of the first; it attends to all slots before it
    blocks: list[int]  # the sequence's block table
    wanted: int = 0
    want: Want = Want.ANSWERS
    queries: Sequence[Query] = ()  # one per wanted token, with Want.ANSWERS
    positions: Sequence[int] | None = None  # by default the slots
    embeddings: Floats | None = None  # [tokens, width], if the tokens are EMBEDDED

    def position_ids(self) -> Sequence[int]:
        return range(self.start, self.start + len(self.tokens)) if self.positions is None else self.positions


class Output(NamedTuple):
    answers: Sequence[Answer] = ()
    rows: Floats | None = None  # hidden states or logits


class Backend(ABC):
    """Owns the weights and the cache's memory. One thread uses it at a time."""

    config: Config
    description: str
    weight_bytes: int  # what a step reads
    block_size: int  # tokens in a cache block
    block_bytes: int
    block_count: int
    max_rows: int  # tokens in a step
    max_batch: int  # sequences of one call beyond which a step gains no efficiency
    speculates: bool = False  # whether extra rows leave the others' bits alone, and cost little
    steps_ahead: int = 1  # the most that `decode` takes

    @abstractmethod
    def step(self, spans: Sequence[Span], draft: bool = False) -> list[Output]:
        """Writes the spans' keys and values to the cache, and returns an output for each.

        With `draft`, the cheap copy of the model does it, on the same cache.
        """

    @abstractmethod
    def copy_block(self, source: int, target: int) -> None: ...

    def decode(self, spans: Sequence[Span], steps: int) -> list[list[int]]:
        """The next `steps` tokens of one-token spans, each chosen by its query and fed back in."""
        raise NotImplementedError

    def build_draft(self) -> Iterator[None]:
        """Makes the cheap copy, a little with each `next`. For backends that speculate."""
        raise NotImplementedError

    def bandwidth(self) -> float | None:
        """Bytes a second at which the weights can merely be read, if the backend can measure that."""
        return None

    def count_blocks(self, cache_memory: int | None, default_limit: int) -> int:
        """By default enough for 32 full windows if they fit in `default_limit` bytes, and never under one."""
        window = -(-self.config.n_positions // self.block_size)
        if cache_memory is None:
            return max(window, min(max(32 * window, 8 * self.max_batch), default_limit // self.block_bytes))
        if cache_memory < self.block_bytes:
            raise ValueError(
                f"cache_memory={cache_memory} holds no block: give at least {self.block_bytes} bytes"
            )
        return cache_memory // self.block_bytes
