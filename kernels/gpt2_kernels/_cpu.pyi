"""The C++ kernels. csrc/kernels/kernels.h and csrc/step.h describe the layouts."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
_Bytes: TypeAlias = NDArray[np.uint8]
_Records: TypeAlias = NDArray[Any]

BLOCK_SIZE: int
MAX_ROWS: int
MAX_HEAD_SIZE: int
SPAN: np.dtype[np.void]
QUERY: np.dtype[np.void]

class Format(Enum):
    f32 = 0
    i16 = 1
    i8 = 2
    i4 = 3

class Activation(Enum):
    none = 0
    gelu_tanh = 2
    gelu_erf = 3
    relu = 4

def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""

def allocate(size: int) -> _Bytes:
    """Zeroed memory on huge pages, committed as it is touched."""

def trim_heap() -> None: ...
def matrix_bytes(isa: str, format: Format, depth: int, columns: int) -> int: ...

class Matrix:
    """A [depth, columns] matrix, packed into `memory`. Columns are written and read in multiples of 64."""

    def __init__(self, isa: str, format: Format, depth: int, columns: int, memory: _Bytes) -> None: ...
    def write(self, first: int, weights: _Floats) -> None: ...
    def read(self, first: int, count: int) -> _Floats: ...

class Dense:
    """`(x * gain + shift) @ matrix + bias + x @ level`, with x standardised first if there is an epsilon."""

    def __init__(
        self,
        matrix: Matrix,
        gain: _Floats,
        shift: _Floats,
        bias: _Floats,
        level: _Floats | None = None,
        epsilon: float | None = None,
        moments: NDArray[np.float64] | None = None,
    ) -> None: ...

class Model:
    def __init__(
        self,
        embeddings: Matrix,
        positions: _Floats,
        body: Sequence[Dense],
        attention_scales: Sequence[float],
        activation: Activation,
        head: Dense,
        screen: Dense | None = None,
    ) -> None: ...

class Runner:
    """Threads and working memory. Every call releases the GIL; one thread may call at a time."""

    def __init__(self, isa: str, width: int, inner: int, heads: int, vocab: int, threads: int) -> None: ...
    def block_bytes(self, layers: int, half: bool) -> int: ...
    def step(
        self,
        model: Model,
        cache: _Bytes,
        half: bool,
        spans: _Records,
        blocks: _Ints,
        tokens: _Ints,
        positions: _Ints,
        queries: _Records,
        edits: _Records,
        embeddings: _Floats | None = None,
        noise: _Floats | None = None,
    ) -> tuple[_Floats, _Floats, _Records, _Records]:
        """Returns hidden states, logits, answers and alternatives."""

    def mlp(self, expand: Dense, activation: Activation, contract: Dense, x: _Floats) -> _Floats: ...
    def attention(
        self, cache: _Bytes, half: bool, spans: _Records, blocks: _Ints, qkv: _Floats, scale: float
    ) -> _Floats: ...
    def read(self, memory: _Bytes) -> None:
        """Streams the memory through every thread, to measure bandwidth."""
