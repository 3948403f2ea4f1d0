"""Where transformers' `generate` meets the engine: its own loop for plain calls, our cache for the rest."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import GenerateDecoderOnlyOutput

from gpt2_engine.dropins.core import Core, Mask, checked_ids, to_numpy
from gpt2_engine.dropins.noise import Source
from gpt2_engine.hf.cache import CACHE_NAME, EngineCache, adopted
from gpt2_engine.hf.plain_calls import engine_options
from gpt2_engine.runtime.sequences import Sequence

PLAIN_KEYWORDS = {CACHE_NAME, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"}
PER_STEP_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")

# `torch.set_num_threads` reaches the whole process; OpenMP's own setting is the calling thread's alone.
_set_openmp_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


@contextmanager
def serial_torch() -> Iterator[None]:
    """torch's workers spin after each parallel operation, on the cores that the engine's next step needs."""
    threads = torch.get_num_threads()
    try:
        _set_openmp_threads(1)
        yield
    finally:
        _set_openmp_threads(threads)


class EngineGeneration(GenerationMixin):
    _core: Core

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """transformers' `generate`, with the cache under either of its names."""
        caches = [keywords.pop(name, None) for name in ("cache", "past_key_values")]
        if None not in caches:
            raise ValueError("cache and past_key_values are one argument; give only one")
        for cache in caches:
            if cache is not None:
                keywords[CACHE_NAME] = adopted(cache)
        return super().generate(*arguments, **keywords)

    def generate_batch(self, *_: Any, **__: Any) -> NoReturn:
        self.init_continuous_batching()

    def init_continuous_batching(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "transformers' continuous batching needs its own layers; give model.engine.generate a list"
        )

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> Any:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise NotImplementedError(
                f"cache_implementation={generation_config.cache_implementation!r}: "
                "the engine has its own cache; leave it out"
            )
        mask = model_kwargs.get("attention_mask")
        if mask is not None and not mask[:, -1].all():
            raise NotImplementedError(
                "a prompt ends in padding, from which nothing sound can follow; use padding_side='left'"
            )
        if model_kwargs.get(CACHE_NAME) is None and generation_config.use_cache is not False:
            model_kwargs[CACHE_NAME] = EngineCache()

    def _beam_search(self, *arguments: Any, **keywords: Any) -> Any:
        with serial_torch():
            return super()._beam_search(*arguments, **keywords)  # type: ignore[misc]

    def _sample(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        watched = any(getattr(generation_config, name) for name in PER_STEP_OUTPUTS)
        if streamer is None and not synced_gpus and not watched:
            mask, vocab = _plain_prompts(input_ids, model_kwargs), self._core.engine.config.vocab_size
            samples = bool(generation_config.do_sample)
            if mask is not None and (
                options := engine_options(logits_processor, stopping_criteria, samples, mask, vocab)
            ):
                cache = model_kwargs.get(CACHE_NAME)
                return self._generate_in_engine(input_ids, mask, options, generation_config, cache)
        with serial_torch():
            rules = logits_processor, stopping_criteria, generation_config
            return super()._sample(input_ids, *rules, synced_gpus, streamer, **model_kwargs)  # type: ignore[misc]

    def _generate_in_engine(
        self, input_ids: Tensor, mask: Mask, options: dict[str, Any], config: Any, cache: EngineCache | None
    ) -> Any:
        sizes = self._core.engine.config
        ids = checked_ids("input_ids", input_ids, sizes.vocab_size)
        prompts = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
        # As in transformers, a limit past the window is no fault if every row ends before it gets there.
        longest, asked = max(map(len, prompts)), options["max_new_tokens"]
        room = sizes.n_positions - longest + 1
        overflow = ValueError(
            f"{longest} prompt tokens and {asked} new ones pass the window of {sizes.n_positions}; "
            "shorten either, or use model.engine.generate, which can slide it"
        )
        if room < 1:
            raise overflow
        source = Source(None, input_ids.device) if config.do_sample else None
        rows = self._core.generate(prompts, options | {"max_new_tokens": min(asked, room)}, source)
        if asked > room and any(row[-1] not in options["stop_token_ids"] for row in rows):
            raise overflow

        steps = max(map(len, rows))
        rows = [row + [int(config._pad_token_tensor) for _ in range(steps - len(row))] for row in rows]
        sequences = torch.hstack([input_ids, torch.tensor(rows, device=input_ids.device)])
        if cache:  # its keys and values are computed again if it is ever used
            fed = [prompt + row[:-1] for prompt, row in zip(prompts, rows, strict=True)]
            cache.sequences = [Sequence(tokens, list(range(len(tokens)))) for tokens in fed]
            cache.mask = np.pad(mask, [(0, 0), (0, steps - 1)], constant_values=True)
        if not config.return_dict_in_generate:
            return sequences
        fields: dict[str, Any] = {"sequences": sequences, CACHE_NAME: cache}
        return GenerateDecoderOnlyOutput(**fields)


def _plain_prompts(input_ids: Tensor, keywords: dict[str, Any]) -> Mask | None:
    """The prompts' mask, if they are ids alone, with no past, and their real tokens count up from 0."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if given.keys() - PLAIN_KEYWORDS or input_ids.ndim != 2 or not input_ids.numel():
        return None
    if CACHE_NAME in given and given[CACHE_NAME].get_seq_length():
        return None
    mask = np.ones(input_ids.shape, bool)
    if "attention_mask" in given:
        mask = to_numpy(given["attention_mask"].bool())
    positions = to_numpy(given.get("position_ids", torch.arange(mask.shape[-1])))
    if mask.shape != input_ids.shape or positions.shape[-1] != mask.shape[1]:
        return None
    return mask if ((positions == mask.cumsum(axis=1) - 1) | ~mask).all() else None
