"""Recognises the calls to `generate` that the engine's own loop can run, and states them as its options.

It reads the processors and criteria that transformers has built, so an option that it does not know can only
send a call down the general path.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import transformers as hf

from gpt2_engine.dropins.core import Mask, to_numpy

# Each processor's stage in the engine's order. Bans commute with each other and with the penalty.
STAGES: dict[type, int] = {
    hf.RepetitionPenaltyLogitsProcessor: 0,
    hf.NoRepeatNGramLogitsProcessor: 0,
    hf.MinLengthLogitsProcessor: 0,
    hf.MinNewTokensLengthLogitsProcessor: 0,
    hf.SuppressTokensLogitsProcessor: 0,
    hf.TemperatureLogitsWarper: 1,
    hf.TopKLogitsWarper: 2,
    hf.TopPLogitsWarper: 3,
    hf.MinPLogitsWarper: 4,
}


def engine_options(
    processors: Iterable[Any], criteria: Iterable[Any], samples: bool, mask: Mask, vocab: int
) -> dict[str, Any] | None:
    """None if the engine's options cannot say exactly the same. `mask` is the prompts'."""
    width = mask.shape[1]
    stops: dict[type, Any] = {}
    for criterion in criteria:
        if type(criterion) not in (hf.MaxLengthCriteria, hf.EosTokenCriteria) or type(criterion) in stops:
            return None
        stops[type(criterion)] = criterion
    if hf.MaxLengthCriteria not in stops:
        return None

    def ids(tensor: Any) -> set[int]:
        return {token for token in tensor.flatten().tolist() if 0 <= token < vocab}

    ends = ids(stops[hf.EosTokenCriteria].eos_token_id) if hf.EosTokenCriteria in stops else set()
    options: dict[str, Any] = {
        "max_new_tokens": max(stops[hf.MaxLengthCriteria].max_length - width, 1),
        "stop_token_ids": ends,
        "min_new_tokens": 0,
        "temperature": 1.0,
    }
    kinds = [type(processor) for processor in processors]
    stages = [STAGES.get(kind, -1) for kind in kinds]
    if -1 in stages or stages != sorted(stages) or len(set(kinds)) < len(kinds):
        return None
    for processor in processors:
        if getattr(processor, "min_tokens_to_keep", 1) != 1:
            return None
        if getattr(processor, "filter_value", -math.inf) != -math.inf:
            return None
        if hasattr(processor, "eos_token_id") and ids(processor.eos_token_id) != ends:
            return None
        match processor:
            case hf.RepetitionPenaltyLogitsProcessor() if _skips_just_the_padding(processor, mask):
                options["repetition_penalty"] = processor.penalty
            case hf.NoRepeatNGramLogitsProcessor() if mask.all():  # its n-grams include padding
                options["no_repeat_ngram_size"] = processor.ngram_size
            case hf.MinLengthLogitsProcessor():
                options["min_new_tokens"] = max(options["min_new_tokens"], processor.min_length - width)
            case hf.MinNewTokensLengthLogitsProcessor():
                least = processor.prompt_length_to_skip + processor.min_new_tokens - width
                options["min_new_tokens"] = max(options["min_new_tokens"], least)
            case hf.SuppressTokensLogitsProcessor():
                options["logit_bias"] = dict.fromkeys(ids(processor.suppress_tokens), -math.inf)
            case hf.TemperatureLogitsWarper():
                options["temperature"] = processor.temperature
            case hf.TopKLogitsWarper():
                options["top_k"] = processor.top_k
            case hf.TopPLogitsWarper() if processor.top_p > 0:
                options["top_p"] = processor.top_p
            case hf.MinPLogitsWarper():
                options["min_p"] = processor.min_p
            case _:
                return None
    return options if samples else options | {"temperature": 0}


def _skips_just_the_padding(penalty: Any, mask: Mask) -> bool:
    skipped = penalty.prompt_ignore_length
    counts = to_numpy(skipped) if hasattr(skipped, "numpy") else np.array([skipped or 0])
    return bool(((np.arange(mask.shape[1]) >= counts[:, None]) == mask).all())
