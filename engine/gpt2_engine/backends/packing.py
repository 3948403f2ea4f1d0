"""Packs a model's weights for the C++ kernels."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from gpt2_engine.backends.folding import Calibration, Folding, mean_column
from gpt2_engine.weights import Floats, Matrix, Weights
from gpt2_kernels import _cpu
from gpt2_kernels._cpu import Format
from gpt2_kernels.machine import usable_memory

SLICE = 192  # columns folded at once: the temporaries should stay in the second-level cache
MOST_THREADS = 8  # each holds a band in memory
JOBS_PER_TURN = 12  # per thread, between two pauses of `fill`


class Packed:
    """A model in one number format, in one area of huge pages. It is empty until `fill` has run."""

    def __init__(
        self, source: Weights, isa: str, format: Format, embeddings: _cpu.Matrix | None = None
    ) -> None:
        self.config = source.config
        self.format = format
        self._positions = source.positions
        self._layers = [*source.body, source.head]

        wanted = [(format, dense.matrix) for dense in self._layers]
        self._owns_embeddings = embeddings is None and (
            format != Format.f32 or source.embeddings is not source.head.matrix
        )
        if self._owns_embeddings:
            wanted.append((Format.f32 if format == Format.f32 else Format.i16, source.embeddings))
        if format == Format.i8:
            wanted.append((Format.i4, source.head.matrix))
        sizes = [_cpu.matrix_bytes(isa, kind, matrix.depth, matrix.columns) for kind, matrix in wanted]
        if sum(sizes) > usable_memory():
            raise MemoryError(
                f"the weights need {sum(sizes) >> 20} MiB, but this process may use {usable_memory() >> 20}; "
                "choose a smaller model or precision"
            )
        self.memory = _cpu.allocate(sum(sizes))
        self.step_bytes = sum(sizes[: len(self._layers)])
        matrices = [
            _cpu.Matrix(isa, kind, matrix.depth, matrix.columns, area)
            for (kind, matrix), area in zip(wanted, np.split(self.memory, np.cumsum(sizes)[:-1]), strict=True)
        ]
        self._screen = matrices.pop() if format == Format.i8 else None
        self.embeddings = matrices.pop() if self._owns_embeddings else embeddings or matrices[-1]
        self._matrices = matrices
        self._centre: Floats | None = None
        self.weight_norms: list[Floats] = []  # per layer and input, after an uncalibrated fill in i8

    def fill(self, source: Weights, threads: int, calibrations: Sequence[Calibration] = ()) -> Iterator[None]:
        """Writes the weights, pausing now and then. A calibrated fill comes after a plain one."""
        jobs: list[Callable[[], None]] = []
        squares: list[dict[int, Floats]] = []
        for number, dense in enumerate([*source.body, source.head]):
            folding = None
            layer = replace(
                dense, matrix=_reader(self._matrices[number], dense.matrix), bias=dense.bias.copy()
            )
            if self.format != Format.f32:
                if dense is source.head and self._centre is None:
                    self._centre = mean_column(dense.matrix)
                centre = self._centre if dense is source.head else None
                folding = Folding(dense, calibrations[number] if calibrations else None, centre)
                layer = replace(layer, gain=folding.gain, shift=folding.shift, level=folding.level)
            self._layers[number] = layer
            squares.append({})
            measure = squares[-1] if self.format == Format.i8 and not calibrations else None
            jobs += [
                partial(self._write, number, dense.matrix, band, folding, measure)
                for band in dense.matrix.bands()
            ]
        if self._owns_embeddings and not calibrations:
            jobs += [
                partial(_copy, source.embeddings, self.embeddings, *band)
                for band in source.embeddings.bands()
            ]

        threads = min(threads, MOST_THREADS)
        for first in range(0, len(jobs), threads * JOBS_PER_TURN):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda job: job(), jobs[first : first + threads * JOBS_PER_TURN]))
            yield
        _cpu.trim_heap()
        self.weight_norms = [
            np.sqrt(np.sum([parts[at] for at in sorted(parts)], axis=0)) for parts in squares
        ]

    def _write(
        self,
        number: int,
        source: Matrix,
        band: tuple[int, int],
        folding: Folding | None,
        squares: dict[int, Floats] | None,
    ) -> None:
        target, values = self._matrices[number], source.read(*band)
        if folding is None:
            return target.write(band[0], values)
        for offset in range(0, band[1], SLICE):
            first = band[0] + offset
            weights, bias = folding.columns(first, values[:, offset : offset + SLICE])
            self._layers[number].bias[first : first + len(bias)] = bias
            target.write(first, weights)
            if squares is not None:
                squares[first] = np.einsum("kn,kn->k", weights, weights)
            elif self._screen and target is self._matrices[-1]:
                self._screen.write(first, weights)

    def model(self, screened: bool = False, moments: Sequence[np.ndarray] = ()) -> _cpu.Model:
        """With `moments`, one array for each layer, the model sums its inputs and their squares there."""

        def bind(number: int, matrix: _cpu.Matrix) -> _cpu.Dense:
            layer = self._layers[number]
            eps = self.config.eps if layer.normalised else None
            sums = moments[number] if moments else None
            return _cpu.Dense(matrix, layer.gain, layer.shift, layer.bias, layer.level, eps, sums)

        *body, head = (bind(number, matrix) for number, matrix in enumerate(self._matrices))
        return _cpu.Model(
            self.embeddings,
            self._positions,
            body,
            [self.config.attention_scale(layer) for layer in range(self.config.n_layer)],
            getattr(_cpu.Activation, self.config.activation),
            head,
            bind(-1, self._screen) if screened and self._screen else None,
        )

    def weights(self) -> Weights:
        """The model as it is packed here, as the source for a narrower copy."""
        *body, head = self._layers
        return Weights(self.config, _reader(self.embeddings, head.matrix), self._positions, body, head)


def _reader(packed: _cpu.Matrix, like: Matrix) -> Matrix:
    return Matrix(like.depth, like.columns, 4 * SLICE, packed.read)


def _copy(source: Matrix, target: _cpu.Matrix, first: int, count: int) -> None:
    target.write(first, source.read(first, count))
