"""A request is tokens known and tokens cached; it says what it wants of the rows in between."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2_engine.backends.seam import EMBEDDED, Answer, Output, Query, Span, Want
from gpt2_engine.runtime.blocks import Table
from gpt2_engine.weights import Floats


@dataclass(eq=False)
class Call:
    """One caller's requests. They are made as they are admitted, on the loop's thread."""

    requests: Iterator["Request"]
    deliver: Callable[[Any], None]  # gets each event, then None or the exception that ended the call
    streaming: bool = False
    cancelled: bool = False
    running: int = 0
    upcoming: "Request | None" = None


class Request(ABC):
    call: Call
    plain = True  # ids at their default positions, which other requests may share
    keeps_table = False

    def __init__(self, tokens: list[int], first_wanted: int) -> None:
        self.tokens = tokens
        self.first_wanted = first_wanted  # the first row whose output is wanted
        self.most_tokens = len(tokens)  # that it will ever cache
        self.table = Table()
        self.done = first_wanted >= len(tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.table.cached

    def span(self, count: int) -> Span:
        """The next `count` tokens."""
        start = self.table.cached
        wanted = max(0, start + count - max(start, self.first_wanted))
        return Span(self.tokens[start : start + count], start, self.table.blocks, wanted)

    @abstractmethod
    def record(self, span: Span, output: Output) -> None:
        """Takes the output for a span, and advances `table.cached`."""

    def event(self) -> Any:
        """What there is to tell the caller after a step, if anything."""
        return self if self.done else None

    def advance(self, span: Span) -> None:
        self.table.cached += len(span.tokens)
        self.done = not self.pending


def checked(answers: Sequence[Answer]) -> Sequence[Answer]:
    for answer in answers:
        if answer.token < 0:
            raise FloatingPointError(
                "the model's logits are not finite; check its weights, or use precision='fp32'"
            )
    return answers


class Scoring(Request):
    """Reports on `ids[first:]`, each given the ids before it."""

    def __init__(self, ids: list[int], first: int, alternatives: int = 0) -> None:
        super().__init__(ids[:-1], first - 1)
        self.ids = ids
        self.answers: list[Answer] = []
        self._alternatives = alternatives

    def span(self, count: int) -> Span:
        span = super().span(count)
        end = span.start + count + 1
        span.queries = [Query(token, self._alternatives) for token in self.ids[end - span.wanted : end]]
        return span

    def record(self, span: Span, output: Output) -> None:
        self.answers += checked(output.answers)
        self.advance(span)


class Reading(Request):
    """Fills `out` with the hidden states or logits of the last `len(out)` inputs: ids or embeddings.

    With a `table`, the inputs continue what it holds, and it stays the caller's.
    """

    def __init__(
        self,
        inputs: list[int] | Floats,
        want: Want,
        out: Floats,
        positions: list[int] | None = None,
        table: Table | None = None,
    ) -> None:
        self._past = table.cached if table else 0
        self._embeddings = None if isinstance(inputs, list) else inputs
        tokens = [EMBEDDED] * self._past + (inputs if isinstance(inputs, list) else [EMBEDDED] * len(inputs))
        super().__init__(tokens, len(tokens) - len(out))
        if table:
            self.table, self.keeps_table, self.done = table, True, not len(inputs)
        self._want, self._out, self._positions = want, out, positions
        default_positions = positions is None or positions == list(range(len(tokens)))
        self.plain = default_positions and not self._past and self._embeddings is None

    def span(self, count: int) -> Span:
        span = super().span(count)
        span.want = self._want
        inputs = slice(span.start - self._past, span.start - self._past + count)
        span.positions = None if self._positions is None else self._positions[inputs]
        span.embeddings = None if self._embeddings is None else self._embeddings[inputs]
        return span

    def record(self, span: Span, output: Output) -> None:
        self.advance(span)
        if span.wanted:
            end = self.table.cached - self.first_wanted
            self._out[end - span.wanted : end] = output.rows
