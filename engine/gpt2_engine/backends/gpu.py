"""The Triton backend: writes a step's inputs to fixed device memory, and replays the graph for its size."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt2_engine.backends.gpu_device import CudaDevice, Device
from gpt2_engine.backends.gpu_model import HEAD_ROWS, MAX_ROWS, Model
from gpt2_engine.backends.seam import Answer, Backend, Output, Precision, Query, Span, Want
from gpt2_engine.weights import Weights
from gpt2_kernels.gpu.attention import MAX_HEAD_SIZE, QUERY_TILE, Paging
from gpt2_kernels.gpu.choice import QUERY, Chooser, describe
from gpt2_kernels.gpu.launch import Launcher, ceil_div, power_of_two
from gpt2_kernels.gpu.rows import BLOCK_SIZE, ROW_FIELDS

DTYPES = {"fp32": torch.float32, "half": torch.float16}
CACHE_SHARE = 4  # by default the cache takes at most one part in this many of the free memory


def rung(rows: int) -> int:
    """The size that a step is padded to. A finer ladder wastes fewer rows, and captures more graphs."""
    spacing = min(power_of_two(rows), max(64, power_of_two(rows) // 8))
    return ceil_div(rows, spacing) * spacing


def upload(array: NDArray[Any], target: Tensor) -> Tensor:
    """Copies records of int32 words to the start of the target, and returns that part."""
    part = target[: len(array)]
    return part.copy_(torch.from_numpy(array.view(np.int32)).view(part.shape), non_blocking=True)


def answer(launch: Launcher, chooser: Chooser, logits: Tensor, queries: Sequence[Query]) -> list[Answer]:
    upload(_records(queries, len(queries)), chooser.queries)
    edits = [query.edits.view(np.int32) for query in queries if query.edits is not None and len(query.edits)]
    noise = [query.noise for query in queries if query.noise is not None]
    joined = (torch.from_numpy(np.concatenate(x)).to(logits.device) if x else None for x in (edits, noise))
    chooser(launch, logits, *joined)
    tokens = chooser.tokens[: len(queries), 0]
    most = max(query.logprobs for query in queries)
    if most < 0:
        return list(map(Answer, tokens.tolist()))

    statistics = describe(launch, logits, tokens)
    best = logits.topk(most)
    own, top, log_mass, entropy, rank = statistics.cpu().numpy().T
    # One computation for the token and its alternatives, so that callers can compare them exactly.
    with np.errstate(invalid="ignore"):
        logprobs = np.column_stack([own, best.values.cpu().numpy()]) - top[:, None] - log_mass[:, None]
    columns = tokens, rank, logprobs, entropy, best.indices
    return [
        Answer(
            token,
            int(place),
            values[0],
            spread,
            alternatives=list(zip(ids[: query.logprobs], values[1:], strict=False)),
        )
        if token >= 0 and query.logprobs >= 0
        else Answer(token)
        for query, token, place, values, spread, ids in zip(
            queries, *(column.tolist() for column in columns), strict=True
        )
    ]


def _records(queries: Sequence[Query], count: int) -> NDArray[Any]:
    """Padded to `count` with queries that give their token, and so cost no choice."""
    records = []
    first_edit = noise_rows = 0
    for query in queries:
        edits = 0 if query.edits is None else len(query.edits)
        noise_row = -1 if query.noise is None else noise_rows
        records.append((query.key, query.token, *query.rule, first_edit, edits, noise_row, 0))
        first_edit += edits
        noise_rows += noise_row >= 0
    padded = np.zeros(count, QUERY)
    padded[: len(records)] = records
    return padded


class TritonBackend(Backend):
    block_size = BLOCK_SIZE.value
    max_rows = MAX_ROWS
    max_batch = HEAD_ROWS // 2  # the scheduler runs twice this many, and `decode` has one slice of logits
    steps_ahead = 32  # more saves trips, but runs further past end tokens and keeps new requests waiting

    def __init__(
        self, weights: Weights, place: torch.device, precision: Precision, cache_memory: int | None
    ) -> None:
        config = self.config = weights.config
        if config.head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"head size {config.head_size} is over the GPU kernels' {MAX_HEAD_SIZE}; "
                "use device='cpu' or backend='torch'"
            )
        self._device = (CudaDevice if place.type == "cuda" else Device)(place)
        self.description = f"Triton on {self._device.name}"
        dtype = DTYPES[precision]
        self.block_bytes = config.n_layer * self.block_size * 2 * config.n_embd * dtype.itemsize
        try:
            with self._device.current():
                self._model = Model(weights, dtype, place, self._device.launch)
                self._allocate(dtype, place, cache_memory)
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"the model and its cache do not fit in the free memory of {place}; "
                "use precision='half', a smaller cache_memory, or device='cpu'"
            ) from None
        self.weight_bytes = self._model.weight_bytes

    def _allocate(self, dtype: torch.dtype, place: torch.device, cache_memory: int | None) -> None:
        config, free = self.config, self._device.free_memory()
        if cache_memory and cache_memory > free:
            raise ValueError(f"cache_memory={cache_memory} is more than the {free} bytes free on {place}")
        self.block_count = self.count_blocks(cache_memory, free // CACHE_SHARE)
        places = self.block_count * self.block_size
        self._cache = torch.empty(config.n_layer, places, 2, config.n_embd, dtype=dtype, device=place)
        self._chooser = Chooser(HEAD_ROWS, self.steps_ahead, config.vocab_size, place)
        tables = MAX_ROWS * ceil_div(config.n_positions, self.block_size) + self.block_count
        shapes = (MAX_ROWS, ROW_FIELDS.value), (tables,), (MAX_ROWS, 2)
        self._inputs = Paging(*(torch.zeros(shape, dtype=torch.int32, device=place) for shape in shapes))

    def copy_block(self, source: int, target: int) -> None:
        with self._device.current():
            blocks = self._cache.unflatten(1, (self.block_count, -1))
            blocks[:, target] = blocks[:, source]

    def step(self, spans: Sequence[Span], draft: bool = False) -> list[Output]:
        with self._device.current():
            paging = self._write_inputs(spans)
            key = "step", len(paging.rows), len(paging.tiles)
            self._device.repeat(key, lambda: self._model.forward(paging, self._cache))
            return self._outputs(spans)

    def decode(self, spans: Sequence[Span], steps: int) -> list[list[int]]:
        def one_step() -> None:
            logits = self._model.logits(self._model.forward(paging, self._cache))
            self._chooser(self._device.launch, logits, rows=paging.rows)

        with self._device.current():
            paging = self._write_inputs(spans)
            upload(_records([span.queries[0] for span in spans], len(paging.rows)), self._chooser.queries)
            self._device.repeat(("decode", len(paging.rows)), one_step, steps)
            return self._chooser.tokens[: len(spans), :steps].tolist()

    def _write_inputs(self, spans: Sequence[Span]) -> Paging:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        tables: list[int] = []
        blocks: list[int] = []
        tiles: list[tuple[int, int]] = []
        for span in spans:
            first, count = len(tokens), len(span.tokens)
            tiles += [(first + at, min(QUERY_TILE, count - at)) for at in range(0, count, QUERY_TILE)]
            tokens += span.tokens
            positions += span.position_ids()
            slots += range(span.start, span.start + count)
            tables += [len(blocks)] * count
            blocks += span.blocks
            if span.embeddings is not None:
                self._model.residual[first : first + count] = torch.tensor(span.embeddings)

        rows = np.tile(np.array([0, 0, -1, 0], np.int32), (rung(len(tokens)), 1))
        rows[: len(tokens)] = np.array([tokens, positions, slots, tables], np.int32).T
        inputs = self._inputs
        upload(np.array(blocks, np.int32), inputs.blocks)
        if len(tokens) == len(spans):
            return Paging(upload(rows, inputs.rows), inputs.blocks, inputs.tiles[:0])
        tiles += [(0, 0)] * (power_of_two(len(tiles)) - len(tiles))
        return Paging(
            upload(rows, inputs.rows), inputs.blocks, upload(np.array(tiles, np.int32), inputs.tiles)
        )

    def _outputs(self, spans: Sequence[Span]) -> list[Output]:
        """Rows that want the same kind of output go through the head together, a slice at a time."""
        outputs = [Output()] * len(spans)
        ends = list(accumulate(len(span.tokens) for span in spans))
        for want in {span.want for span in spans if span.wanted}:
            members = [(at, span) for at, span in enumerate(spans) if span.want is want and span.wanted]
            rows = [row for at, span in members for row in range(ends[at] - span.wanted, ends[at])]
            x = self._model.residual[torch.from_numpy(np.array(rows)).to(self._device.place)]
            found = self._read(want, x, [query for _, span in members for query in span.queries])
            first = 0
            for at, span in members:
                part = found[first : first + span.wanted]
                outputs[at] = Output(part) if want is Want.ANSWERS else Output(rows=part)
                first += span.wanted
        return outputs

    def _read(self, want: Want, x: Tensor, queries: Sequence[Query]) -> Any:
        if want is Want.HIDDEN:
            return self._model.hidden_states(x).cpu().numpy()
        cuts = [slice(first, first + HEAD_ROWS) for first in range(0, len(x), HEAD_ROWS)]
        if want is Want.LOGITS:
            logits = np.empty((len(x), self.config.vocab_size), np.float32)
            for cut in cuts:
                torch.from_numpy(logits[cut]).copy_(self._model.logits(x[cut]))
            return logits
        answers = []
        for cut in cuts:
            answers += answer(self._device.launch, self._chooser, self._model.logits(x[cut]), queries[cut])
        return answers
