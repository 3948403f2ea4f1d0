# mypy: allow-untyped-decorators
"""From rows of logits to tokens and their statistics, by the rules of gpt2_engine.backends.choice."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2_kernels.gpu.floors import (
    LANE_DEPTH,
    LANES_READ,
    lane_peaks,
    list_lanes,
    raise_floor,
    read_lanes,
    weigh,
)
from gpt2_kernels.gpu.launch import Launcher, await_inputs, ceil_div, power_of_two, walk
from gpt2_kernels.gpu.rows import POSITION, ROW_FIELDS, SLOT, TOKEN

QUERY = np.dtype(
    [
        *[("key", "u8"), ("token", "i4"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4")],
        *[("top_k", "i4"), ("first_edit", "i4"), ("edits", "i4"), ("noise_row", "i4"), ("answered", "i8")],
    ]
)
# The kernel reads a query as int32 words.
KEY, GIVEN, TEMPERATURE, TOP_P, MIN_P, TOP_K, FIRST_EDIT, EDITS, NOISE_ROW, ANSWERED = (
    tl.constexpr(offset // 4) for _, offset, *_ in (QUERY.fields or {}).values()
)
QUERY_WORDS = tl.constexpr(QUERY.itemsize // 4)


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    key = key ^ (key >> 31)
    bits = _scramble(_scramble(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32)) >> 1
    # -log(1 - u) in fp32: a series where 1 - u would lose u, and elsewhere 1 - u straight from the bits.
    u = (bits.to(tl.float32) + 0.5) * 2.0**-31
    rest = tl.maximum(((bits ^ 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(rest)))


@triton.jit
def _edit(logits: tl.tensor, edits: tl.tensor, count: tl.tensor, UNDO: tl.constexpr) -> None:
    """An edit is (token, bias, penalty, cost). Once applied, it keeps the old logit in place of its bias."""
    tl.debug_barrier()
    for first in walk(0, count, 512):
        at = first + tl.arange(0, 512)
        live = at < count
        edit = edits + 4 * tl.minimum(at, count - 1)
        target, value = logits + tl.load(edit), _real(edit + 1)
        if not UNDO:
            old = tl.load(target)
            biased, penalty = old + value, _real(edit + 2)
            value = tl.where(biased < 0, biased * penalty, tl.div_rn(biased, penalty)) - _real(edit + 3)
            value = tl.where(value == value, tl.minimum(value, 3e38), float("-inf"))
            tl.debug_barrier()  # every bias has been read
            tl.store(edit + 1, old.to(tl.int32, bitcast=True), live)
        tl.store(target, value, live)
    tl.debug_barrier()


@triton.jit
def _pick(view: tl.tuple, peaks: tl.tensor, query: tl.tensor, noise: tl.tensor) -> tl.tensor:
    vocab, top = view[1], tl.max(peaks)
    temperature, top_p, top_k = _real(query + TEMPERATURE), _real(query + TOP_P), tl.load(query + TOP_K)
    samples = (temperature > 0) & (top > float("-inf"))
    coldness = tl.where(samples, 1 / temperature, 0.0)
    floor = tl.where(samples, float("-inf"), top)
    if samples & (top_k > 0):
        floor = raise_floor(view, peaks, floor, top, coldness * 0, top_k.to(tl.float32))
    if samples & (top_p < 1):
        mass = weigh(view, peaks, list_lanes(view, peaks, floor), floor, top, coldness)[0]
        floor = raise_floor(view, peaks, floor, top, coldness, top_p * mass)
    if samples:
        floor = tl.maximum(floor, top + tl.log(_real(query + MIN_P)) * temperature)

    low, high = tl.load(query + KEY).to(tl.uint32), tl.load(query + KEY + 1).to(tl.uint32)
    key = (high.to(tl.uint64) << 32 | low.to(tl.uint64)) + tl.load(query + ANSWERED).to(tl.uint64)
    noise_row = tl.load(query + NOISE_ROW).to(tl.int64)
    best = tl.full((LANE_DEPTH * LANES_READ,), float("-inf"), tl.float32)
    winners = tl.full((LANE_DEPTH * LANES_READ,), 0, tl.int32)
    listed = list_lanes(view, peaks, floor)
    for first in walk(0, listed, LANES_READ):
        token, scores = read_lanes(view, first, listed, peaks.shape[0])
        kept = scores >= floor
        if samples:
            luck = gumbel(key, token)
            if noise is not None:  # noqa: SIM102 (this test is made by the compiler, the next at run time)
                if noise_row >= 0:
                    luck = tl.load(noise + noise_row * vocab + token, token < vocab, 0.0)
            scores = (scores - top) * coldness + luck
        # An entry meets its tokens in rising order, so the lowest id wins a tie.
        better = kept & (scores > best)
        best, winners = tl.where(better, scores, best), tl.where(better, token, winners)
    return tl.min(tl.where(best == tl.max(best), winners, vocab))


@triton.jit
def _choose(
    logits: tl.tensor,
    queries: tl.tensor,
    lanes: tl.tensor,
    tokens: tl.tensor,
    edits: tl.tensor,
    noise: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    query = queries + row * QUERY_WORDS
    view = (logits + row * logits_stride, vocab, lanes + row * LANES)
    token, answered = tl.load(query + GIVEN), tl.load(query + ANSWERED)
    peaks, finite = lane_peaks(view, LANES)
    if finite & (token < 0):
        if edits is not None:
            own, count = edits + 4 * tl.load(query + FIRST_EDIT), tl.load(query + EDITS)
            if count > 0:
                _edit(view[0], own, count, False)
                peaks = lane_peaks(view, LANES)[0]
        token = _pick(view, peaks, query, noise)
        if edits is not None:
            _edit(view[0], own, count, True)
    token = tl.where(finite, token, -1)
    tl.store(tokens + row * tokens_stride + answered, token)
    if rows is not None:
        record = rows + row * ROW_FIELDS
        slot, position = tl.load(record + SLOT), tl.load(record + POSITION)
        tl.debug_barrier()  # every thread has read the counters
        tl.store(query + ANSWERED, answered + 1)
        tl.store(record + TOKEN, token, slot >= 0)
        tl.store(record + POSITION, position + 1, slot >= 0)
        tl.store(record + SLOT, slot + 1, slot >= 0)


class Chooser:
    """Answers up to `most_rows` queries at once. It owns the memory for them, so that a graph can hold it."""

    def __init__(self, most_rows: int, most_steps: int, vocab: int, device: torch.device) -> None:
        def words(columns: int) -> Tensor:
            return torch.zeros(most_rows, columns, dtype=torch.int32, device=device)

        self.queries = words(QUERY_WORDS.value)
        self.tokens = words(most_steps)  # -1 where logits are not finite
        self._lanes = words(max(power_of_two(ceil_div(vocab, LANE_DEPTH.value)), 32))

    def __call__(
        self,
        launch: Launcher,
        logits: Tensor,
        edits: Tensor | None = None,
        noise: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> None:
        """Leaves the logits as they were, and uses up the edits (int32 words).

        With `rows`, each token becomes its row's next input, and its query moves on to the next key.
        """
        count, vocab = logits.shape
        launch(
            _choose,
            (count,),
            *(logits, self.queries, self._lanes, self.tokens, edits, noise, rows),
            *(vocab, logits.stride(0), self.tokens.stride(0)),
            LANES=self._lanes.shape[1],
            num_warps=16,
            num_stages=1,
            maxnreg=128,  # all that 16 warps can have; left to itself, ptxas spills to fit two programs
        )


@triton.jit
def _describe(
    logits: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    vocab: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    logits += row * logits_stride
    own = tl.load(logits + tl.maximum(tl.load(tokens + row * tokens_stride), 0))
    peaks = tl.full((CHUNK,), float("-inf"), tl.float32)
    for first in walk(0, vocab, CHUNK):
        peaks = tl.maximum(peaks, tl.load(logits + first + at, first + at < vocab, float("-inf")))
    top = tl.max(peaks)
    masses = tl.full((CHUNK,), 0.0, tl.float32)
    depths, better = masses, masses
    for first in walk(0, vocab, CHUNK):
        values = tl.load(logits + first + at, first + at < vocab, float("-inf"))
        weights = tl.exp(values - top)
        masses += weights
        depths += tl.where(weights > 0, weights * (top - values), 0.0)
        better += tl.where(values > own, 1.0, 0.0)
    mass = tl.sum(masses)
    tl.store(out + 5 * row, own)
    tl.store(out + 5 * row + 1, top)
    tl.store(out + 5 * row + 2, tl.log(mass))
    tl.store(out + 5 * row + 3, tl.log(mass) + tl.sum(depths) / mass)
    tl.store(out + 5 * row + 4, 1 + tl.sum(better))


def describe(launch: Launcher, logits: Tensor, tokens: Tensor) -> Tensor:
    """[rows, 5]: the token's logit, the top logit, log(sum(exp(logits - top))), entropy and rank."""
    count, vocab = logits.shape
    out = logits.new_empty(count, 5)
    strides = logits.stride(0), tokens.stride(0)
    launch(_describe, (count,), logits, tokens, out, vocab, *strides, CHUNK=4096, num_warps=16)
    return out
