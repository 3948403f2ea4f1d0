"""An engine that speaks padded torch batches, and the frozen copy of the model that it was made from."""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpt2_engine.backends.seam import Want
from gpt2_engine.dropins.noise import Noise, Source
from gpt2_engine.engine import Engine, Settings
from gpt2_engine.loading.sources import Module
from gpt2_engine.runtime.sequences import Extension, Sequence, Sequences

Mask = NDArray[np.bool_]  # [batch, time], true at real tokens


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)


def checked_ids(name: str, ids: Any, count: int) -> NDArray[Any]:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be a tensor of int64 or int32, not {getattr(ids, 'dtype', type(ids))}")
    values = to_numpy(ids)
    for extreme in (values.min(initial=0), values.max(initial=0)):
        if not 0 <= extreme < count:
            raise ValueError(f"{name} holds {extreme}, but this model takes 0 to {count - 1}")
    return values


class Core:
    """`body` names the submodule that the engine runs, and `source` reads its weights."""

    def __init__(
        self, model: nn.Module, body: str, settings: Settings, source: Callable[[Any], Module] = Module
    ) -> None:
        # The body's storage is shared with the caller's model; a small head is copied.
        shared = {
            id(parameter): nn.Parameter(parameter.detach(), requires_grad=False)
            for parameter in model.get_submodule(body).parameters()
        }
        self._model = copy.deepcopy(model, shared).eval().requires_grad_(False)
        self._body, self._read_source = body, source
        self._source = source(self._model.get_submodule(body))
        first = next(model.parameters())
        self.device, self.dtype = first.device, first.dtype  # as callers see them
        self._start({"device": self.device, **settings})

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.original(), self._body, self._settings, self._read_source
        return Core, arguments, {"device": self.device}

    def original(self, path: str = "") -> Any:
        """A submodule of the frozen copy, which must still hold the weights that the engine took."""
        try:
            self._source.__getstate__()
        except ValueError:
            raise RuntimeError(
                "the model's weights have changed since it was accelerated; call accelerate on it again"
            ) from None
        return self._model.get_submodule(path)

    def layer(self, path: str) -> Any:
        """A private copy of a layer that runs in torch, made when it is first needed."""
        if path not in self._layers:
            with torch.inference_mode(False):
                self._layers[path] = copy.deepcopy(self.original(path)).to(self.device)
        return self._layers[path]

    def move(self, device: torch.device) -> None:
        if device != self.device:
            self.original()
            self._start({**self._settings, "device": device})
            self.device = device

    def read(
        self,
        inputs: NDArray[Any],
        want: Want,
        mask: Mask | None = None,
        positions: NDArray[Any] | None = None,
        pasts: list[Sequence] | None = None,
        first: int = 0,
    ) -> tuple[Tensor, list[Sequence]]:
        """Outputs [batch, time - first, size] for ids [batch, time] or embeddings [batch, time, width].

        Masked tokens are never computed, and their outputs are zero. With `pasts`, each row continues its
        own, and the longer sequences that are returned stay cached.
        """
        rows, time = inputs.shape[:2]
        config = self.engine.config
        size = config.vocab_size if want is Want.LOGITS else config.n_embd
        out = np.zeros((rows, time - first, size), np.float32)
        places = np.broadcast_to(np.arange(time) if positions is None else positions, (rows, time))
        batch, scattered = [], []
        for row in range(rows):
            real = np.arange(time) if mask is None else np.flatnonzero(mask[row])
            wanted = real[real >= first] - first
            target = out[row, wanted[0] : wanted[-1] + 1] if len(wanted) else out[row, :0]
            if len(target) != len(wanted):
                target = np.empty((len(wanted), size), np.float32)
                scattered.append((row, wanted, target))
            items = inputs[row, real]  # a copy, so the caller may reuse its buffer
            past = Sequence() if pasts is None else pasts[row]
            given = items.tolist() if inputs.ndim == 2 else list(items)
            batch.append(Extension(past, given, places[row, real].tolist(), target))
        sequences = self._sequences.extend(batch, want, keep=pasts is not None)
        for row, wanted, target in scattered:
            out[row, wanted] = target
        return torch.from_numpy(out), sequences

    def generate(
        self, prompts: list[list[int]], options: Mapping[str, Any], source: Source | None
    ) -> list[list[int]]:
        """Each row's new tokens. A `source` supplies the noise, and ends as multinomial would leave it."""
        if not prompts:
            return []
        job = self.engine.prepare(prompts, {"ignore_eos": True, **options})
        self._sequences.make_room([len(prompt) + job.options.max_new_tokens for prompt in prompts])
        # Threads that share a generator have no reproducible order, so latecomers take the engine's noise.
        with source.borrowed() if source else nullcontext(False) as alone:
            noise = None
            if source and alone:
                noise = Noise(source.get_state(), source.device, len(prompts), self.engine.config.vocab_size)
            with closing(self.engine.client.run(job.requests(noise.of_row if noise else None))) as chunks:
                rows = [list(completion.token_ids) for completion in job.arrange(chunks)]
            if source and noise:
                source.set_state(noise.state_after(max(map(len, rows))))
        return rows

    def _start(self, settings: Settings) -> None:
        self.engine = Engine(self._source, **settings)
        self._settings, self._sequences = settings, Sequences(self.engine.client)
        self._layers: dict[str, nn.Module] = {}
