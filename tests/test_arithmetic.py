"""The number formats at their edges, on each instruction set: no overflow, and no harm from stale bytes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from gpt2_kernels import _cpu

pytestmark = pytest.mark.parametrize("isa", _cpu.instruction_sets())
# The error of a dot product, as a share of the product of its vectors' norms. In integers, each side's
# 128 values are rounded by half a unit.
ERRORS = {"f32": 1e-6, "i16": 128**0.5 / 16383, "i8": 128**0.5 / 127}


def awkward(rng, depth):
    """Rows that fill an integer sum, or put all of their weight on two neighbours, or have none."""
    rows = rng.standard_normal((12, depth))
    rows[0], rows[1], rows[2] = 1, -1, 0
    rows[3, :2], rows[4, :2], rows[5, -1] = 1e4, -1e4, 1e4
    rows[6] = np.abs(rows[6])
    return rows


def dense(isa, name, weights):
    depth, columns = weights.shape
    shape = (isa, getattr(_cpu.Format, name), depth, columns)
    matrix = _cpu.Matrix(*shape, _cpu.allocate(_cpu.matrix_bytes(*shape)))
    matrix.write(0, weights)
    ones = np.ones(depth, np.float32)
    return matrix, _cpu.Dense(matrix, ones, 0 * ones, np.zeros(columns, np.float32))


@pytest.mark.parametrize("name", ERRORS)
@settings(max_examples=15)
@given(depth=st.sampled_from([12, 64, 130, 256]), seed=st.integers(0, 99))
def test_products_of_awkward_rows_and_columns(isa, name, depth, seed):
    rng = np.random.default_rng(seed)
    x, w = (np.float32(awkward(rng, depth) * 10 ** rng.uniform(-6, 6, (12, 1))) for _ in range(2))
    matrix, first = dense(isa, name, w.T)
    _, second = dense(isa, "f32", np.eye(12, depth, dtype=np.float32))
    runner = _cpu.Runner(isa, depth, 12, 1, 1, 1)
    actual = runner.mlp(first, _cpu.Activation.none, second, x)[:, :12]
    x, w = np.float64(x), np.float64(w)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    allowed = ERRORS[name] * sizes + ERRORS["f32"] * np.linalg.norm(x @ w.T, axis=1, keepdims=True) + 1e-15
    assert (np.abs(actual - x @ w.T) <= allowed).all()
    if name == "f32":
        assert np.array_equal(matrix.read(0, 12), w.T)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("size", "sharpness"), [(64, 0), (64, 1), (7, 3), (80, 1)])
def test_attention_on_a_cache_full_of_nans(isa, half, size, sharpness):
    """With no sharpness and equal values, the integer sums of a stretch are at their largest."""
    count, rng = 301, np.random.default_rng(0)
    qkv = rng.standard_normal((count, 3, size), np.float32) * sharpness
    qkv[:, 2] += 1
    qkv[:, 2] *= 1e6
    runner = _cpu.Runner(isa, size, 1, 1, 1, 1)
    cache = _cpu.allocate(10 * runner.block_bytes(1, half)).reshape(10, -1)
    cache.fill(255)
    spans, blocks = np.array([(count, 0, 0, 0)], _cpu.SPAN), np.arange(10, dtype=np.int32)
    actual = runner.attention(cache, half, spans, blocks, qkv.reshape(count, -1), size**-0.5)
    expected = scaled_dot_product_attention(*torch.from_numpy(qkv).double().unbind(1), is_causal=True)
    np.testing.assert_allclose(actual / 1e6, expected / 1e6, atol=5e-3 if half else 5e-5)
