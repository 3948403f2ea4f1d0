"""Turns the engine's chunks into OpenAI's choices."""

from collections.abc import Sequence
from typing import Any

from gpt2_engine.results import Chunk, TokenLogprobs
from gpt2_engine.server.orders import Order
from gpt2_engine.server.spelling import Spelling
from gpt2_engine.text import Detokenizer

LEAST_LOGPROB = -3.4e38  # JSON has no infinity


class Choice:
    """Writes the chunks of one completion, in order."""

    def __init__(self, order: Order, spelling: Spelling, prompt_number: int) -> None:
        body = order.body
        self._spelling = spelling
        self._prompt = order.job.prompts[prompt_number]
        self._echo = body.echo  # until the first chunk is written
        self._wants_logprobs = body.logprobs is not None
        text = order.texts[prompt_number]
        if text is None and (self._echo or self._wants_logprobs):
            # Half a character at the end of the ids is left to the new text, which completes it.
            text = Detokenizer(spelling.tokenizer, []).push(self._prompt, last=not body.max_tokens)
        self._prompt_text = text or ""
        self._offset = len(self._prompt_text)  # offsets count from the prompt's start, echoed or not
        self._follower = Detokenizer(spelling.tokenizer, self._prompt) if self._wants_logprobs else None

    def write(self, chunk: Chunk, index: int) -> dict[str, Any]:
        echo, self._echo = self._echo, False
        return {
            "index": index,
            "text": (self._prompt_text if echo else "") + (chunk.text or ""),
            "logprobs": self._follower and self._logprobs(chunk, self._follower, echo),
            "finish_reason": chunk.finish_reason,
        }

    def _logprobs(self, chunk: Chunk, follower: Detokenizer, echo: bool) -> dict[str, Any]:
        tokens = chunk.token_ids
        entries: list[TokenLogprobs | None] = list(chunk.logprobs or ())
        *offsets, self._offset = _offsets(follower, tokens, self._offset)
        if echo:
            tokens = self._prompt + tokens
            entries = [None, *(chunk.prompt_logprobs or ()), *entries]
            offsets = _offsets(Detokenizer(self._spelling.tokenizer, []), self._prompt, 0)[:-1] + offsets
        return {
            "tokens": [self._spelling.names[token] for token in tokens],
            "token_logprobs": [entry and max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and the actual one."""
        names = self._spelling.names
        top = entry.top | {entry.token_id: entry.logprob}
        return {names[token]: max(logprob, LEAST_LOGPROB) for token, logprob in top.items()}


def _offsets(detokenizer: Detokenizer, tokens: Sequence[int], start: int) -> list[int]:
    """The character at which each token begins, and the one at which the last ends."""
    offsets = [start]
    for token in tokens:
        offsets.append(offsets[-1] + len(detokenizer.push([token])))
    return offsets
