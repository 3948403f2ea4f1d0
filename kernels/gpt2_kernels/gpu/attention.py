# mypy: allow-untyped-decorators
"""Causal attention with a running softmax: tiles of queries for prefill, ranges of keys for decoding."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2_kernels.gpu.launch import Launcher, await_inputs, ceil_div, dot, power_of_two, walk
from gpt2_kernels.gpu.rows import ROW_FIELDS, SLOT, TABLE, place_of

MAX_HEAD_SIZE = 128
QUERY_TILE = 64
SPLITS = 8  # the most programs that share one row and head in decoding
FULL_CARD = 256  # rows times heads from which splitting adds work and no parallelism
LOG2_E = 1.4426950408889634  # scores are scaled for exp2


class Paging(NamedTuple):
    """Where a ragged batch finds its keys. gpt2_kernels.gpu.rows describes the first two."""

    rows: Tensor
    blocks: Tensor
    tiles: Tensor  # [tiles, 2]: first row and count, of one sequence, at most QUERY_TILE; padding has none


@triton.jit(do_not_specialize=["heads", "time"])
def _prefill(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    kv_strides: tl.tuple,
    out_strides: tl.tuple,
    rows: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    time: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    batch, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # late tiles have the most keys, so they start first
    if tiles is not None:
        first_row, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        first_slot = tl.load(rows + first_row * ROW_FIELDS + SLOT, count > 0, 0)
        table = blocks + tl.load(rows + first_row * ROW_FIELDS + TABLE)
    else:
        first_row, first_slot = tile * QUERIES, tile * QUERIES
        count = tl.minimum(time - first_row, QUERIES)
    query, d = tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
    row, wanted = (first_row + query).to(tl.int64), (query < count) & (d < SIZE)
    queries = tl.load(q + batch * q_strides[0] + head * q_strides[1] + row * q_strides[2] + d, wanted, 0.0)

    top = tl.full((QUERIES,), float("-inf"), tl.float32)
    mass = tl.full((QUERIES,), 0.0, tl.float32)
    total = tl.full((QUERIES, PADDED), 0.0, tl.float32)
    end = first_slot + count
    for first in walk(0, end, KEYS):
        key = tl.arange(0, KEYS)
        # A tile of keys never straddles two blocks.
        place = place_of(table, first, first < end) if tiles is not None else first
        at = (
            batch * kv_strides[0] + head * kv_strides[1] + (place + key[:, None].to(tl.int64)) * kv_strides[2]
        )
        known = (first + key[:, None] < end) & (d < SIZE)  # the rest of a block may hold anything
        keys, values = tl.load(k + at + d, known, 0.0), tl.load(v + at + d, known, 0.0)
        scores = dot(queries, tl.trans(keys), tl.full((QUERIES, KEYS), 0.0, tl.float32)) * scale
        scores = tl.where(first + key[None, :] <= first_slot + query, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = dot(weights.to(values.dtype), values, total * fade[:, None])
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
    target = out + batch * out_strides[0] + head * out_strides[1] + row * out_strides[2] + d
    tl.store(target, total / mass[:, None], wanted)


def attend(
    launch: Launcher, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, paging: Paging | None = None
) -> None:
    """All are [batch, heads, time, head size], dense in the last; k and v have the same strides.

    With `paging`, the batch is one, q's time is the step's rows, and that of k and v is the cache's places.
    """
    batch, heads, time, size = q.shape
    wide = q.dtype == torch.float32
    launch(
        _prefill,
        (batch * heads, len(paging.tiles) if paging else ceil_div(time, QUERY_TILE)),
        *(q, k, v, out),
        *(tensor.stride()[:3] for tensor in (q, k, out)),
        *(paging or (None, None, None)),
        *(heads, time, scale * LOG2_E),
        SIZE=size,
        PADDED=max(power_of_two(size), 16),
        QUERIES=QUERY_TILE,
        KEYS=16 if wide else 64 if size <= 64 else 32,  # as registers allow: tf32x3 splits each operand
        num_warps=4,
        num_stages=2 if wide else 3,
    )


@triton.jit
def _decode(
    q: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    parts: tl.tensor,
    tickets: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(rows + row * ROW_FIELDS + SLOT) + 1
    table = blocks + tl.load(rows + row * ROW_FIELDS + TABLE)
    share = (length + KEYS * SPLITS - 1) // (KEYS * SPLITS) * KEYS
    if split * share >= length:
        return
    d = tl.arange(0, PADDED)
    own = row * width + head * SIZE + d
    query = tl.load(q + own, d < SIZE, 0.0).to(tl.float32) * scale

    top, mass = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    total = tl.full((PADDED,), 0.0, tl.float32)
    for first in walk(split * share, tl.minimum(length, (split + 1) * share), KEYS):
        slots = first + tl.arange(0, KEYS)
        at = cache + place_of(table, slots, slots < length)[:, None] * (2 * width) + head * SIZE + d[None, :]
        known = (slots < length)[:, None] & (d < SIZE)[None, :]
        keys, values = tl.load(at, known, 0.0), tl.load(at + width, known, 0.0)
        scores = tl.where(slots < length, tl.sum(keys.to(tl.float32) * query[None, :], 1), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights, fade = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        total = total * fade + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        top, mass = new_top, mass * fade + tl.sum(weights)

    if SPLITS == 1 or share >= length:
        tl.store(out + own, total / mass, d < SIZE)
    else:
        # The last program to finish merges all parts in a fixed order, which saves a launch per layer.
        pair = row * tl.num_programs(0) + head
        shared = parts + pair * SPLITS * (PADDED + 1)  # per split: its result, then the log of its mass
        tl.store(shared + split * (PADDED + 1) + d, total / mass)
        tl.store(shared + split * (PADDED + 1) + PADDED, top + tl.log2(mass))
        tl.debug_barrier()  # the whole program has stored before one of its threads takes the ticket
        used = (length + share - 1) // share
        if tl.atomic_add(tickets + pair, 1, sem="acq_rel") == used - 1:
            each = tl.arange(0, SPLITS)[:, None]
            starts = shared + each * (PADDED + 1)
            results = tl.load(starts + d[None, :], each < used, 0.0, cache_modifier=".cg")
            logs = tl.load(starts + PADDED, each < used, float("-inf"), cache_modifier=".cg")
            masses = tl.exp2(logs - tl.max(logs))
            tl.store(out + own, tl.sum(results * masses, 0) / tl.sum(masses), d < SIZE)
            tl.store(tickets + pair, 0)


class Decoder:
    """Attention for rows that each end their own sequence, with the memory that its programs share."""

    def __init__(self, heads: int, size: int, device: torch.device) -> None:
        self._heads, self._size = heads, size
        self._parts = torch.empty(
            FULL_CARD, SPLITS, power_of_two(size) + 1, dtype=torch.float32, device=device
        )
        self._tickets = torch.zeros(FULL_CARD, dtype=torch.int32, device=device)  # zero between launches

    def __call__(
        self, launch: Launcher, q: Tensor, cache: Tensor, out: Tensor, scale: float, paging: Paging
    ) -> None:
        """q and out are [rows, width], and the cache is [places, 2, width]."""
        count, width = q.shape
        split = count * self._heads < FULL_CARD
        launch(
            _decode,
            (self._heads, count, SPLITS if split else 1),
            *(q, cache, out, paging.rows, paging.blocks, self._parts, self._tickets, width, scale * LOG2_E),
            SIZE=self._size,
            PADDED=power_of_two(self._size),
            KEYS=128 if split else 64,
            SPLITS=SPLITS if split else 1,
            num_warps=8 if split else 4,
        )
