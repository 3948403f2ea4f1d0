"""The reference's GPT2 and GPT2Classifier, on the engine."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpt2_engine.backends.seam import Want
from gpt2_engine.dropins.core import Core, checked_ids, to_numpy
from gpt2_engine.dropins.module import DropIn, is_trainable
from gpt2_engine.dropins.noise import Source
from gpt2_engine.dropins.probe import probe
from gpt2_engine.engine import Settings
from gpt2_engine.options import whole_number


class GPT2(DropIn):
    def __init__(self, model: Any, core: Core, path: str = "") -> None:
        super().__init__()
        self.cfg = copy.copy(model.cfg)
        self._attach(core, path, is_trainable(model))

    def hidden_states(self, idx: Tensor, pad_mask: Tensor | None = None) -> Tensor:
        return self._read(idx, Want.HIDDEN, pad_mask).to(self._core.dtype)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        logits = self._read(idx, Want.LOGITS, None)
        if targets is None:
            return logits, None
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def generate(
        self,
        idx: Tensor,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        prompts = self._ids(idx).tolist()
        if max_new_tokens <= 0:
            return idx
        if not idx.size(1):
            raise ValueError("idx has no tokens; start each row with at least one")
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature}
        if temperature != 0 and top_k is not None:
            options["top_k"] = whole_number("top_k", top_k, 1)
        source = None if temperature == 0 else Source(generator, idx.device)
        new = torch.tensor(self._core.generate(prompts, options, source), dtype=torch.long, device=idx.device)
        return torch.hstack([idx, new.view(len(idx), max_new_tokens)])

    def _ids(self, idx: Tensor) -> Any:
        ids = checked_ids("idx", idx, self.engine.config.vocab_size)
        if ids.ndim != 2:
            raise ValueError(f"idx must be [batch, time], not {list(ids.shape)}")
        return ids

    def _read(self, idx: Tensor, want: Want, pad_mask: Tensor | None) -> Tensor:
        ids, window = self._ids(idx), self.engine.config.n_positions
        if ids.shape[1] > window:
            raise ValueError(f"{ids.shape[1]} tokens do not fit in n_positions={window}")
        if pad_mask is not None and (pad_mask.dtype != torch.bool or pad_mask.shape[1:] != idx.shape[1:]):
            raise ValueError(
                f"pad_mask must be bool {list(idx.shape)}, not {pad_mask.dtype} {list(pad_mask.shape)}"
            )
        mask = None if pad_mask is None else np.broadcast_to(to_numpy(pad_mask), ids.shape)
        return self._guarded(self._core.read(ids, want, mask)[0], idx)


class GPT2Classifier(DropIn):
    def __init__(self, model: Any, core: Core) -> None:
        super().__init__()
        self.gpt = GPT2(model.gpt, core, "gpt")
        self._attach(core, "", is_trainable(model))
        core.layer("head")

    @property
    def head(self) -> Any:
        return self._core.layer("head")

    def forward(self, idx: Tensor, pad_mask: Tensor) -> Tensor:
        states = self.gpt.hidden_states(idx, pad_mask)
        rows, last = torch.arange(len(pad_mask)), pad_mask.sum(dim=1) - 1
        if not (pad_mask[:, 0] & pad_mask[rows, last]).all():
            raise ValueError("pad_mask must start each row with its real tokens; pad on the right")
        return self._guarded(self.head(states[rows, last].to(self._core.device)), idx)


def is_reference(model: Any) -> bool:
    """Goes by attributes, since users have their own copies of these classes."""
    gpt = getattr(model, "gpt", None) if hasattr(model, "head") else model
    return hasattr(gpt, "cfg") and hasattr(gpt, "transformer")


def accelerate_reference(model: Any, settings: Settings) -> GPT2 | GPT2Classifier:
    if not hasattr(model, "head"):
        _check_signatures(model, GPT2, ("forward", "hidden_states", "generate"))
        core = Core(model, "", settings)
        gpt = GPT2(model, core)
        probe(core, gpt, lambda either, ids: either(ids)[0])
        return gpt
    _check_signatures(model, GPT2Classifier, ("forward",))
    core = Core(model, "gpt", settings)
    classifier = GPT2Classifier(model, core)
    probe(core, classifier, lambda either, ids: either(ids, torch.ones_like(ids, dtype=torch.bool)))
    return classifier


def _check_signatures(model: Any, ours: type, methods: tuple[str, ...]) -> None:
    def described(owner: type, method: str) -> list[tuple[str, Any]]:
        parameters = inspect.signature(getattr(owner, method)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters][1:]

    for method in methods:
        if hasattr(model, method) and described(type(model), method) != described(ours, method):
            raise TypeError(
                f"{type(model).__name__}.{method} does not have the reference's arguments and defaults; "
                "use Engine.from_module(model) for its weights"
            )
