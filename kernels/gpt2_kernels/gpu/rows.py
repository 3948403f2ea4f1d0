# mypy: allow-untyped-decorators
"""A step's tokens as the device sees them, and the kernels that work on one row at a time."""

import triton
import triton.language as tl
from torch import Tensor

from gpt2_kernels.gpu.launch import Launcher, await_inputs, power_of_two

# A row is four int32: an id (-1 for an embedding), a position, a slot of its sequence (-1 for padding), and
# where that sequence's block table starts in the step's `blocks`.
TOKEN, POSITION, SLOT, TABLE, ROW_FIELDS = map(tl.constexpr, range(5))
BLOCK_SIZE = tl.constexpr(64)  # a layer's cache is [blocks * BLOCK_SIZE places, keys and values, width]


@triton.jit
def place_of(table: tl.tensor, slots: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(table + slots // BLOCK_SIZE, live, 0).to(tl.int64) * BLOCK_SIZE + slots % BLOCK_SIZE


@triton.jit
def standardised(x: tl.tensor, inside: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Of one row, which is zero where it is not `inside`."""
    centred = tl.where(inside, x - tl.sum(x) / width, 0.0)
    return centred / tl.sqrt(tl.sum(centred * centred) / width + eps)


@triton.jit
def _embed(
    rows: tl.tensor,
    blocks: tl.tensor,
    embeddings: tl.tensor,
    positions: tl.tensor,
    x: tl.tensor,
    places: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0)
    record = rows + row * ROW_FIELDS
    token, slot = tl.load(record + TOKEN).to(tl.int64), tl.load(record + SLOT)
    at = tl.arange(0, WIDTH)
    inside = at < width
    if token < 0:
        embedding = tl.load(x + row * width + at, inside)
    else:
        embedding = tl.load(embeddings + token * width + at, inside)
    position = tl.load(positions + tl.load(record + POSITION) * width + at, inside)
    tl.store(x + row * width + at, embedding + position, inside)
    place = place_of(blocks + tl.load(record + TABLE), slot, slot >= 0)
    tl.store(places + row, tl.where(slot >= 0, place, -1))


def embed(
    launch: Launcher, rows: Tensor, blocks: Tensor, tables: tuple[Tensor, Tensor], x: Tensor, places: Tensor
) -> None:
    """Fills x from the token and position tables, and finds each row's place in the cache.

    The row of a token that is given as an embedding must hold it already.
    """
    count, width = x.shape
    launch(_embed, (count,), rows, blocks, *tables, x, places, width, WIDTH=power_of_two(width))


@triton.jit
def _standardise(
    x: tl.tensor,
    out: tl.tensor,
    level: tl.tensor,
    levels: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    inside = at < width
    values = standardised(tl.load(x + row * width + at, inside, 0.0), inside, width, eps)
    tl.store(out + row * width + at, values, inside)
    if level is not None:
        tl.store(levels + row, tl.sum(values * tl.load(level + at, inside, 0.0)))


def standardise(
    launch: Launcher,
    x: Tensor,
    out: Tensor,
    eps: float,
    level: Tensor | None = None,
    levels: Tensor | None = None,
) -> None:
    """A LayerNorm without gain and shift. `levels` gets each row's product with `level`, before rounding."""
    count, width = x.shape
    launch(_standardise, (count,), x, out, level, levels, width, eps, WIDTH=power_of_two(width))
