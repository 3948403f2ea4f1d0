"""Checks callers' prompts and turns them into token ids."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from tokenizers import Tokenizer

from gpt2_engine.text import encode_in_pieces
from gpt2_engine.weights import Config

Prompt: TypeAlias = Any  # a string, or token ids as a list, an array or a 1-D tensor
END_OF_TEXT = "<|endoftext|>"


def is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and getattr(value, "ndim", 0) == 0


def check_text(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} has the lone surrogate {text[error.start]!r} at character {error.start}; "
            "decode its source as UTF-8, or remove it"
        ) from None
    return text


def split_prompts(given: Any) -> tuple[list[Prompt], bool]:
    """The prompts in an argument, and whether it was a list of them rather than one."""
    if hasattr(given, "tolist"):
        if getattr(given, "ndim", None) == 1 and len(given) == 0:
            return [[]], False
        given = given.tolist()
    if isinstance(given, str):
        return [given], False
    items = _listed(given)
    return ([items], False) if items and is_integer(items[0]) else (items, True)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, bytes | bytearray | Mapping | Set) or not isinstance(given, Iterable):
        raise TypeError(f"a prompt is a string or a sequence of token ids, not {reprlib.repr(given)}")
    return list(given)


class Vocabulary:
    """A model's token ids, with the text for them if there is a tokenizer."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None) -> None:
        self.size = config.vocab_size
        self.tokenizer = tokenizer
        # The reference and nanoGPT have no special ids of their own.
        fallback = tokenizer.token_to_id(END_OF_TEXT) if tokenizer else None
        ends = config.eos_token_ids or (() if fallback is None else (fallback,))
        self.end_tokens = frozenset(token for token in ends if 0 <= token < self.size)
        self._start = fallback if config.bos_token_id is None else config.bos_token_id

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"this model has no tokenizer for {purpose}; load it with one, as in tokenizer='gpt2'"
            )
        return self.tokenizer

    def start(self) -> list[int]:
        if self._start is None:
            raise ValueError("this model has no start token; give it a prompt of at least one token")
        return self.checked([self._start], "the start token")

    def ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            pieces = encode_in_pieces(self.need_tokenizer("text"), check_text(prompt, "the text"))
            return self.checked([token for _, piece in pieces for token in piece.ids], "the tokenised text")
        return self.checked(_listed(prompt.tolist() if hasattr(prompt, "tolist") else prompt), "the prompt")

    def check(self, prompt: Prompt) -> None:
        """Raises what `ids` would, short of tokenising."""
        if isinstance(prompt, str):
            self.need_tokenizer("text")
            check_text(prompt, "the text")
        else:
            self.ids(prompt)

    def checked(self, ids: Sequence[Any], what: str) -> list[int]:
        if set(map(type, ids)) - {int}:
            if wrong := [item for item in ids if not is_integer(item)]:
                raise TypeError(f"{what} holds {reprlib.repr(wrong[0])}, but token ids are integers")
            ids = [operator.index(item) for item in ids]
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.size:
                raise ValueError(
                    f"{what} has the id {extreme}, but this model's ids are 0 to {self.size - 1}"
                )
        return list(ids)
