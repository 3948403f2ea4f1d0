"""Token choice: the kernel against its specification, and both against transformers and the reference."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gpt2_engine import Engine
from gpt2_engine.backends.choice import answer, gumbel
from gpt2_engine.backends.seam import EDIT, Query, Rule, Span, Want
from gpt2_engine.reference import GPT2, GPT2Config
from gpt2_kernels import _cpu
from models import hf_logits, random_ids, tiny_hf

VOCAB = 3001
rules = st.builds(
    Rule,
    st.sampled_from([0.0, 1e-30, 0.3, 1.0, 4.0]),
    st.sampled_from([1.0, 1e-6, 0.5, 0.95]),
    st.sampled_from([0.0, 0.1, 1.0]),
    st.sampled_from([0, 1, 2, 40, 950, VOCAB - 1]),
)
edits = st.dictionaries(
    st.integers(0, VOCAB - 1),
    st.tuples(st.sampled_from([0, 5, -math.inf]), st.sampled_from([1, 0.5, 2]), st.sampled_from([0, 1.5])),
)


@pytest.mark.parametrize("isa", _cpu.instruction_sets())
def test_the_kernel_follows_the_specification(monkeypatch, isa):
    monkeypatch.setenv("GPT2_ENGINE_ISA", isa)
    model = tiny_hf(vocab_size=VOCAB, n_layer=1)
    with torch.no_grad():
        model.lm_head.weight[1000:2000] = model.lm_head.weight[:1000]  # ties everywhere
    engine = Engine.from_module(model, device="cpu")
    step = engine.client.backend.step

    @settings(max_examples=150)
    @given(st.integers(0, 99), rules, st.integers(0, 2**64 - 1), edits, st.integers(-1, 9), st.booleans())
    def check(token, rule, key, edited, logprobs, own_noise):
        noise = gumbel(token, VOCAB).astype(np.float32) if own_noise else None
        query = Query(-1, logprobs, rule, key, np.array([(t, *e) for t, e in edited.items()], EDIT), noise)
        logits, chosen = step(
            [Span([token], 0, [0], 1, Want.LOGITS), Span([token], 0, [1], 1, queries=[query])]
        )
        expected, (actual,) = answer(logits.rows[0], query), chosen.answers
        assert actual[:2] == expected[:2]
        assert actual[2:4] == pytest.approx(expected[2:4], abs=1e-5)
        assert actual.lead == pytest.approx(expected.lead, abs=1e-4)
        assert dict(actual.alternatives) == pytest.approx(dict(expected.alternatives), abs=1e-5)

    check()


def test_the_noise_is_gumbel_and_independent_between_keys():
    first, second = gumbel(7, 50_000), gumbel(8, 50_000)
    assert stats.kstest(first, "gumbel_r").pvalue > 1e-3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.02


def assert_drawn_from(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities.numpy() * len(tokens)
    assert not counts[expected == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    pooled = [np.append(x[common], [x[rare].sum()] * int(rare.any())) for x in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.7, "top_k": 10}, [TopKLogitsWarper(10)]),
        ({"temperature": 1.5, "top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        (
            {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.2},
            [TopKLogitsWarper(50), TopPLogitsWarper(0.9), MinPLogitsWarper(0.2)],
        ),
    ],
)
def test_samples_follow_the_filtered_distribution(tiny, hf_tiny, options, warpers):
    scores = hf_logits(hf_tiny, [5, 6, 7])[-1:].double() / options["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    samples = tiny.generate([5, 6, 7], max_new_tokens=1, n=6000, seed=1, **options)
    assert_drawn_from([sample.token_ids[0] for sample in samples], scores[0].softmax(-1))


def test_pairs_of_tokens_follow_the_reference():
    torch.manual_seed(0)
    model = GPT2(GPT2Config(vocab_size=8, n_positions=8, n_embd=32, n_layer=1, n_head=2)).eval()
    with torch.no_grad():
        model.transformer.ln_f.weight *= 5
        chances = model(torch.tensor([[3, token] for token in range(8)]))[0].double().softmax(-1)
    samples = Engine.from_module(model).generate([3], max_new_tokens=2, temperature=1, n=8000, seed=0)
    pairs = [8 * sample.token_ids[0] + sample.token_ids[1] for sample in samples]
    assert_drawn_from(pairs, (chances[0, 0, :, None] * chances[:, 1]).flatten())


@given(
    st.integers(1, 20),
    st.sampled_from([1.0, 0.7, 1.5]),
    st.integers(0, 3),
    st.integers(0, 10),
    st.dictionaries(st.integers(1, 130), st.sampled_from([-4.0, 2.5]), max_size=5),
)
def test_penalties_and_bans_give_the_tokens_of_transformers(
    tiny, hf_tiny, length, penalty, gram, least, bias
):
    prompt = random_ids(length, 9, seed=length)
    end = tiny.generate(prompt, max_new_tokens=5).token_ids[-1]
    shared = {"repetition_penalty": penalty, "no_repeat_ngram_size": gram, "min_new_tokens": least}
    expected = hf_tiny.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, length, dtype=torch.long),
        max_new_tokens=25,
        eos_token_id=end,
        pad_token_id=end,
        sequence_bias={(token,): value for token, value in bias.items()} or None,
        **shared,
    )
    actual = tiny.generate(prompt, max_new_tokens=25, stop_token_ids=[end], logit_bias=bias, **shared)
    assert actual.token_ids == expected[0, length:].tolist()


def test_presence_and_frequency_count_new_tokens_only(tiny):
    prompt = tiny.generate([4], max_new_tokens=10).token_ids
    made = tiny.generate(prompt, max_new_tokens=60, presence_penalty=0.4, frequency_penalty=0.15).token_ids
    counts = torch.zeros(131)
    for token, logits in zip(made, tiny.logits(prompt + made)[9:], strict=False):
        assert token == (logits - 0.4 * (counts > 0) - 0.15 * counts).argmax()
        counts[token] += 1
    assert counts.max() > 1
