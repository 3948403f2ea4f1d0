"""Where a model comes from. A source is small enough to pickle and can be loaded again."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from gpt2_engine.loading import hub
from gpt2_engine.loading.configs import nanogpt_settings, parse_config, reference_settings
from gpt2_engine.loading.parameters import ADAPTER_ADVICE, Parameters
from gpt2_engine.loading.tensors import CheckpointError, from_state_dict, open_tensors, read_json
from gpt2_engine.weights import Weights


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def load(self) -> tuple[Weights, Path | None]:
        """The weights, and the folder in which to look for their tokenizer."""


@dataclass(frozen=True)
class Pretrained:
    """A hub name, a folder or a checkpoint file."""

    location: str | os.PathLike[str]
    revision: str | None = None
    n_head: int | None = None

    @property
    def name(self) -> str:
        return os.fspath(self.location)

    def __reduce__(self) -> tuple[Any, ...]:
        path = Path(self.location)
        return Pretrained, (path.absolute() if path.exists() else self.location, self.revision, self.n_head)

    def load(self) -> tuple[Weights, Path]:
        path = hub.locate(self.location, self.revision)
        folder, file = (path, hub.weight_file(path)) if path.is_dir() else (path.parent, path)
        if file is None:
            if (folder / "adapter_config.json").is_file():
                raise CheckpointError(
                    f"{folder} holds only a LoRA adapter; load it with peft and {ADAPTER_ADVICE}"
                )
            raise CheckpointError(
                f"{folder} has none of {', '.join(hub.WEIGHT_FILES)}; name the checkpoint file"
            )
        config_file = folder / "config.json"
        settings = read_json(config_file) if config_file.is_file() else None
        config = settings and parse_config(settings, str(config_file))  # before any weights of another kind
        tensors, model_args = open_tensors(file)
        parameters = Parameters(tensors, str(file))

        # A lone file may lie beside some other model's config.json, so what it or the caller says goes first.
        if model_args or not config or (self.n_head is not None and path == file):
            settings = parameters.sizes() | (
                nanogpt_settings(model_args) if model_args else {"n_head": self.n_head}
            )
            if settings["n_head"] is None:
                raise CheckpointError(f"{file} has no config.json to tell its number of heads; pass n_head")
            weights = parameters.weights(parse_config(settings, str(file)), bool(settings.get("bias", True)))
        else:
            weights = parameters.weights(config)
            generation_file = folder / "generation_config.json"
            if (
                generation_file.is_file()
                and (end := read_json(generation_file).get("eos_token_id")) is not None
            ):
                ends = parse_config({"eos_token_id": end}, str(generation_file)).eos_token_ids
                weights = replace(weights, config=replace(config, eos_token_ids=ends))
        if self.n_head not in (None, weights.config.n_head):
            raise CheckpointError(
                f"n_head={self.n_head}, but {path} says {weights.config.n_head}; leave it out"
            )
        return weights, folder


class Module:
    """A live module's tensors. They are shared, not copied, so pickling checks that they are unchanged."""

    def __init__(self, model: Any) -> None:
        self.name = type(model).__name__
        if hasattr(model, "cfg"):
            self._settings = reference_settings(model.cfg)
        elif hasattr(getattr(model, "config", None), "to_dict"):
            self._settings = model.config.to_dict()
        else:
            raise TypeError(
                f"from_module takes a reference GPT2 or a GPT-2 of transformers, not a {self.name}"
            )
        self._state = dict(model.state_dict())
        self._checksums: list[int] = []

    def load(self) -> tuple[Weights, None]:
        parameters = Parameters(from_state_dict(self._state, self.name), self.name)
        weights = parameters.weights(parse_config(self._settings, self.name))
        self._checksums = self._checksum()
        return weights, None

    def __getstate__(self) -> dict[str, Any]:
        if self._checksum() != self._checksums:
            raise ValueError(
                f"the {self.name} has changed since this engine was made; make a new one to pickle"
            )
        return self.__dict__

    def _checksum(self) -> list[int]:
        import torch

        words = {2: torch.int16, 4: torch.int32, 8: torch.int64}
        tensors = (t for t in self._state.values() if t.is_floating_point() and not t.is_meta)
        return [
            int(t.view(words[t.itemsize]).sum(dtype=words[t.itemsize])) for t in tensors if t.itemsize > 1
        ]
