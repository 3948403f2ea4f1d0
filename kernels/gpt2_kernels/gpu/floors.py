# mypy: allow-untyped-decorators
"""Finds the lowest logit that top-k or top-p keeps, without sorting and mostly without reading the row.

A row is dealt into lanes: token t is in lane t % LANES. A floor that holds for the lanes' peaks is under the
true one, so only the lanes that reach it are listed and read again.

A `view` is (a row of logits, its length, the memory for its list of lanes).
"""

import triton
import triton.language as tl

from gpt2_kernels.gpu.launch import walk

LANE_DEPTH = tl.constexpr(16)  # the most tokens in a lane
LANES_READ = tl.constexpr(128)  # at a time


@triton.jit
def lane_peaks(view: tl.tuple, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's largest logit, and whether all logits are finite."""
    logits, vocab, _ = view
    peaks = tl.full((LANES,), float("-inf"), tl.float32)
    faults = tl.full((LANES,), 0, tl.int32)
    for depth in tl.range(LANE_DEPTH, loop_unroll_factor=4):  # loads in flight, against registers
        token = depth * LANES + tl.arange(0, LANES)
        values = tl.load(logits + token, token < vocab, 0.0)
        peaks = tl.where((token < vocab) & (values > peaks), values, peaks)
        faults = tl.where(tl.abs(values) < float("inf"), faults, 1)
    return peaks, tl.max(faults) == 0


@triton.jit
def list_lanes(view: tl.tuple, peaks: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Lists the lanes that reach the floor, and returns how many there are."""
    kept = (peaks >= floor).to(tl.int32)
    tl.debug_barrier()  # threads read entries that others write
    tl.store(view[2] + tl.cumsum(kept, 0) - 1, tl.arange(0, peaks.shape[0]), kept > 0)
    tl.debug_barrier()
    return tl.sum(kept)


@triton.jit
def read_lanes(
    view: tl.tuple, first: tl.tensor, listed: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens and logits of the listed lanes from `first` on. Padding has the logit -inf."""
    logits, vocab, lanes = view
    at = tl.arange(0, LANE_DEPTH * LANES_READ)
    entry = first + at % LANES_READ
    token = tl.load(lanes + entry, entry < listed, vocab) + at // LANES_READ * LANES
    return token, tl.load(logits + token, token < vocab, float("-inf"))


@triton.jit
def _weights(values: tl.tensor, floor: tl.tensor, top: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    """Unnormalised probabilities at the temperature 1 / coldness. At coldness 0 they count tokens."""
    return tl.where(values >= floor, tl.where(coldness > 0, tl.exp((values - top) * coldness), 1.0), 0.0)


@triton.jit
def weigh(
    view: tl.tuple,
    peaks: tl.tensor,
    listed: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over the listed lanes, or the peaks if `listed` is None: the weight from the floor up.

    Also vectors that hold the nearest values above (or at) the floor, and below it.
    """
    if listed is None:
        weights = _weights(peaks, floor, top, coldness)
        above = tl.where(peaks >= floor, peaks, float("inf"))
        below = tl.where(peaks < floor, peaks, float("-inf"))
    else:
        weights = tl.full((LANE_DEPTH * LANES_READ,), 0.0, tl.float32)
        above, below = weights + float("inf"), weights - float("inf")
        for first in walk(0, listed, LANES_READ):
            values = read_lanes(view, first, listed, peaks.shape[0])[1]
            weights += _weights(values, floor, top, coldness)
            above = tl.where(values >= floor, tl.minimum(above, values), above)
            below = tl.where(values < floor, tl.maximum(below, values), below)
    return tl.sum(weights), above, below


@triton.jit
def _bisect(
    view: tl.tuple,
    peaks: tl.tensor,
    listed: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    coldness: tl.tensor,
    goal: tl.tensor,
) -> tl.tensor:
    """The highest floor that keeps a weight of `goal`, or `low` if none above it does."""
    high = top
    while low < high:
        # Each round moves one end past the middle and onto a value of the row, so the ends meet exactly.
        middle = 0.5 * tl.maximum(low, -3.4e38) + 0.5 * high
        middle = tl.where((middle > low) & (middle < high), middle, high)
        weight, above, below = weigh(view, peaks, listed, middle, top, coldness)
        if weight >= goal:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def raise_floor(
    view: tl.tuple, peaks: tl.tensor, floor: tl.tensor, top: tl.tensor, coldness: tl.tensor, goal: tl.tensor
) -> tl.tensor:
    floor = _bisect(view, peaks, None, floor, top, coldness, goal)
    return _bisect(view, peaks, list_lanes(view, peaks, floor), floor, top, coldness, goal)
