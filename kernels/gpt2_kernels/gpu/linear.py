# mypy: allow-untyped-decorators
"""A linear layer with what surrounds it: LayerNorm before; activation, residual or cache write after."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpt2_kernels.gpu.launch import Launcher, await_inputs, ceil_div, dot, power_of_two, walk
from gpt2_kernels.gpu.rows import standardise, standardised

FEW_ROWS = 4  # up to here a product is latency, not arithmetic, and takes no tensor cores
HELD_WEIGHTS = 8192  # that a program for few rows keeps in registers


class Layer(NamedTuple):
    weight: Tensor  # [columns, depth], contiguous
    bias: Tensor
    eps: float | None = None  # if given, inputs are standardised; LayerNorm's gain and shift are folded in


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int
    least_programs: int  # with fewer, too much of the card would idle


# Largest first: large tiles reuse more of what they load, and small ones spread over more of the card.
TILINGS = (Tiling(128, 128, 128, 8, 3, 96), Tiling(64, 64, 128, 4, 4, 48), Tiling(16, 32, 256, 4, 4, 0))


@triton.jit
def _finish(
    y: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    inside: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    per_row: tl.tensor,
    cache: tl.tensor,
    FINISH: tl.constexpr,
) -> None:
    """Stores sums with their bias. `row` and `live` broadcast against `column` and `inside`."""
    target = out + row * out_stride + column
    if FINISH == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    elif FINISH == "gelu_erf":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif FINISH == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif FINISH == "residual":
        y += tl.load(target, live & inside, 0.0)
    elif FINISH == "level":
        y += tl.load(per_row + row, live, 0.0)
    elif FINISH == "qkv":  # `out` is as wide as the queries
        place = tl.load(per_row + row, live, -1)
        cached = (place >= 0) & inside & (column >= out_stride)
        tl.store(cache + (2 * place - 1) * out_stride + column, y, cached)
        inside = inside & (column < out_stride)
    tl.store(target, y, live & inside)


@triton.jit
def _few_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    per_row: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    FINISH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Loads all of its weights while the kernel before it is still running."""
    column, k = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    inside, deep = column < columns, k < depth
    weights = tl.load(weight + column[:, None].to(tl.int64) * depth + k[None, :], inside[:, None] & deep, 0.0)
    biases = tl.load(bias + column, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    for row in walk(0, rows, 1):
        inputs = tl.load(x + row * depth + k, deep, 0.0).to(tl.float32)
        if eps is not None:
            inputs = standardised(inputs, deep, depth, eps)
        y = tl.sum(weights.to(tl.float32) * inputs[None, :], 1) + biases
        own = row + tl.arange(0, 1)
        _finish(y, own, column, own < rows, inside, out, out_stride, per_row, cache, FINISH)


@triton.jit
def _moments(starts: tl.tensor, depth: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Mean and variance of the rows at `starts`. Summing around a first guess avoids cancellation."""
    k = tl.arange(0, 128)[None, :]
    guess = tl.sum(tl.load(starts + k, k < depth, 0.0), 1, keep_dims=True) / tl.minimum(depth, 128)
    sums = tl.full((starts.shape[0], 128), 0.0, tl.float32)
    squares = sums
    for first in walk(0, depth, 128):
        deep = first + k < depth
        offsets = tl.where(deep, tl.load(starts + first + k, deep) - guess, 0.0)
        sums, squares = sums + offsets, squares + offsets * offsets
    mean = tl.sum(sums, 1, keep_dims=True) / depth
    return guess + mean, tl.maximum(tl.sum(squares, 1, keep_dims=True) / depth - mean * mean, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _tiles(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    per_row: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    FINISH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    # Past an edge the last row or column is read again, which spares the loop two masks.
    inputs_at = x + tl.minimum(row, rows - 1).to(tl.int64) * depth
    weights_at = weight + tl.minimum(column, columns - 1).to(tl.int64) * depth
    if eps is not None:
        mean, variance = _moments(inputs_at, depth)
        scale = 1 / tl.sqrt(variance + eps)
    y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in walk(0, depth, DEPTH):
        k = first + tl.arange(0, DEPTH)
        inputs = tl.load(inputs_at + k[None, :], k[None, :] < depth, 0.0)
        weights = tl.load(weights_at + k[:, None], k[:, None] < depth, 0.0)
        if eps is not None:
            inputs = tl.where(k[None, :] < depth, (inputs - mean) * scale, 0.0)
        y = dot(inputs.to(weights.dtype), weights, y)
    y += tl.load(bias + column, column < columns, 0.0).to(tl.float32)
    _finish(
        y, row.to(tl.int64), column, row < rows, column < columns, out, out_stride, per_row, cache, FINISH
    )


def linear(
    launch: Launcher,
    x: Tensor,
    layer: Layer,
    out: Tensor,
    finish: str = "store",
    per_row: Tensor | None = None,
    cache: Tensor | None = None,
    scratch: Tensor | None = None,
) -> None:
    """Applies the layer to the contiguous rows of x. What then reaches `out` depends on `finish`:

    "store", "gelu_tanh", "gelu_erf", "relu": the result, or that function of it.
    "residual": the result is added to `out`.
    "level": the result plus `per_row`.
    "qkv": its first third. Keys and values go to the places `per_row` of `cache`, unless those are -1.

    With `scratch` (like x, in the weights' type), a LayerNorm of many rows runs once, not in every tile.
    """
    rows, (columns, depth), eps = len(x), layer.weight.shape, layer.eps
    if rows <= FEW_ROWS and depth <= HELD_WEIGHTS:
        padded = power_of_two(depth)
        held = min(HELD_WEIGHTS // padded, power_of_two(columns))
        kernel, grid = _few_rows, [ceil_div(columns, held)]
        shape = {"COLUMNS": held, "DEPTH": padded, "num_warps": 4 if padded <= 1024 else 8}
        if rows > 1:  # the weights stay in registers as fp32, and ptxas would spill some to fit more programs
            shape["maxnreg"] = 168
    else:
        wide = layer.weight.element_size() == 4  # the largest tile would spill the split operands of tf32x3
        for tiling in TILINGS[wide:]:
            kernel, grid = _tiles, [ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)]
            if 2 * rows > tiling.rows and grid[0] * grid[1] >= tiling.least_programs:
                break
        shape = {
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "DEPTH": tiling.depth_bytes // layer.weight.element_size(),
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }
        if eps is not None and scratch is not None and tiling is not TILINGS[-1]:
            standardise(launch, x, scratch, eps)
            x, eps = scratch, None
    tensors = x, layer.weight, layer.bias, out, per_row, cache
    launch(kernel, tuple(grid), *tensors, rows, columns, depth, out.stride(0), eps, FINISH=finish, **shape)
