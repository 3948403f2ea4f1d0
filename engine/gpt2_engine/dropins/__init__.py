"""Drop-in replacements for torch models. Importing this package does not import torch."""

import sys
from typing import Any, Unpack

from gpt2_engine.engine import Settings
from gpt2_engine.loading.parameters import refuse_adapter


def accelerate(model: Any, **settings: Unpack[Settings]) -> Any:
    """A model with the same interface and results that runs on the engine, for inference only.

    It takes the reference's GPT2 and GPT2Classifier, copies of those classes, and transformers'
    GPT2LMHeadModel, GPT2Model and GPT2ForSequenceClassification. The weights are taken as they are now.
    The settings are those of `Engine.from_module`, but the device defaults to the model's own.
    """
    import torch

    from gpt2_engine.dropins.module import DropIn
    from gpt2_engine.dropins.probe import refuse_hooks
    from gpt2_engine.dropins.reference import accelerate_reference, is_reference

    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if isinstance(model, DropIn):
        if settings:
            raise ValueError("this model is accelerated already; give new settings with the original")
        return model
    if isinstance(model, torch.nn.Module):
        for name, _ in model.named_parameters():
            refuse_adapter(name, "the model")
        refuse_hooks(model)
        if is_reference(model):
            return accelerate_reference(model, settings)
        if "transformers" in sys.modules:
            from gpt2_engine.hf import CLASSES

            for ours in CLASSES:
                if isinstance(model, ours.original_class):
                    return ours.from_original(model, settings)
    raise TypeError(
        "accelerate takes a reference GPT2 or GPT2Classifier, or transformers' GPT2LMHeadModel, GPT2Model or "
        f"GPT2ForSequenceClassification, not a {type(model).__name__}; if it holds one, accelerate that part"
    )
