"""The C++ kernels at gpt2's shapes: `pytest bench/test_kernels.py`. GPT2_ENGINE_ISA picks the build."""

import numpy as np
import pytest

from gpt2_engine.backends.seam import Query, Rule, Span
from gpt2_kernels import _cpu
from gpt2_kernels.machine import instruction_set, usable_cores

WIDTH, INNER, HEADS = 768, 3072, 12


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 30


@pytest.fixture(scope="module")
def runner():
    return _cpu.Runner(instruction_set(), WIDTH, INNER, HEADS, 1, usable_cores())


@pytest.mark.parametrize("rows", [1, 12, 448])
@pytest.mark.parametrize("name", ["f32", "i16", "i8"])
def test_mlp(benchmark, runner, name, rows):
    """Its weights stay in the last-level cache, so this shows the multipliers and not the memory."""

    def dense(depth, columns):
        shape = (instruction_set(), getattr(_cpu.Format, name), depth, columns)
        matrix = _cpu.Matrix(*shape, _cpu.allocate(_cpu.matrix_bytes(*shape)))
        matrix.write(0, normal(depth, columns))
        return _cpu.Dense(matrix, 1 + normal(depth), normal(depth), normal(columns))

    benchmark.group = f"MLP, {rows} rows"
    layers = dense(WIDTH, INNER), _cpu.Activation.gelu_tanh, dense(INNER, WIDTH)
    assert np.isfinite(benchmark(runner.mlp, *layers, normal(rows, WIDTH))).all()


@pytest.mark.parametrize(("rows", "past"), [(1, 100), (1, 1000), (448, 448)])
@pytest.mark.parametrize("half", [False, True])
def test_attention(benchmark, runner, half, rows, past):
    benchmark.group = f"attention, {rows} rows after {past}"
    cache = _cpu.allocate(32 * runner.block_bytes(1, half)).reshape(32, -1)
    cache.fill(0)  # untouched pages would all be one page
    spans, blocks = np.array([(rows, past, 0, 0)], _cpu.SPAN), np.arange(32, dtype=np.int32)
    assert np.isfinite(
        benchmark(runner.attention, cache, half, spans, blocks, normal(rows, 3 * WIDTH), 1)
    ).all()


@pytest.mark.parametrize("rows", [1, 12, 32])
def test_step(benchmark, engine, rows):
    benchmark.group = f"step, {rows} rows"
    span = Span([13] * rows, 96, [0, 1, 2, 3], rows, queries=[Query(rule=Rule(1.0, top_k=40))] * rows)
    backend = engine.client.backend
    backend.step([Span([13] * 96, 0, span.blocks)])
    assert len(benchmark(backend.step, [span])[0].answers) == rows
