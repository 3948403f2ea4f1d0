"""transformers' GPT-2 classes, on the engine. `pipeline` and others know them by these names."""

from gpt2_engine.hf.base import Accelerated
from gpt2_engine.hf.body import GPT2Model
from gpt2_engine.hf.cache import EngineCache
from gpt2_engine.hf.heads import GPT2ForSequenceClassification, GPT2LMHeadModel

CLASSES: tuple[type[Accelerated], ...] = (GPT2LMHeadModel, GPT2ForSequenceClassification, GPT2Model)

__all__ = ["EngineCache", "GPT2ForSequenceClassification", "GPT2LMHeadModel", "GPT2Model"]
