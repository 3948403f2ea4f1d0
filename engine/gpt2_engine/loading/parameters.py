"""Recognises GPT-2's parameters among a checkpoint's tensors."""

import re
from collections.abc import Iterable

import numpy as np

from gpt2_engine.loading.tensors import CheckpointError, Stored
from gpt2_engine.weights import Config, Dense, Floats, Matrix, Weights

WRAPPERS = re.compile(r"^((_orig_mod|module|transformer)\.)+")
STALE_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
ADAPTER_ADVICE = "merge it first: give model.merge_and_unload() to Engine.from_module or accelerate"
BAND = 768  # rows of a stored (out, in) matrix read at once


def refuse_adapter(tensor_name: str, origin: str) -> None:
    if "lora_" in tensor_name:
        raise CheckpointError(f"{origin} has an unmerged LoRA adapter ({tensor_name}); {ADAPTER_ADVICE}")


class Parameters:
    def __init__(self, tensors: Iterable[Stored], origin: str) -> None:
        self._origin = origin
        self._unused: dict[str, Stored] = {}
        for tensor in tensors:
            name = WRAPPERS.sub("", tensor.name)
            refuse_adapter(tensor.name, origin)
            if name in self._unused:
                raise CheckpointError(f"{origin} holds {name} twice; save one model to a file")
            if not STALE_MASK.fullmatch(name):
                self._unused[name] = tensor

    def sizes(self) -> dict[str, int]:
        """The settings that can be read off the shapes."""
        vocab, width = self._shape("wte.weight")
        expand = self._shape("h.0.mlp.c_fc.weight")
        return {
            "vocab_size": vocab,
            "n_embd": width,
            "n_positions": self._shape("wpe.weight")[0],
            "n_inner": expand[0] * expand[1] // max(width, 1),
            "n_layer": sum(name.endswith(".ln_1.weight") for name in self._unused),
        }

    def weights(self, config: Config, biases: bool = True) -> Weights:
        """Uses up the tensors; any that is missing, misshapen or left over is an error."""
        width, inner = config.n_embd, config.n_inner
        # Only this matrix is never square, so it tells the layout of all four.
        out_in = self._shape("h.0.attn.c_attn.weight") == (3 * width, width)

        def vector(name: str, size: int) -> Floats:
            if not biases and name.endswith(".bias"):
                return np.zeros(size, np.float32)
            return self._take(name, size).whole().copy()

        def dense(matrix: Matrix, bias: Floats, norm: str | None) -> Dense:
            if norm:
                return Dense(
                    matrix, bias, vector(f"{norm}.weight", width), vector(f"{norm}.bias", width), True
                )
            return Dense(
                matrix, bias, np.ones(matrix.depth, np.float32), np.zeros(matrix.depth, np.float32), False
            )

        body = [
            dense(
                self._matrix(f"h.{layer}.{name}.weight", depth, columns, out_in),
                vector(f"h.{layer}.{name}.bias", columns),
                norm and f"h.{layer}.{norm}",
            )
            for layer in range(config.n_layer)
            for name, depth, columns, norm in (
                ("attn.c_attn", width, 3 * width, "ln_1"),
                ("attn.c_proj", width, width, None),
                ("mlp.c_fc", width, inner, "ln_2"),
                ("mlp.c_proj", inner, width, None),
            )
        ]
        # safetensors stores tied tensors once, under either name.
        tables = [name for name in ("wte.weight", "lm_head.weight") if name in self._unused] or ["wte.weight"]
        embeddings, *own_head = (self._matrix(name, width, config.vocab_size, True) for name in tables)
        matrix = own_head[0] if own_head and not _equal(own_head[0], embeddings) else embeddings
        head = dense(matrix, np.zeros(config.vocab_size, np.float32), "ln_f")
        positions = self._take("wpe.weight", config.n_positions, width).whole().copy()
        if self._unused:
            raise CheckpointError(
                f"{self._origin} has {len(self._unused)} tensor(s) that this GPT-2 has no place for, such as "
                f"{next(iter(self._unused.values())).name}; check the config, or save the GPT-2 alone"
            )
        return Weights(config, embeddings, positions, body, head)

    def _find(self, name: str) -> Stored:
        if name not in self._unused:
            raise CheckpointError(
                f"{self._origin} has no tensor {name}; use a whole GPT-2 checkpoint and its config"
            )
        return self._unused[name]

    def _shape(self, name: str) -> tuple[int, ...]:
        tensor = self._find(name)
        if len(tensor.shape) != 2:
            raise CheckpointError(
                f"{tensor.origin}: {tensor.name} should be a matrix, not {list(tensor.shape)}"
            )
        return tensor.shape

    def _take(self, name: str, *shape: int) -> Stored:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.origin}: {tensor.name} is {list(tensor.shape)}, but the config asks for "
                f"{list(shape)}; use the config that was saved with these weights"
            )
        return self._unused.pop(name)

    def _matrix(self, name: str, depth: int, columns: int, out_in: bool) -> Matrix:
        if out_in:
            tensor = self._take(name, columns, depth)
            return Matrix(depth, columns, BAND, lambda first, count: tensor.rows(first, count).T)
        tensor = self._take(name, depth, columns)
        return Matrix(depth, columns, columns, lambda first, count: tensor.whole()[:, first : first + count])


def _equal(a: Matrix, b: Matrix) -> bool:
    return all(np.array_equal(a.read(*band), b.read(*band)) for band in a.bands())
