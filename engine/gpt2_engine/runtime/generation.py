"""The request that grows: one sample of one prompt."""

import hashlib
import secrets
import time
from array import array
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from gpt2_engine.backends.seam import Answer, Output, Query, Span
from gpt2_engine.options import Options
from gpt2_engine.results import Chunk, FinishReason, TokenLogprobs
from gpt2_engine.runtime.edits import Edits
from gpt2_engine.runtime.lookup import Lookup
from gpt2_engine.runtime.requests import Request, checked
from gpt2_engine.text import Detokenizer
from gpt2_engine.weights import Floats


def noise_key(seed: int | None, prompt: Sequence[int], sample: int) -> int:
    """The key of a sample's first token. It has 63 bits, so that counting on from it cannot overflow."""
    if seed is None:
        return secrets.randbits(63)
    digest = hashlib.blake2b(
        f"{seed},{sample},".encode() + array("i", prompt).tobytes(), digest_size=8
    ).digest()
    return int.from_bytes(digest, "little") >> 1


def most_cached(prompt_length: int, options: Options, window: int) -> int:
    """The last new token is never fed to the model."""
    return min(prompt_length + options.max_new_tokens - 1, window)


class Generation(Request):
    def __init__(
        self,
        index: int,
        prompt: list[int],
        options: Options,
        window: int,
        tokenizer: Tokenizer | None,
        noise: Callable[[int], Floats] | None = None,  # the caller's noise for the n-th new token
        interval: float = 0.0,  # seconds between a stream's events, but for its first and last
    ) -> None:
        self.options = options
        self._index, self._window, self._noise = index, window, noise
        self._interval, self._due = interval, 0.0
        context = self._fitted(prompt) if options.max_new_tokens else prompt[:-1]
        super().__init__(context, len(context) - bool(options.max_new_tokens))
        self._given: list[int] = []  # with prompt_logprobs, the token after each row of the prompt
        if options.prompt_logprobs is not None:
            self._given, self.first_wanted, self.done = prompt[1:], 0, not context
        self.most_tokens = most_cached(len(prompt), options, window)
        self._key = noise_key(options.seed, prompt, index % options.n) if options.rule.temperature else 0
        self._edits = Edits(options, prompt) if Edits.needed(options) else None
        self._detokenizer = Detokenizer(tokenizer, prompt, options.stop) if tokenizer else None

        self.generated = 0
        self.guess: list[int] = []  # what speculation thinks comes next
        self.lookup = Lookup()
        self._finish_reason: FinishReason | None = None if options.max_new_tokens else "length"
        self._prompt_answers: list[Answer] | None = None if options.prompt_logprobs is None else []
        self._answers: list[Answer] = []  # since the last event, as are the next two
        self._undecoded: list[int] = []
        self._text = ""

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.pending == 1

    @property
    def room(self) -> int:
        """How many guessed tokens one step could use."""
        return min(self.options.max_new_tokens - self.generated - 1, self._window - len(self.tokens))

    @property
    def is_simple(self) -> bool:
        """Whether each query is the last with the next key, and only its token matters."""
        return self._edits is None and self._noise is None and self.options.logprobs is None

    def query(self, guess: Sequence[int], logprobs: int | None = None) -> Query:
        """For the token that would follow `guess`."""
        number = self.generated + len(guess)
        return Query(
            -1,
            -1 if logprobs is None else logprobs,
            self.options.rule,
            self._key + number,
            self._edits.after(guess) if self._edits else None,
            self._noise(number) if self._noise else None,
        )

    def span(self, count: int) -> Span:
        span = super().span(count)
        end = span.start + count
        alternatives = self.options.prompt_logprobs or 0
        queries = [Query(token, alternatives) for token in self._given[end - span.wanted : end]]
        if len(queries) < span.wanted:
            queries += [self.query(self.guess[:n], self.options.logprobs) for n in range(len(self.guess) + 1)]
        span.tokens += self.guess
        span.queries, span.wanted = queries, len(queries)
        return span

    def record(self, span: Span, output: Output) -> None:
        guess, self.guess = self.guess, []
        self.table.cached += len(span.tokens) - len(guess)
        answers = output.answers
        if self._given and self._prompt_answers is not None:
            given = sum(query.token >= 0 for query in span.queries)
            self._prompt_answers += checked(answers[:given])
            answers = answers[given:]
        # An answer counts if every guess before it was right; the rest of the cache will be overwritten.
        for answer, guessed in zip(answers, [*guess, -1], strict=False):
            self._append(*checked([answer]))
            if self._finish_reason or answer.token != guessed:
                break
            self.table.cached += 1
        self.done = self._finish_reason is not None and (self.generated > 0 or not self.pending)
        if len(self.tokens) > self._window and not self.done:
            self.tokens = self._fitted(self.tokens)
            self.table.cached, self.first_wanted, self.plain = 0, len(self.tokens) - 1, False
            self.lookup = Lookup()

    def event(self) -> Chunk | None:
        if not self.done and not (self.call.streaming and self._answers and self._tick()):
            return None
        self._decode(last=self.done)
        answers, prompt_answers, text = self._answers, self._prompt_answers, self._text
        self._answers, self._prompt_answers, self._text = [], None, ""
        return Chunk(
            self._index,
            text if self._detokenizer else None,
            [answer.token for answer in answers],
            self._finish_reason,
            None if self.options.logprobs is None else list(map(_logprobs, answers)),
            None if prompt_answers is None else list(map(_logprobs, prompt_answers)),
        )

    def _tick(self) -> bool:
        """Whether an event is due. All streams share the ticks, so one wake-up of a server serves a batch."""
        now = time.monotonic()
        due = now >= self._due
        if due and self._interval:
            self._due = now - now % self._interval + self._interval
        return due

    def _append(self, answer: Answer) -> None:
        self._given = []
        self._answers.append(answer)
        self.tokens.append(answer.token)
        self.generated += 1
        if self._edits:
            self._edits.append(answer.token)
        if answer.token in self.options.end_tokens:
            self._finish_reason = "stop"
            return
        if self.generated == self.options.max_new_tokens:
            self._finish_reason = "length"
        self._undecoded.append(answer.token)
        if self.options.stop:
            self._decode(last=False)

    def _decode(self, last: bool) -> None:
        if self._detokenizer:
            self._text += self._detokenizer.push(self._undecoded, last)
            if self._detokenizer.stopped:
                self._finish_reason = "stop"
        self._undecoded = []

    def _fitted(self, tokens: list[int]) -> list[int]:
        """A copy of as much of the end as the overflow rule keeps."""
        halve = self.options.overflow == "shift" and len(tokens) > self._window
        return tokens[-((self._window + 1) // 2 if halve else self._window) :]


def _logprobs(answer: Answer) -> TokenLogprobs:
    best_first = sorted(answer.alternatives, key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprobs(answer.token, answer.logprob, dict(best_first))
