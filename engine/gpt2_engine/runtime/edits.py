"""Turns biases, penalties and bans into the sparse logit edits that backends apply."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2_engine.backends.seam import EDIT
from gpt2_engine.options import Options


def _penalises(options: Options) -> bool:
    return bool(options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty)


class Edits:
    """Follows one sequence, at a cost per token that does not grow with its length."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._history = list(prompt)
        self._prompt_length = len(prompt)
        self._penalises = _penalises(options)
        self._table = _Table()
        for token, bias in options.logit_bias.items():
            self._table.row(token)[1] = bias
        if options.repetition_penalty != 1:
            for token in set(prompt):
                self._table.row(token)[2] = options.repetition_penalty
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for gram in self._ngrams(prompt):
            self._followers[gram[:-1]].add(gram[-1])

    @staticmethod
    def needed(options: Options) -> bool:
        bans = options.no_repeat_ngram_size or (options.min_new_tokens and options.end_tokens)
        return bool(_penalises(options) or options.logit_bias or bans)

    def append(self, token: int) -> None:
        self._history.append(token)
        self._count(self._table, token)
        for gram in self._ngrams(self._history[-self._options.no_repeat_ngram_size or len(self._history) :]):
            self._followers[gram[:-1]].add(gram[-1])

    def after(self, guess: Sequence[int]) -> NDArray[Any]:
        """The edits for the token that would follow the sequence and then `guess`."""
        options, table = self._options, self._table.copy()
        for token in guess:
            self._count(table, token)
        banned: set[int] = set()
        if len(self._history) + len(guess) - self._prompt_length < options.min_new_tokens:
            banned |= options.end_tokens
        if size := options.no_repeat_ngram_size:
            recent = [*self._history[-size:], *guess]
            stem = tuple(recent[max(0, len(recent) - size + 1) :])
            banned |= self._followers.get(stem, set())
            banned |= {gram[-1] for gram in self._ngrams(recent) if gram[:-1] == stem}
        for token in banned:
            table.row(token)[1] = -math.inf
        return table.edits()

    def _count(self, table: "_Table", token: int) -> None:
        if self._penalises:
            options, row = self._options, table.row(token)
            times = table.times[token] = table.times.get(token, 0) + 1
            row[2:] = options.repetition_penalty, options.presence_penalty + times * options.frequency_penalty

    def _ngrams(self, tokens: Sequence[int]) -> Iterable[tuple[int, ...]]:
        size = self._options.no_repeat_ngram_size
        return (tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)) if size else ()


class _Table:
    """One edit per token, as rows of four floats of which the first holds the bits of the id."""

    def __init__(self) -> None:
        self.times: dict[int, int] = {}  # how often a token has been generated
        self._row_of: dict[int, int] = {}
        self._rows = np.empty((16, 4), np.float32)

    def row(self, token: int) -> NDArray[np.float32]:
        if token not in self._row_of:
            at = self._row_of[token] = len(self._row_of)
            if at == len(self._rows):
                self._rows = np.concatenate([self._rows, self._rows])
            self._rows.view(EDIT)[at] = (token, 0, 1, 0)
        row: NDArray[np.float32] = self._rows[self._row_of[token]]
        return row

    def copy(self) -> "_Table":
        twin = _Table()
        twin.times, twin._row_of, twin._rows = self.times.copy(), self._row_of.copy(), self._rows.copy()
        return twin

    def edits(self) -> NDArray[Any]:
        return self._rows[: len(self._row_of)].view(EDIT)[:, 0]
