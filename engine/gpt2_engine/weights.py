"""A GPT-2 as backends receive it, whatever file or module it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Activation: TypeAlias = Literal["gelu_tanh", "gelu_erf", "relu"]


@dataclass(frozen=True)
class Config:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_inner: int
    n_layer: int
    n_head: int
    eps: float = 1e-5
    activation: Activation = "gelu_tanh"
    scale_by_head_size: bool = True
    scale_by_layer: bool = False
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    def attention_scale(self, layer: int) -> float:
        scale = self.head_size**-0.5 if self.scale_by_head_size else 1.0
        return float(scale / (layer + 1) if self.scale_by_layer else scale)


@dataclass(frozen=True, eq=False)
class Matrix:
    """An (in, out) matrix that is read a band of columns at a time, so that no second copy is ever whole."""

    depth: int
    columns: int
    band: int  # how many columns are cheap to read at once: all of them, or a multiple of 64
    read: Callable[[int, int], Floats]  # (first, count) to [depth, count]

    def bands(self) -> Iterator[tuple[int, int]]:
        for first in range(0, self.columns, self.band):
            yield first, min(self.band, self.columns - first)

    def whole(self) -> Floats:
        return self.read(0, self.columns)


@dataclass(frozen=True, eq=False)
class Dense:
    """`(x * gain + shift) @ matrix + bias + x @ level`.

    If `normalised`, x is standardised first, which makes gain and shift a LayerNorm's.
    """

    matrix: Matrix
    bias: Floats
    gain: Floats
    shift: Floats
    normalised: bool
    level: Floats | None = None


@dataclass(frozen=True, eq=False)
class Weights:
    config: Config
    embeddings: Matrix  # [width, vocab]; the same object as head.matrix when they are tied
    positions: Floats  # [window, width]
    body: list[Dense]  # four to a layer: attn.c_attn, attn.c_proj, mlp.c_fc, mlp.c_proj
    head: Dense
