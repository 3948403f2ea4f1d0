"""What the drop-ins for transformers do as a PreTrainedModel."""

import copy
from typing import Any, ClassVar, NoReturn, Self, cast

import torch
from torch import Tensor
from transformers import GPT2Config, PreTrainedModel

from gpt2_engine.dropins import accelerate
from gpt2_engine.dropins.core import Core
from gpt2_engine.dropins.module import INFERENCE_ONLY, DropIn, is_trainable, refuse_change
from gpt2_engine.dropins.probe import probe
from gpt2_engine.engine import Settings
from gpt2_engine.loading.sources import Module

ONLY_THE_OUTPUT = {"use_cache": False, "output_hidden_states": False, "output_attentions": False}


class Accelerated(DropIn, PreTrainedModel):
    config_class = GPT2Config
    base_model_prefix = "transformer"
    original_class: ClassVar[Any]
    body: ClassVar[str] = ""  # the submodule that the engine runs
    source: ClassVar[Any] = Module  # reads its weights

    def __init__(self, config: Any, core: Core | None = None) -> None:
        if core is None:
            raise TypeError(
                f"{type(self).__name__}(config) has no weights; use from_pretrained or accelerate(model)"
            )
        config._attn_implementation = "eager"  # transformers checks any other against the class
        super().__init__(config)

    @classmethod
    def from_original(cls, model: Any, settings: Settings) -> Self:
        for method in ("forward", "generate", "prepare_inputs_for_generation"):
            if getattr(type(model), method, None) is not getattr(cls.original_class, method, None):
                raise TypeError(
                    f"{type(model).__name__} overrides {method}, which the engine would not run; "
                    "accelerate a plain GPT2Model inside it instead"
                )
        core = Core(model, cls.body, settings, cls.source)
        self = cls(core.original().config, core)
        self._assemble(model, core)
        probe(core, self, cls._probe)
        return self

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> Self:
        """Takes transformers' arguments, and the settings of `accelerate`."""
        settings = {name: keywords.pop(name) for name in Settings.__annotations__ if name in keywords}
        if "torch_dtype" not in keywords:
            keywords.setdefault("dtype", torch.float32)
        if keywords.get("output_loading_info"):
            raise NotImplementedError("for output_loading_info, load with transformers, then call accelerate")
        return cast(Self, accelerate(cls.original_class.from_pretrained(*arguments, **keywords), **settings))

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> None:
        """Writes the original weights, whatever the precision."""
        original = copy.copy(self._core.original(self._path))
        if self.can_generate():
            original.generation_config = self.generation_config
        original.save_pretrained(*arguments, **keywords)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        return int(self._core.original(self._path).num_parameters(only_trainable, exclude_embeddings))

    def get_input_embeddings(self) -> Any:
        return self.base_model.wte

    def tie_weights(self, *_: Any, **__: Any) -> None:
        """The engine has taken the weights tied or untied, as they were."""

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *rest: Any, **more: Any) -> Any:
        if (
            new_num_tokens not in (None, self.config.vocab_size)
            or any(rest)
            or more.get("pad_to_multiple_of")
        ):
            refuse_change("resize_token_embeddings")
        return self.get_input_embeddings()

    def set_input_embeddings(self, *_: Any, **__: Any) -> NoReturn:
        refuse_change("set_input_embeddings")

    def set_output_embeddings(self, *_: Any, **__: Any) -> NoReturn:
        refuse_change("set_output_embeddings")

    def add_adapter(self, *_: Any, **__: Any) -> NoReturn:
        refuse_change("add_adapter")

    def load_adapter(self, *_: Any, **__: Any) -> NoReturn:
        refuse_change("load_adapter")

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"gradient_checkpointing_enable(): {INFERENCE_ONLY}")

    def _assemble(self, model: Any, core: Core, path: str = "") -> None:
        self._attach(core, path, is_trainable(model))

    @staticmethod
    def _probe(model: Any, ids: Tensor) -> Tensor:
        output: Tensor = model(ids, **ONLY_THE_OUTPUT)[0]
        return output

    def _shaped(self, output: Any, keywords: dict[str, Any]) -> Any:
        as_dict = keywords.get("return_dict")
        return output if (self.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
