"""GPT2Model, and the reading of transformers' arguments that the heads share."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from gpt2_engine.backends.seam import Want
from gpt2_engine.dropins.core import Core, Mask, checked_ids, to_numpy
from gpt2_engine.hf.base import ONLY_THE_OUTPUT, Accelerated
from gpt2_engine.hf.cache import CACHE_NAME, EngineCache, adopted
from gpt2_engine.loading.sources import Module
from gpt2_engine.runtime.sequences import Sequence

UNSERVED = {
    "output_attentions": "the engine never forms attention maps; use transformers' own model for them",
    "output_hidden_states": "the engine gives only the last; read last_hidden_state of model.base_model(...)",
    "encoder_hidden_states": "the engine has no cross-attention; use transformers' own model",
    "encoder_attention_mask": "the engine has no cross-attention; use transformers' own model",
}
LOSS_KEYWORDS = ("num_items_in_batch", "shift_labels", "ignore_index")
IDLE_KEYWORDS = {"tokenizer", "return_dict", "cache_position", *LOSS_KEYWORDS}  # no block of GPT-2 sees them


def body_source(model: Any) -> Module:
    """Speech models delete `wte`, and put a function in place of `wpe`. The engine gets zeros for those."""
    state, config = dict(model.state_dict()), model.config
    if not isinstance(getattr(model, "wpe", None), nn.Embedding):
        state = {name: tensor for name, tensor in state.items() if not name.startswith("wpe.")}
        state["wpe.weight"] = torch.zeros(config.n_positions, config.n_embd)
    words = state.setdefault("wte.weight", torch.zeros(1, config.n_embd))
    settings = config.to_dict() | {"vocab_size": len(words)}
    source = Module(SimpleNamespace(config=SimpleNamespace(to_dict=settings.copy), state_dict=state.copy))
    source.name = type(model).__name__
    return source


class GPT2Model(Accelerated):
    original_class = transformers.GPT2Model
    source = staticmethod(body_source)
    _position_function: Any

    @property
    def wte(self) -> Any:
        return self._core.layer(self._inner("wte"))

    @property
    def wpe(self) -> Any:
        return self._position_function or self._core.layer(self._inner("wpe"))

    def forward(
        self,
        input_ids: Tensor | None = None,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs |= {
            "encoder_hidden_states": encoder_hidden_states,
            "encoder_attention_mask": encoder_attention_mask,
        }
        given = input_ids, cache, attention_mask, token_type_ids, position_ids, inputs_embeds
        states, _, kept = self.read(Want.HIDDEN, *given, use_cache, kwargs)
        output = BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=states.to(self.dtype), **kept)
        return self._shaped(output, kwargs)

    def read(
        self,
        want: Want,
        input_ids: Tensor | None,
        cache: Any,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        use_cache: bool | None,
        keywords: dict[str, Any],
        last: int = 0,
    ) -> tuple[Tensor, Mask, dict[str, Any]]:
        """The outputs of all columns or the `last` few, which of them are real, and the cache's field."""
        cache = self._cache_among(cache, keywords)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if cache is None and use_cache:
            cache = EngineCache()
        given = inputs_embeds if input_ids is None else input_ids
        if given is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("give either input_ids or inputs_embeds, and not both")
        inputs = self._inputs(input_ids, inputs_embeds)
        rows, time = inputs.shape[:2]
        past = cache.get_seq_length() if cache else 0
        mask = _whole_mask(attention_mask, cache, rows, time)

        if position_ids is None:
            position_ids = torch.arange(past, past + time)
        elif cache is None and attention_mask is None and (position_ids.diff() != 1).any():
            raise NotImplementedError(
                "position_ids that jump, with no mask and no cache, mean packed sequences; give each its own "
                "row, or pass an attention_mask to read them as one"
            )
        position_ids = position_ids.reshape(-1, time)
        if token_type_ids is not None:
            checked_ids("token_type_ids", token_type_ids, self.engine.config.vocab_size)
            inputs = self._plus(inputs, self.wte(token_type_ids.reshape(-1, time).to(self.device)))
        if self._position_function:
            inputs = self._plus(inputs, self._position_function(position_ids.to(self.device)))
            position_ids = torch.zeros_like(position_ids)
        positions = checked_ids("position_ids", position_ids, self.engine.config.n_positions)

        first = max(time - last, 0) if last else 0
        pasts = cache and (cache.sequences if past else [Sequence()] * rows)
        out, sequences = self._core.read(inputs, want, mask[:, past:], positions, pasts, first)
        if cache:
            cache.sequences, cache.mask = sequences, mask
        batch_shape = given.shape[: -2 if input_ids is None else -1]
        out = self._guarded(out.view(*batch_shape, *out.shape[1:]), given)
        return out, mask[:, past + first :], {CACHE_NAME: cache if use_cache else None}

    def _assemble(self, model: Any, core: Core, path: str = "") -> None:
        body = core.original(path)
        self._has_words = getattr(body, "wte", None) is not None
        # Not a submodule: the drop-in's own are all drop-ins.
        vars(self)["_position_function"] = None if isinstance(body.wpe, nn.Embedding) else body.wpe
        super()._assemble(model, core, path)

    @staticmethod
    def _probe(model: Any, ids: Tensor) -> Tensor:
        embeddings = (ids[..., None] * torch.arange(model.config.n_embd, device=ids.device)).sin() / 10
        output: Tensor = model(inputs_embeds=embeddings.to(model.dtype), **ONLY_THE_OUTPUT)[0]
        return output

    def _cache_among(self, cache: Any, keywords: dict[str, Any]) -> EngineCache | None:
        """Refuses any keyword that asks for something, so that none is swallowed."""
        defaults = {name: getattr(self.config, name, None) for name in UNSERVED}
        for name, value in (defaults | {k: v for k, v in keywords.items() if v is not None}).items():
            if name == "past_key_values":
                if cache is not None:
                    raise ValueError("cache and past_key_values are one argument; give only one")
                cache = value
            elif name in UNSERVED:
                if value is not None and value is not False:
                    raise NotImplementedError(f"{name}: {UNSERVED[name]}")
            elif name not in IDLE_KEYWORDS:
                raise TypeError(f"an accelerated GPT-2 takes no {name}; leave it out")
        return None if cache is None else adopted(cache)

    def _inputs(self, input_ids: Tensor | None, inputs_embeds: Any) -> NDArray[Any]:
        """Ids [rows, time] or embeddings [rows, time, width]."""
        config = self.engine.config
        if input_ids is not None:
            if not self._has_words:
                raise ValueError("this model's wte was deleted, so it takes no input_ids; pass inputs_embeds")
            ids = checked_ids("input_ids", input_ids, config.vocab_size)
            if not ids.size or ids.ndim < 2:
                raise ValueError(f"input_ids is {list(ids.shape)}; give [batch, time], at least one token")
            return ids.reshape(-1, ids.shape[-1])
        if inputs_embeds.ndim != 3 or inputs_embeds.size(2) != config.n_embd or not inputs_embeds.numel():
            raise ValueError(
                f"inputs_embeds must be [batch, time, {config.n_embd}], not {list(inputs_embeds.shape)}"
            )
        return to_numpy(inputs_embeds.float())

    def _plus(self, inputs: NDArray[Any], extra: Tensor) -> NDArray[Any]:
        if inputs.ndim == 2:
            inputs = to_numpy(self.wte(torch.tensor(inputs, device=self.device)).float())
        total: NDArray[Any] = inputs + to_numpy(extra.float())
        return total


def _whole_mask(given: Tensor | None, cache: EngineCache | None, rows: int, time: int) -> Mask:
    """Over the cached columns and the new ones."""
    past = cache.get_seq_length() if cache else 0
    if given is None:
        mask = np.ones((rows, past + time), bool)
    elif given.ndim >= 4:
        raise NotImplementedError(
            "a 4-D attention_mask: the engine's attention is always causal; pass a [batch, time] mask"
        )
    elif given.numel() != rows * (past + time):
        raise ValueError(
            f"attention_mask is {list(given.shape)}, but must cover the cached and the new tokens: "
            f"[{rows}, {past + time}]"
        )
    else:
        mask = to_numpy(given.bool()).reshape(rows, -1).copy()
    if cache and past:
        if len(cache.sequences) != rows:
            raise ValueError(
                f"the cache has {len(cache.sequences)} rows and the input has {rows}; "
                "match them with the cache's batch_repeat_interleave or batch_select_indices"
            )
        if not np.array_equal(mask[:, :past], cache.mask):
            raise NotImplementedError(
                "attention_mask differs over the cached tokens from the one that they were read with; "
                "extend that mask, or start a new cache"
            )
    return mask
