"""A request's bits do not depend on the batch, the chunks, the threads, speculation or the prefix cache."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_engine import Engine
from gpt2_engine.backends.seam import Query, Span, Want
from gpt2_engine.runtime import speculation
from gpt2_engine.runtime.costs import StepCost
from gpt2_kernels import _cpu
from models import random_ids, tiny_hf

PRECISIONS = ["fp32", "half", "int8"]
PLAIN = {"device": "cpu", "speculate": False, "prefix_cache": False}

decoding = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(20, 120), "seed": st.integers(0, 99)},
    optional={
        "temperature": st.sampled_from([0, 0.5, 1, 2]),
        "top_k": st.sampled_from([1, 5, 40, 950]),
        "top_p": st.sampled_from([0.3, 0.9]),
        "min_p": st.just(0.05),
        "repetition_penalty": st.just(1.3),
        "presence_penalty": st.just(0.5),
        "frequency_penalty": st.just(0.2),
        "no_repeat_ngram_size": st.integers(1, 4),
        "logit_bias": st.just({13: 2.0, 11: -100}),
        "min_new_tokens": st.just(15),
        "stop_token_ids": st.just([30]),
        "logprobs": st.integers(0, 3),
        "n": st.integers(1, 2),
    },
)


@pytest.fixture
def eager_speculation(monkeypatch):
    """Fixed costs under which guessing always pays, so that what is tested does not depend on the clock."""
    monkeypatch.setattr(speculation, "STEPS_TO_REPAY", 0)
    monkeypatch.setattr(speculation, "BUILD_SHARE", 10**6)
    monkeypatch.setattr(speculation, "_updated", lambda cost, *_: cost or StepCost(1, 1.0))
    monkeypatch.setattr(speculation, "LONGEST_DRAFT", 7)
    monkeypatch.setattr(speculation.Speculator, "_draft_rate", lambda *_: 9.0)
    monkeypatch.setattr(speculation.Speculator, "_draft_seconds", lambda *_: 0.0)


def count_steps(engine):
    backend, counts = engine.client.backend, {True: 0, False: 0}
    step = backend.step

    def counted(spans, draft=False):
        counts[draft] += 1
        return step(spans, draft)

    backend.step = counted
    return counts


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("isa", _cpu.instruction_sets())
def test_chunks_batches_and_threads(monkeypatch, isa, precision):
    monkeypatch.setenv("GPT2_ENGINE_ISA", isa)
    model, ids = tiny_hf(n_positions=600, n_embd=144), random_ids(600)
    expected = Engine.from_module(model, precision=precision, threads=1, **PLAIN).logits(ids).numpy()
    engine = Engine.from_module(model, precision=precision, threads=3, **PLAIN)
    backend = engine.client.backend

    @settings(max_examples=6)
    @given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 7, 13, 33, 200]), st.integers(0, 30)), min_size=8))
    def check(chunks):
        start, blocks = 0, list(range(40, 21, -1))
        for count, beside in chunks:
            if part := ids[start : start + count]:
                other = [Span(ids[:beside], 0, [0], beside // 2, Want.HIDDEN)] if beside else []
                *_, output = backend.step([*other, Span(part, start, blocks, len(part), Want.LOGITS)])
                assert np.array_equal(output.rows, expected[start : start + count])
                start += count

    check()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("isa", _cpu.instruction_sets())
def test_scores_in_chunks_of_their_own_or_beside_a_choice(monkeypatch, isa, precision):
    """Only a step of scores alone takes the fused head."""
    monkeypatch.setenv("GPT2_ENGINE_ISA", isa)
    engine = Engine.from_module(tiny_hf(n_positions=320, vocab_size=777), precision=precision, **PLAIN)
    step, ids = engine.client.backend.step, [*random_ids(298, 777), 0, 776]
    scored = Span(ids, 0, list(range(10)), len(ids), queries=[Query(token, 0) for token in ids])
    (alone,), (beside, _) = step([scored]), step([scored, Span([1], 0, [10], 1, queries=[Query()])])
    assert alone.answers == beside.answers
    assert [answer.token for answer in alone.answers] == ids


def test_ragged_prompts_equal_their_solo_runs(gpt2, prose):
    prompts = [prose[1000:1005], prose[1100:1200], prose[1300:2200], prose[7:8]]
    options = {"max_new_tokens": 4, "top_k": 40, "seed": 3, "logprobs": 2}
    with Engine.from_pretrained("gpt2", threads=1, **PLAIN) as solo:
        assert gpt2.generate(prompts, **options) == [solo.generate(prompt, **options) for prompt in prompts]
        assert torch.equal(gpt2.logits(prompts[:2])[1], solo.logits(prompts[1]))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_speculation_and_the_prefix_cache_on_a_small_model(eager_speculation, precision):
    model = tiny_hf(vocab_size=1500)
    plain = Engine.from_module(model, precision=precision, **PLAIN)
    fast = Engine.from_module(model, precision=precision, device="cpu")
    steps, ids = count_steps(fast), random_ids(120, 1500)

    @given(
        st.lists(st.integers(1, 120), min_size=1, max_size=4), decoding, st.sampled_from(["slide", "shift"])
    )
    def check(lengths, options, overflow):
        prompts = [ids[:length] for length in lengths]
        expected = [plain.generate(prompt, overflow=overflow, **options) for prompt in prompts]
        assert fast.generate(prompts, overflow=overflow, **options) == expected

    check()
    assert steps[True] > 500


@pytest.mark.parametrize("precision", PRECISIONS)
def test_speculation_on_real_weights(eager_speculation, precision):
    plain = Engine.from_pretrained("distilgpt2", precision=precision, **PLAIN)
    fast = Engine.from_pretrained("distilgpt2", precision=precision, device="cpu")
    steps, made = count_steps(fast), []

    @settings(max_examples=12)
    @given(decoding, st.sampled_from([None, ["\n\n", "ing the"]]))
    def check(options, stop):
        prompts = ["Hello, my name is", "In 1492, the"]
        options |= {"n": 1, "stop": stop, "ignore_eos": True}
        expected = plain.generate(prompts, **options)
        chunks = list(fast.stream(prompts, **options))
        for index, whole in enumerate(expected):
            own = [chunk for chunk in chunks if chunk.index == index]
            assert "".join(chunk.text for chunk in own) == whole.text
            assert [token for chunk in own for token in chunk.token_ids] == whole.token_ids
            assert [entry for chunk in own for entry in chunk.logprobs or []] == (whole.logprobs or [])
        made.append(max(len(whole.token_ids) for whole in expected))

    check()
    assert steps[False] < sum(made) / 3  # most guesses were right
