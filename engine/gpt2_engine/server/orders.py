"""Checks a completions request against the limits and the model, before any work starts."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from gpt2_engine.engine import Engine, Job
from gpt2_engine.prompts import split_prompts
from gpt2_engine.server.errors import ApiError
from gpt2_engine.server.limits import Limits
from gpt2_engine.server.protocol import CompletionBody
from gpt2_engine.server.spelling import Spelling

ITEM_BYTES = 48  # about what a token or a log-probability takes while the server holds it
SAME_NAMES = {
    *("temperature", "top_p", "min_p", "seed", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "no_repeat_ngram_size"),
}


@dataclass
class Order:
    """A request that the engine will accept."""

    body: CompletionBody
    job: Job  # its n is the request's best_of
    texts: list[str | None]  # of the prompts that came as text
    bytes: int  # about the most memory that it will take


def make_order(body: CompletionBody, engine: Engine, spelling: Spelling, limits: Limits) -> Order:
    samples = _samples(body, limits)
    limits.check("max_logprobs", body.logprobs or 0, "logprobs", "logprobs")
    limits.check("max_stops", len(body.stop_token_ids), "the number of stop ids", "stop_token_ids")
    if body.suffix:
        raise ApiError("GPT-2 cannot fill in the middle of a text; leave suffix out", "suffix")
    try:
        given, _ = split_prompts(body.prompt)
        limits.check("max_prompts", len(given) * samples, "the number of prompts times n", "prompt")
        prompts, tokens = [], 0
        for prompt in given:
            prompts.append(_ids(prompt, body.max_tokens, engine, spelling))
            tokens += (len(prompts[-1]) + body.max_tokens) * samples
            limits.check("max_request_tokens", tokens, "the number of prompt and new tokens", "prompt")
    except (TypeError, ValueError) as error:
        raise ApiError(str(error), "prompt") from None
    reported = tokens if body.echo else len(prompts) * samples * body.max_tokens
    logprobs = 0 if body.logprobs is None else reported * (body.logprobs + 1)
    limits.check("max_reply_logprobs", logprobs, "the number of log-probabilities asked for", "logprobs")

    options = {name: getattr(body, name) for name in SAME_NAMES} | {
        "max_new_tokens": body.max_tokens,
        "min_new_tokens": body.min_tokens,
        "top_k": max(body.top_k, 0),
        "n": samples,
        "stop": _stop(body.stop, limits),
        "logit_bias": _logit_bias(body.logit_bias, limits),
        "logprobs": (body.logprobs or 0) if samples > body.n else body.logprobs,  # best_of ranks by them
        "prompt_logprobs": body.logprobs if body.echo else None,
        "overflow": "error",
    }
    try:
        job = engine.prepare(prompts, options)
    except (TypeError, ValueError) as error:
        named = (word for word in re.findall(r"\w+", str(error)) if word in CompletionBody.model_fields)
        raise ApiError(str(error), next(named, None)) from None
    texts = [prompt if isinstance(prompt, str) else None for prompt in given]
    return Order(body, job, texts, (tokens + logprobs) * ITEM_BYTES)


def _samples(body: CompletionBody, limits: Limits) -> int:
    limits.check("max_n", body.n, "n", "n")
    # 1 is the documented default, and some clients send it whatever n is.
    samples = body.n if body.best_of in (None, 1) else body.best_of or body.n
    limits.check("max_n", samples, "best_of", "best_of")
    if samples < body.n:
        raise ApiError(f"best_of is {samples}, but must be at least n, which is {body.n}", "best_of")
    if samples > body.n and body.stream:
        raise ApiError("best_of cannot be streamed, since the best is known only at the end", "best_of")
    return samples


def _ids(prompt: Any, new_tokens: int, engine: Engine, spelling: Spelling) -> list[int]:
    window = engine.config.n_positions
    if isinstance(prompt, str) and len(prompt) > window * spelling.longest:  # not worth tokenising
        size = f"{len(prompt)} characters"
    else:
        ids = engine.vocabulary.ids(prompt) or engine.vocabulary.start()
        if len(ids) + new_tokens - 1 <= window:  # the last token is never fed
            return ids
        size = f"{len(ids)} tokens"
    raise ApiError(
        f"a prompt of {size} and max_tokens={new_tokens} pass the model's window of {window} tokens; "
        f"shorten either (in lm-eval, set max_length={window})",
        "prompt",
        "context_length_exceeded",
    )


def _stop(given: Any, limits: Limits) -> list[Any]:
    strings = given if isinstance(given, list) else [given]
    limits.check("max_stops", len(strings), "the number of stop strings", "stop")
    longest = max((len(string) for string in strings if isinstance(string, str)), default=0)
    limits.check("max_stop_length", longest, "the length of a stop string", "stop")
    return strings


def _logit_bias(given: Any, limits: Limits) -> Any:
    if not isinstance(given, dict):
        return given  # the engine says what is wrong with it
    limits.check("max_logit_bias", len(given), "the size of logit_bias", "logit_bias")
    for key in given:
        if not re.fullmatch(r"-?[0-9]{1,20}", key):
            raise ApiError(f"logit_bias has the key {reprlib.repr(key)}, not a token id", "logit_bias")
    return {int(key): bias for key, bias in given.items()}
