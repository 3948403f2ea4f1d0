"""The C++ backend: one call into the extension per step."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2_engine.backends.folding import Calibration
from gpt2_engine.backends.packing import Packed
from gpt2_engine.backends.seam import EDIT, Answer, Backend, Output, Precision, Query, Rule, Span, Want
from gpt2_engine.weights import Weights
from gpt2_kernels import _cpu
from gpt2_kernels._cpu import Format
from gpt2_kernels.machine import instruction_set, usable_memory

FORMATS = {"fp32": Format.f32, "half": Format.i16, "int8": Format.i8}
NO_EDITS = np.empty(0, EDIT)
# The model calibrates itself on texts that it samples: this many, of one cache block each.
CALIBRATION_TEXTS = 16


class CpuBackend(Backend):
    block_size = _cpu.BLOCK_SIZE
    max_rows = _cpu.MAX_ROWS
    max_batch = 64
    speculates = True

    def __init__(
        self, weights: Weights, precision: Precision, threads: int, cache_memory: int | None
    ) -> None:
        config = self.config = weights.config
        if config.head_size > _cpu.MAX_HEAD_SIZE:
            raise ValueError(
                f"head size {config.head_size} is over {_cpu.MAX_HEAD_SIZE}; use backend='torch'"
            )
        self._isa = instruction_set()
        self._threads = threads
        self.description = f"C++ ({self._isa}), {threads} thread{'s' * (threads > 1)}"
        self._runner = _cpu.Runner(
            self._isa, config.n_embd, config.n_inner, config.n_head, config.vocab_size, threads
        )
        self._final_gain, self._final_shift = weights.head.gain, weights.head.shift

        self._half_cache = precision != "fp32"
        self.block_bytes = self._runner.block_bytes(config.n_layer, self._half_cache)
        self._packed = Packed(weights, self._isa, FORMATS[precision])
        self.weight_bytes = self._packed.step_bytes
        self.block_count = self.count_blocks(
            cache_memory, (usable_memory() - self._packed.memory.nbytes) // 4
        )
        if cache_memory and cache_memory > usable_memory():
            raise ValueError(
                f"cache_memory={cache_memory} is more than the {usable_memory()} bytes of memory here"
            )
        self._cache = self._new_cache(self.block_count, self._half_cache)
        for _ in self._fill(self._packed, weights):
            pass
        self._model = self._draft = self._packed.model()

    def copy_block(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]

    def step(self, spans: Sequence[Span], draft: bool = False) -> list[Output]:
        return self._run(self._draft if draft else self._model, self._cache, self._half_cache, spans)

    def build_draft(self) -> Iterator[None]:
        """The int8 model behind a 4-bit screen of its head. An int8 engine has both already."""
        if self._draft is not self._model:  # a forked child has its parent's
            return
        copy = self._packed
        if copy.format != Format.i8:
            if 1.5 * copy.memory.nbytes > usable_memory():
                raise MemoryError("too little memory")
            source = copy.weights()
            copy = Packed(source, self._isa, Format.i8, copy.embeddings)
            yield from self._fill(copy, source)
        self._draft = copy.model(screened=True)

    def bandwidth(self) -> float:
        began, passes = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < 0.2:
            self._runner.read(self._packed.memory[: self.weight_bytes])
            passes += 1
        return passes * self.weight_bytes / seconds

    def _new_cache(self, blocks: int, half: bool) -> NDArray[np.uint8]:
        return _cpu.allocate(blocks * self._runner.block_bytes(self.config.n_layer, half)).reshape(blocks, -1)

    def _fill(self, packed: Packed, source: Weights) -> Iterator[None]:
        yield from packed.fill(source, self._threads)
        if packed.format != Format.i8:
            return
        depths = [dense.matrix.depth for dense in (*source.body, source.head)]
        moments = [np.zeros((2, -(-depth // 64) * 64)) for depth in depths]
        rows = 0
        for count in self._sample(packed.model(), packed.model(moments=moments)):
            rows += count
            yield
        calibrations = []
        for sums, depth, norms in zip(moments, depths, packed.weight_norms, strict=True):
            mean, square = np.nan_to_num(sums[:, :depth] / max(rows, 1)).astype(np.float32)
            calibrations.append(Calibration.from_statistics(mean, np.sqrt(np.abs(square - mean**2)), norms))
        yield from packed.fill(source, self._threads, calibrations)

    def _sample(self, model: _cpu.Model, observed: _cpu.Model) -> Iterator[int]:
        """Samples the calibration texts, and yields how many rows each step has shown to `observed`."""
        config = self.config
        cache = self._new_cache(CALIBRATION_TEXTS, half=True)
        length = min(self.block_size, config.n_positions)
        tokens = [text * config.vocab_size // CALIBRATION_TEXTS**2 for text in range(CALIBRATION_TEXTS)]
        for slot in range(length):
            spans = []
            for text, token in enumerate(tokens):
                # After their first token the texts jump, so that between them they cover the window.
                jump = (config.n_positions - length) * text // (CALIBRATION_TEXTS - 1) if slot else 0
                query = Query(rule=Rule(temperature=1.0), key=text * length + slot)
                spans.append(Span([token], slot, [text], 1, queries=[query], positions=[slot + jump]))
            # A text's first token has huge activations, which no other token shares.
            outputs = self._run(observed if slot else model, cache, True, spans)
            tokens = [max(output.answers[0].token, 0) for output in outputs]
            yield len(spans) if slot else 0

    def _run(
        self, model: _cpu.Model, cache: NDArray[np.uint8], half: bool, spans: Sequence[Span]
    ) -> list[Output]:
        records, queries = [], []
        blocks: list[int] = []
        tokens: list[int] = []
        positions: list[int] = []
        edits: list[NDArray[Any]] = []
        noise: list[NDArray[np.float32]] = []
        edit_count = 0
        for span in spans:
            records.append((len(span.tokens), span.start, span.wanted, len(blocks)))
            blocks += span.blocks
            tokens += span.tokens
            positions += span.position_ids()
            for query in span.queries or [Query()] * span.wanted:
                first_edit, noise_row = edit_count, -1
                if query.edits is not None:
                    edits.append(query.edits.view(np.int32))  # far quicker to join than records
                    edit_count += len(query.edits)
                if query.noise is not None:
                    noise_row = len(noise)
                    noise.append(query.noise)
                choice = (
                    *query.rule,
                    query.logprobs,
                    first_edit,
                    edit_count - first_edit,
                    noise_row,
                    query.key,
                )
                queries.append((span.want, query.token, *choice))
        embeddings = [span.embeddings for span in spans if span.embeddings is not None]

        hidden, logits, found, alternatives = self._runner.step(
            model,
            cache,
            half,
            np.array(records, _cpu.SPAN),
            np.array(blocks, np.int32),
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.array(queries, _cpu.QUERY),
            np.concatenate(edits).view(EDIT) if edits else NO_EDITS,
            np.concatenate(embeddings) if embeddings else None,
            np.stack(noise) if noise else None,
        )

        outputs, answers, row = [], found.tolist(), 0
        for span in spans:
            if span.want is Want.HIDDEN:
                outputs.append(Output(rows=hidden[: span.wanted] * self._final_gain + self._final_shift))
                hidden = hidden[span.wanted :]
            elif span.want is Want.LOGITS:
                outputs.append(Output(rows=logits[: span.wanted]))
                logits = logits[span.wanted :]
            else:
                own = []
                for at, query in enumerate(span.queries, row):
                    best = (alternatives[at, : query.logprobs].tolist(),) if query.logprobs > 0 else ()
                    own.append(Answer(*answers[at] + best))
                outputs.append(Output(own))
            row += span.wanted
        return outputs
