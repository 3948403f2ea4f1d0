"""Cuts texts of any length into windows to score, and puts the answers back in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from gpt2_engine.prompts import Prompt, Vocabulary, check_text
from gpt2_engine.results import Score
from gpt2_engine.runtime.client import Client
from gpt2_engine.runtime.requests import Scoring
from gpt2_engine.text import encode_in_pieces

GROUP_TOKENS = 4096  # sent to the loop at once: enough for full steps, few enough to report progress

Offsets = list[tuple[int, int] | None]


@dataclass
class Piece:
    """The tokens of a text that one window reports on."""

    text_number: int
    request: Scoring
    offsets: Offsets


class Scorer:
    def __init__(self, client: Client, vocabulary: Vocabulary, window: int, stride: int) -> None:
        self._client, self._vocabulary = client, vocabulary
        self._window, self._stride = window, stride
        tokenizer = vocabulary.tokenizer
        self._spell = cache(lambda token: tokenizer and tokenizer.decode([token], skip_special_tokens=False))

    def run(self, texts: Iterable[tuple[list[int], Prompt]]) -> Iterator[tuple[int, Score]]:
        """Scores (context, text) pairs, a window at a time. Every text gives at least one score."""
        group: list[Piece] = []
        size = 0
        for number, (context, text) in enumerate(texts):
            for piece in self._pieces(number, context, text):
                group.append(piece)
                size += len(piece.request.ids) + 1
                if size >= GROUP_TOKENS:
                    yield from self._scores(group)
                    group, size = [], 0
        yield from self._scores(group)

    def _tokens(self, text: Prompt) -> Iterator[tuple[list[int], Offsets]]:
        if not isinstance(text, str):
            ids = self._vocabulary.ids(text)
            for at in range(0, len(ids), GROUP_TOKENS):
                yield (part := ids[at : at + GROUP_TOKENS]), [None] * len(part)
            return
        for at, piece in encode_in_pieces(
            self._vocabulary.need_tokenizer("text"), check_text(text, "the text")
        ):
            offsets: Offsets = [(at + start, at + end) for start, end in piece.offsets]
            yield self._vocabulary.checked(piece.ids, "the tokenised text"), offsets

    def _pieces(self, number: int, context: list[int], text: Prompt) -> Iterator[Piece]:
        """Windows start `stride` apart, and each reports on the tokens that no earlier one has reached."""
        ids: list[int] = context[-(self._window - 1) :]  # from the current window's start on
        known = len(ids)  # how many of them need no report
        offsets: Offsets = []  # of the others

        def piece(end: int) -> Piece:
            return Piece(number, Scoring(ids[:end], max(known, 1)), offsets[: end - known])

        first = True
        for more_ids, more_offsets in self._tokens(text):
            ids += more_ids
            offsets += more_offsets
            while len(ids) > self._window:
                # A context gives way to its text: if the text fits in the window, all of it is seen at once.
                surplus = min(len(ids) - self._window, known - min(known, self._window // 2)) if first else 0
                first = False
                if not surplus:
                    yield piece(self._window)
                    del offsets[: self._window - known]
                    known, surplus = self._window, self._stride
                del ids[:surplus]
                known -= surplus
        yield piece(len(ids))

    def _scores(self, group: list[Piece]) -> Iterator[tuple[int, Score]]:
        for _ in self._client.run(piece.request for piece in group):
            pass
        for piece in group:
            answers, ids = piece.request.answers, piece.request.ids
            ids = ids[len(ids) - len(piece.offsets) :]
            blank = [None] * (len(ids) - len(answers))
            yield (
                piece.text_number,
                Score(
                    ids,
                    list(map(self._spell, ids)),
                    piece.offsets,
                    [*blank, *(answer.logprob for answer in answers)],
                    [*blank, *(answer.rank for answer in answers)],
                    [*blank, *(answer.entropy for answer in answers)],
                ),
            )
