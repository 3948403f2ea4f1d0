"""Whatever crosses into C++ is checked there: a wrong argument is an exception, never a stray access."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_engine.backends.seam import EDIT, Query, Rule, Span, Want
from gpt2_kernels import _cpu


def asking(**fields):
    return Span([1], 0, [0], 1, queries=[Query(**fields)])


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([131], 0, [0]), "token is outside"),
        (Span([-2], 0, [0]), "token is outside"),
        (Span([-1], 0, [0]), "one embedding"),
        (Span([-1], 0, [0], embeddings=np.ones((1, 5), np.float32)), "row length"),
        (Span([1], 96, [0] * 4), "position is outside"),
        (Span([1], 0, [0], positions=[0, 1]), "one id and position"),
        (Span([1], 32, [0]), "too few blocks"),
        (Span([1], -1, [0]), "bad span"),
        (Span([], 0, [0]), "bad span"),
        (Span([1], 0, [0], 2, Want.LOGITS), "bad span"),
        (Span([1], 0, [10**6]), "outside the cache"),
        (Span([1] * 513, 0, [0] * 17, positions=[0] * 513), "too many tokens"),
        (Span([1, 2], 0, [0], 2, queries=[Query()]), "one query"),
        (asking(token=131), "scored token"),
        (asking(logprobs=132), "logprobs"),
        (asking(rule=Rule(temperature=np.nan)), "temperature"),
        (asking(rule=Rule(top_k=-1)), "top_k"),
        (asking(edits=np.array([(131, 0, 1, 0)], EDIT)), "edit is outside"),
        (asking(noise=np.ones(5, np.float32)), "row length"),
    ],
)
def test_a_step_checks_its_arguments(tiny, span, message):
    with pytest.raises(ValueError, match=message):
        tiny.client.backend.step([span])


@settings(max_examples=300)
@given(
    st.floats(width=32),
    st.floats(width=32),
    st.floats(0, 2, width=32),
    st.integers(0, 131),
    st.integers(1, 131),
)
def test_any_edit_and_temperature_give_a_token(tiny, value, temperature, top_p, top_k, count):
    edits = np.array([(token, value, value, value) for token in range(count)], EDIT)
    with contextlib.suppress(ValueError):
        (output,) = tiny.client.backend.step([asking(rule=Rule(temperature, top_p, 0.1, top_k), edits=edits)])
        assert 0 <= output.answers[0].token < 131


def test_matrices_check_their_arguments():
    f32, ones = _cpu.Format.f32, np.ones(8, np.float32)
    memory = _cpu.allocate(_cpu.matrix_bytes("generic", f32, 8, 100))
    matrix = _cpu.Matrix("generic", f32, 8, 100, memory)
    weights = np.arange(800, dtype=np.float32).reshape(8, 100)
    matrix.write(0, weights[::-1, ::-1])
    assert np.array_equal(matrix.read(64, 36), weights[::-1, 35::-1])
    for call in (
        lambda: _cpu.Matrix("generic", f32, 8, 100, memory[:-1]),
        lambda: _cpu.Matrix("sparc", f32, 8, 100, memory),
        lambda: _cpu.matrix_bytes("generic", f32, -1, 1),
        lambda: matrix.write(64, weights),
        lambda: matrix.write(0, weights[:7]),
        lambda: matrix.read(1, 64),
        lambda: _cpu.Dense(matrix, ones, ones, ones),
        lambda: _cpu.Runner("generic", 10, 10, 3, 10, 1),
    ):
        with pytest.raises(ValueError):
            call()
