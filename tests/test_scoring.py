import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_engine import Engine
from models import hf_logits, random_ids


def test_every_figure_is_that_of_transformers(gpt2, hf_gpt2, prose):
    ids = prose[:300]
    score, rows = gpt2.score(ids), hf_logits(hf_gpt2, ids)[:-1].double().log_softmax(-1)
    own = rows[range(299), ids[1:]]
    assert score.token_ids == ids
    assert (score.logprobs[0], score.ranks[0], score.entropies[0]) == (None, None, None)
    assert score.logprobs[1:] == pytest.approx(own.tolist(), abs=2e-3)
    assert score.entropies[1:] == pytest.approx((-(rows.exp() * rows).sum(-1)).tolist(), abs=2e-3)
    best, worst = (1 + (rows > own[:, None] + slack).sum(-1) for slack in (2e-3, -2e-3))
    assert all(low <= rank <= high for low, rank, high in zip(best, score.ranks[1:], worst, strict=True))
    assert score.perplexity == pytest.approx(math.exp(-own.mean()), rel=1e-5)


def test_offsets_and_tokens(gpt2):
    score = gpt2.score("A café 😀\n")
    assert score.tokens == ["A", " café", " \ufffd", "\ufffd", "\n"]
    assert score.offsets == [(0, 1), (1, 6), (6, 8), (7, 8), (8, 9)]


def test_contexts_and_the_start_token(gpt2):
    whole = gpt2.score("Hello, my name is John.", bos=True)
    assert whole.logprobs == gpt2.score([50256, *whole.token_ids]).logprobs[1:]
    john, mary = gpt2.score([" John.", " Mary."], context="Hello, my name is")
    assert (john.is_greedy, mary.is_greedy, john.offsets) == (True, False, [(0, 5), (5, 6)])
    assert gpt2.score(" John.", "Hello, my name is", bos=True).logprobs == whole.logprobs[-2:]
    assert gpt2.score([" John.", "a b"], ["Hello, my name is", ""]) == [john, gpt2.score("a b")]


def test_nothing_to_score(gpt2):
    assert gpt2.score([]) == []
    for score in gpt2.score(["", "Hi"]):
        assert (score.total, score.count, score.perplexity) == (0, 0, None)
    assert gpt2.score("", context="Hi").token_ids == []


@settings(max_examples=80)
@given(st.integers(1, 200), st.integers(2, 96), st.data())
def test_windows_score_each_token_once(tiny, length, window, data):
    ids, stride = random_ids(length), data.draw(st.integers(1, window))
    expected = []
    for start in range(0, length, stride):
        expected += tiny.score(ids[start : start + window]).logprobs[len(expected) - start :]
    score = tiny.score(ids, window=window, stride=stride)
    assert (score.token_ids, score.logprobs) == (ids, expected)


@given(st.integers(1, 200), st.integers(1, 200))
def test_a_long_context_gives_way_to_its_text(tiny, context_length, length):
    context, ids = random_ids(context_length, seed=1), random_ids(length)
    score = tiny.score(ids, context)
    assert (score.token_ids, score.count) == (ids, length)
    if length <= 48:
        assert score.logprobs == tiny.score((context + ids)[-96:]).logprobs[-length:]


def test_a_document_longer_than_one_piece(hf_tiny, gpt2):
    engine, text = Engine.from_module(hf_tiny, tokenizer="gpt2"), "1,2.3!" * 8000
    score = engine.score(text, stride=96)
    assert score.token_ids == gpt2.tokenizer.encode(text).ids
    assert score.offsets == [(at, at + 1) for at in range(len(text))]


def test_streamed_scores_read_ahead_only_so_far(tiny):
    pairs = ((None, [1, 2, 3]) for _ in range(10**12))
    assert next(tiny.stream_scores(pairs)) == (0, tiny.score([1, 2, 3]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": [[1], [131]]}, "id 131"),
        ({"text": [[1], [2]], "context": [[1]] * 3}, "3 contexts for 2 texts"),
        ({"text": [1], "window": 97}, "window must be from 2 to 96"),
        ({"text": [1], "window": 8, "stride": 9}, "stride must be from 1 to 8"),
    ],
)
def test_bad_arguments(tiny, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny.score(**arguments)
