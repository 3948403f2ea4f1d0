"""The language model and the classifier."""

import copy
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss, ForSequenceClassificationLoss
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, SequenceClassifierOutputWithPast

from gpt2_engine.backends.seam import Want
from gpt2_engine.dropins.core import Core, Mask, to_numpy
from gpt2_engine.hf.base import Accelerated
from gpt2_engine.hf.body import LOSS_KEYWORDS, GPT2Model
from gpt2_engine.hf.generation import EngineGeneration


class Headed(Accelerated):
    def _assemble(self, model: Any, core: Core, path: str = "") -> None:
        self.transformer = GPT2Model(self.config, core)
        self.transformer._assemble(model.transformer, core, "transformer")
        super()._assemble(model, core, path)


class GPT2LMHeadModel(Headed, EngineGeneration, transformers.GenerationMixin):
    original_class = transformers.GPT2LMHeadModel

    @property
    def lm_head(self) -> Any:
        return self._core.layer("lm_head")

    def get_output_embeddings(self) -> Any:
        return self.lm_head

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
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        kwargs |= {
            "encoder_hidden_states": encoder_hidden_states,
            "encoder_attention_mask": encoder_attention_mask,
            "past_key_values": past_key_values,
        }
        given = input_ids, cache, attention_mask, token_type_ids, position_ids, inputs_embeds
        last = logits_to_keep if isinstance(logits_to_keep, int) else 0
        if last < 0:
            raise ValueError(f"logits_to_keep must be at least 0, not {last}")
        logits, real, kept = self.transformer.read(Want.LOGITS, *given, use_cache, kwargs, last)
        if not isinstance(logits_to_keep, int):
            logits, real = logits[..., logits_to_keep, :], real[:, to_numpy(torch.as_tensor(logits_to_keep))]
        loss = None
        if labels is not None:
            options = {name: kwargs[name] for name in LOSS_KEYWORDS if kwargs.get(name) is not None}
            _check_labels(labels, real, options)
            loss = ForCausalLMLoss(logits, labels, logits.size(-1), **options)
        return self._shaped(CausalLMOutputWithCrossAttentions(loss=loss, logits=logits, **kept), kwargs)

    def _assemble(self, model: Any, core: Core, path: str = "") -> None:
        self.generation_config = copy.deepcopy(model.generation_config)
        super()._assemble(model, core, path)


def _check_labels(labels: Tensor, real: Mask, options: dict[str, Any]) -> None:
    """No loss may come from a padded position, whose logits are never computed."""
    if real.all():
        return
    ignored = options.get("ignore_index", -100)
    counted = to_numpy(options.get("shift_labels", labels[..., 1:]) != ignored).reshape(len(real), -1)
    if (counted & ~real[:, : counted.shape[1]]).any():
        raise NotImplementedError(
            f"labels ask for a prediction from a padded position; set them to {ignored} wherever "
            "attention_mask is 0, and at the first token after padding"
        )


class GPT2ForSequenceClassification(Headed):
    original_class = transformers.GPT2ForSequenceClassification
    body = "transformer"

    @property
    def score(self) -> Any:
        return self._core.layer("score")

    def forward(
        self,
        input_ids: Tensor | None = None,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        given = input_ids, cache, attention_mask, token_type_ids, position_ids, inputs_embeds
        states, real, kept = self.transformer.read(Want.HIDDEN, *given, use_cache, kwargs)
        (rows, time), pad = real.shape, self.config.pad_token_id
        if pad is None and rows > 1:
            raise ValueError("a batch of more than one row needs config.pad_token_id; set it")
        last = np.full(rows, time - 1)
        if pad is not None and input_ids is not None:
            last = np.where(to_numpy(input_ids).reshape(rows, time) != pad, np.arange(time), 0).max(axis=1)
        if not real[np.arange(rows), last].all():
            raise NotImplementedError(
                "the class would be read off a padded position; set config.pad_token_id to the id that pads "
                "input_ids, and pad inputs_embeds on the left"
            )
        pooled = states[torch.arange(rows), torch.from_numpy(last)]
        logits = self._guarded(self.score(pooled.to(self.device, self.dtype)), pooled)
        loss = None if labels is None else ForSequenceClassificationLoss(labels, logits, self.config)
        return self._shaped(SequenceClassifierOutputWithPast(loss=loss, logits=logits, **kept), kwargs)

    def _assemble(self, model: Any, core: Core, path: str = "") -> None:
        self.num_labels = model.num_labels
        super()._assemble(model, core, path)

    @staticmethod
    def _probe(model: Any, ids: Tensor) -> Tensor:
        """The head is the original's own, and takes no batch without a pad id."""
        return Accelerated._probe(model.transformer, ids)
