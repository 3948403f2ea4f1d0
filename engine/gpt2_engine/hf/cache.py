"""transformers' cache interface over the engine's sequences."""

from dataclasses import fields
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions

from gpt2_engine.dropins.core import Mask
from gpt2_engine.runtime.sequences import Sequence

# What this release of transformers calls the cache, in outputs and in generation's keywords.
CACHE_NAME = (
    "cache"
    if any(field.name == "cache" for field in fields(CausalLMOutputWithCrossAttentions))
    else "past_key_values"
)
OPAQUE = "the engine's cache does not show its keys and values; use transformers' own model to read them"


class EngineCache(Cache):
    """Opaque. Its sequences are immutable, so copying, reordering and cropping move no keys or values."""

    is_compileable = False
    is_croppable = True

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # of each row's real tokens
        self.mask: Mask = np.ones((0, 0), bool)  # which columns those are

    @property
    def layers(self) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError(OPAQUE)

    def __iter__(self) -> NoReturn:
        raise NotImplementedError(OPAQUE)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"EngineCache(rows={len(self.sequences)}, length={self.get_seq_length()})"

    @property
    def batch_size(self) -> int:
        return len(self.sequences) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.mask.shape[1])

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_seq_length()

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def activate_past_recording(self, **_: Any) -> None:
        """Assisted decoding asks for this before it crops. All of the past is always kept."""

    def reset(self) -> None:
        EngineCache.__init__(self)

    def crop(self, tokens_to_remove: int) -> None:
        """Drops that many columns if negative. Older releases also pass a positive length to keep."""
        if tokens_to_remove:
            self.mask = self.mask[:, :tokens_to_remove]
            lengths = self.mask.sum(axis=1).tolist()
            self.sequences = list(map(Sequence.prefix, self.sequences, lengths))

    def batch_select_indices(self, indices: Any) -> None:
        if self.get_seq_length():
            chosen = indices.numpy(force=True) if isinstance(indices, Tensor) else indices
            rows = np.arange(len(self.sequences))[chosen]
            self.sequences, self.mask = [self.sequences[row] for row in rows], self.mask[rows]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(np.arange(len(self.sequences)).repeat(repeats))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)


def adopted(cache: Any) -> EngineCache:
    """Callers count on their cache being filled in place, so an empty DynamicCache becomes one of ours."""
    if type(cache) is DynamicCache and not cache.get_seq_length():
        vars(cache).clear()
        cache.__class__ = EngineCache  # type: ignore[assignment]
        cache.reset()
    if not isinstance(cache, EngineCache):
        raise NotImplementedError(
            f"the engine cannot continue from this {type(cache).__name__}; pass no cache, an empty "
            "DynamicCache, or one that an accelerated model has filled"
        )
    return cache
