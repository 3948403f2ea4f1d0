"""The decoding options, checked before any work starts."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from gpt2_engine.backends.seam import Rule
from gpt2_engine.prompts import Vocabulary, check_text, is_integer

Overflow = Literal["slide", "shift", "error"]
MOST_SAMPLES = 100_000


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. None means the default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    logit_bias: Mapping[int, float] | None
    min_new_tokens: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool | None
    n: int | None
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    overflow: Overflow | None


@dataclass(frozen=True)
class Options:
    max_new_tokens: int
    rule: Rule
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    logit_bias: dict[int, float]
    min_new_tokens: int
    stop: tuple[str, ...]
    end_tokens: frozenset[int]
    n: int
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    overflow: Overflow


def whole_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if not least <= value <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return int(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(value)}")
    return value


def _number(name: str, value: Any, need: str, holds: Callable[[float], bool]) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
    if not holds(value):  # type: ignore[arg-type]
        raise ValueError(f"{name} must be {need}, not {value}")
    return float(value)


def _items(name: str, value: Any, need: str) -> list[Any]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be {need}, not {reprlib.repr(value)}")
    return list(value)


def _is_moderate(value: float) -> bool:
    return abs(value) <= 1e30  # leaves room in fp32


def parse_options(arguments: Mapping[str, Any], vocabulary: Vocabulary) -> Options:
    known = list(GenerateOptions.__annotations__)
    for name in arguments.keys() - set(known):
        close = difflib.get_close_matches(name, known, 1)
        raise TypeError(
            f"unknown option {name!r}; " + (f"did you mean {close[0]!r}?" if close else f"use {known}")
        )
    given = {name: value for name, value in arguments.items() if value is not None}

    def count(name: str, default: int, least: float = 0, most: float = math.inf) -> int:
        return whole_number(name, given.get(name, default), least, most)

    def optional(name: str, least: float, most: float) -> int | None:
        return count(name, 0, least, most) if name in given else None

    def number(name: str, default: float, need: str, holds: Callable[[float], bool]) -> float:
        return _number(name, given.get(name, default), need, holds)

    samples = bool(given.keys() & {"top_k", "top_p", "min_p"})
    temperature = number(
        "temperature", float(samples), "from 0 to 1e30", lambda t: t >= 0 and _is_moderate(t)
    )
    top_k = count("top_k", 0)
    rule = Rule(
        temperature if temperature > 1e-38 else 0.0,  # smaller ones are not normal fp32 numbers
        max(number("top_p", 1.0, "above 0 and at most 1", lambda p: 0 < p <= 1), 1e-30),
        number("min_p", 0.0, "from 0 to 1", lambda p: 0 <= p <= 1),
        top_k if top_k < vocabulary.size else 0,
    )
    end_tokens = vocabulary.checked(
        _items("stop_token_ids", given.get("stop_token_ids", ()), "a list of ids"), "stop_token_ids"
    )
    if not one_of("ignore_eos", given.get("ignore_eos", False), (True, False)):
        end_tokens += vocabulary.end_tokens
    return Options(
        max_new_tokens=count("max_new_tokens", 64),
        rule=rule,
        repetition_penalty=number(
            "repetition_penalty", 1.0, "from 1e-30 to 1e30", lambda p: 1e-30 <= p <= 1e30
        ),
        presence_penalty=number("presence_penalty", 0.0, "from -1e30 to 1e30", _is_moderate),
        frequency_penalty=number("frequency_penalty", 0.0, "from -1e30 to 1e30", _is_moderate),
        no_repeat_ngram_size=count("no_repeat_ngram_size", 0),
        logit_bias=_logit_bias(given.get("logit_bias", {}), vocabulary),
        min_new_tokens=count("min_new_tokens", 0),
        stop=_stop_strings(given.get("stop", ()), vocabulary),
        end_tokens=frozenset(end_tokens),
        n=count("n", 1, 1, MOST_SAMPLES),
        seed=optional("seed", -(2**63), 2**64 - 1),
        logprobs=optional("logprobs", 0, vocabulary.size),
        prompt_logprobs=optional("prompt_logprobs", 0, vocabulary.size),
        overflow=one_of("overflow", given.get("overflow", "slide"), get_args(Overflow)),
    )


def _logit_bias(given: Any, vocabulary: Vocabulary) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not be {reprlib.repr(given)}")
    return {
        token: _number(
            f"logit_bias[{token}]", bias, "up to 1e30, or -inf", lambda b: b == -math.inf or _is_moderate(b)
        )
        for token, bias in zip(vocabulary.checked(list(given), "logit_bias"), given.values(), strict=True)
    }


def _stop_strings(given: Any, vocabulary: Vocabulary) -> tuple[str, ...]:
    strings = [given] if isinstance(given, str) else _items("stop", given, "a string or a list of strings")
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop takes strings, not {reprlib.repr(string)}; ids go in stop_token_ids")
        if not string:
            raise ValueError("stop holds '', which matches at once; remove it")
        check_text(string, "a stop string")
        vocabulary.need_tokenizer("stop strings")
    return tuple(strings)
