"""Guesses that a sequence will go on as it did the last time that it ended this way."""

import sys
from bisect import bisect_right
from collections.abc import Sequence

MATCH_LENGTHS = (1, 2, 3, 4, 8, 16)
FIRST_CHANCES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)  # that the next token follows a match of each length
LEARNING_RATE = 0.12
LEAST_CHANCE = 0.05  # that makes a guess worth listing

Offer = tuple[list[int], list[float]]  # tokens, and for each the chance of being right so far


class Lookup:
    """Searches the tokens as a string of one character each, and learns how far this sequence repeats."""

    def __init__(self) -> None:
        self._text = ""
        self._chances = list(FIRST_CHANCES)

    def follow(self, tokens: Sequence[int]) -> None:
        """Catches up with the sequence. Its latest tokens show what lookup would have got right."""
        skipped = max(len(self._text), len(tokens) - MATCH_LENGTHS[-1] * 2)
        text = self._text + _as_text(tokens[len(self._text) : skipped])
        for character in _as_text(tokens[skipped:]):
            kind, after = _match(text)
            if after:
                self._chances[kind] += LEARNING_RATE * ((text[after] == character) - self._chances[kind])
            text += character
        self._text = text

    def guess(self, ahead: Sequence[int], most: int) -> Offer:
        """What would follow the sequence and `ahead`."""
        text = self._text + _as_text(ahead)
        kind, after = _match(text)
        tokens: list[int] = []
        chances: list[float] = []
        chance = 1.0
        while after and len(tokens) < most:
            chance *= self._chances[bisect_right(MATCH_LENGTHS, MATCH_LENGTHS[kind] + len(tokens)) - 1]
            if chance < LEAST_CHANCE:
                break
            tokens.append(ord(text[after + len(tokens) % (len(text) - after)]))  # a loop goes round again
            chances.append(chance)
        return tokens, chances


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(min(token, sys.maxunicode)) for token in tokens])


def _match(text: str) -> tuple[int, int]:
    """Which of MATCH_LENGTHS is the longest ending that occurs earlier, and where it last ended; or 0."""
    found = 0, 0
    for kind, length in enumerate(MATCH_LENGTHS):
        at = text.rfind(text[-length:], 0, len(text) - 1)
        if at < 0 or not text:
            break
        found = kind, at + length
    return found
