"""Text to tokens, and tokens to text as they arrive."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from os.path import commonprefix

from tokenizers import Encoding, Tokenizer

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
CONTEXT = 4  # tokens decoded again for their effect on the next: a character has at most four bytes
PIECE = 1 << 15  # characters tokenised at once; an Encoding takes some 100 bytes for each
WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")


def encode_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, Encoding]]:
    """The encodings of consecutive pieces, each with its first character, cut where that changes no token."""

    def encode(start: int, end: int) -> Encoding:
        return tokenizer.encode(text[start:end], add_special_tokens=False)

    def is_clean(cut: int) -> bool:
        return bool(encode(cut - 64, cut + 64).ids == encode(cut - 64, cut).ids + encode(cut, cut + 64).ids)

    start = 0
    while start < len(text):
        cuts = (match.start() for match in islice(WORD_END.finditer(text, start + PIECE), 100))
        end = next(filter(is_clean, cuts), len(text))
        yield start, encode(start, end)
        start = end


class Detokenizer:
    """Turns new tokens into pieces of text that hold no half character and no part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._longest_stop = max(map(len, stop), default=0)
        self._recent = list(prompt[-CONTEXT:])
        self._shown = self._decode()  # the part of the recent tokens' text that is accounted for
        self._held = ""  # may be the start of a stop string
        self.stopped = False

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that `tokens` make certain; with `last`, all that is left."""
        if self.stopped:
            return ""
        self._recent += tokens
        text = self._decode()
        whole = text if last else text.removesuffix(UNFINISHED)
        # A prompt may end in half a character, which is new text once it is whole.
        known = len(commonprefix([self._shown, text]))  # noqa: RUF071 (characters are meant)
        piece = whole[known:]
        if len(self._recent) > 4 * CONTEXT:
            del self._recent[: -2 * CONTEXT]
            self._shown = self._decode()[: len(whole) - len(text) or None]
        elif piece:
            self._shown = whole
        return self._cut(piece, last) if self._stop else piece

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._recent, skip_special_tokens=False))

    def _cut(self, piece: str, last: bool) -> str:
        text = self._held + piece
        if matches := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        starts = () if last else range(max(0, len(text) - self._longest_stop + 1), len(text))
        safe = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]
