"""What the engine's calls return."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

FinishReason = Literal["stop", "length"]


class TokenLogprobs(NamedTuple):
    """One token under the model's own distribution, before penalties, temperature and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest ids, best first


@dataclass
class Completion:
    """The new part only. An end token is the last of `token_ids`, but is not in `text`."""

    text: str | None  # None without a tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # from the prompt's second token on


@dataclass
class Chunk:
    """What a stream has gained. The last chunk of each completion has a `finish_reason`."""

    index: int  # prompt number * n + sample number
    text: str | None
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first chunk

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(self.text, self.token_ids, self.finish_reason, self.logprobs, self.prompt_logprobs)


@dataclass
class Score:
    """One entry per token of a text, in nats. The figures are None where nothing precedes the token."""

    token_ids: list[int] = field(default_factory=list)
    tokens: list[str | None] = field(default_factory=list)  # None without a tokenizer
    offsets: list[tuple[int, int] | None] = field(default_factory=list)  # None for a text given as ids
    logprobs: list[float | None] = field(default_factory=list)
    ranks: list[int | None] = field(default_factory=list)  # 1 for the likeliest token
    entropies: list[float | None] = field(default_factory=list)

    @property
    def count(self) -> int:
        """The number of tokens that have figures."""
        return len(self.logprobs) - self.logprobs.count(None)

    @property
    def total(self) -> float:
        return math.fsum(logprob for logprob in self.logprobs if logprob is not None)

    @property
    def perplexity(self) -> float | None:
        return perplexity(self.total, self.count)

    @property
    def is_greedy(self) -> bool:
        return all(rank in (1, None) for rank in self.ranks)

    def __iadd__(self, more: Self) -> Self:
        for name, values in vars(self).items():
            values += getattr(more, name)
        return self


def perplexity(total: float, count: int) -> float | None:
    """From the summed log-probability of `count` tokens; None if there are none."""
    return math.exp(min(-total / count, 709.0)) if count else None
