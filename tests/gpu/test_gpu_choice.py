"""The choice kernel against the NumPy rules."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from gpt2_engine.backends import choice
from gpt2_engine.backends.gpu import answer
from gpt2_engine.backends.seam import EDIT, Query, Rule
from gpt2_kernels.gpu.choice import Chooser, gumbel

RULES = [
    Rule(),
    Rule(0.7),
    Rule(1e-37),
    Rule(1e30, top_k=3),
    Rule(1.0, top_k=1),
    Rule(1.3, top_k=40),
    Rule(1.0, top_p=0.9),
    Rule(1.0, top_p=1e-30),
    Rule(2.0, min_p=0.1),
    Rule(1.0, min_p=1.0),
    Rule(1.5, top_p=0.8, min_p=0.01, top_k=60),
]


def random_logits(rows, vocab):
    return np.random.default_rng(vocab).normal(-90, 3, (rows, vocab)).astype(np.float32)


@pytest.fixture
def check(device, launch):
    def check(logits, queries):
        on_device = torch.tensor(logits, device=device)
        answers = answer(launch, Chooser(len(queries), 1, logits.shape[1], device), on_device, queries)
        np.testing.assert_array_equal(on_device.cpu().numpy(), logits)
        for row, query, actual in zip(logits, queries, answers, strict=True):
            expected = choice.answer(row, query)
            assert actual[:2] == expected[:2], query
            assert actual[2:4] == pytest.approx(expected[2:4], abs=2e-5)
            assert dict(actual.alternatives) == pytest.approx(dict(expected.alternatives), abs=2e-5)
        return answers

    return check


@triton.jit
def _noise(keys, out, COUNT: tl.constexpr):
    tokens = tl.arange(0, COUNT)
    tl.store(out + tokens, gumbel(tl.load(keys).to(tl.uint64), tokens))


@pytest.mark.parametrize("key", [0, 2**32, 2**63 - 5])
def test_the_noise_is_the_cpus(device, key):
    out = torch.empty(4096, device=device)
    with np.errstate(over="ignore"):
        _noise[(1,)](torch.tensor([key], device=device), out, COUNT=4096, enable_fp_fusion=True)
    np.testing.assert_allclose(out.cpu().numpy(), choice.gumbel(key, 4096), rtol=0, atol=4e-6)


@pytest.mark.parametrize("vocab", [65, 4999])
def test_rules(check, vocab):
    queries = [Query(rule=rule, key=2**62 + 7919 * at) for at, rule in enumerate(RULES)]
    check(random_logits(len(queries), vocab), queries)


def test_rules_on_gpt2s_vocabulary(check):
    rules = [Rule(), Rule(1.0, top_k=40), Rule(0.6, top_p=0.9), Rule(1.0, top_k=950)]
    check(random_logits(len(rules), 50257), [Query(-1, 2, rule, 2**32 - 1) for rule in rules])


@pytest.mark.parametrize("rule", [Rule(1.0, top_k=9), Rule(1.0, top_k=600), Rule(2.0, top_p=0.7), RULES[-1]])
@pytest.mark.parametrize("ties", [False, True])
def test_filters_keep_exactly_the_same_tokens(check, rule, ties):
    """Noise that grows down the ranking makes the last kept token win, so a wrong floor shows."""
    logits = random_logits(1, 2500)
    logits = logits.round() if ties else logits
    noise = 100.0 * np.argsort(np.argsort(-logits[0])).astype(np.float32)
    check(logits, [Query(rule=rule, noise=noise)])


def test_the_lowest_id_wins_a_tie(check):
    logits = np.zeros((2, 4999), np.float32)
    logits[0, [4000, 700, 513]] = 1
    assert [found.token for found in check(logits, [Query()] * 2)] == [513, 0]


def test_edits_change_the_choice_but_not_the_statistics(check):
    vocab = 700
    logits = random_logits(6, vocab)
    logits[1] += 90
    best = logits.argmax(1)
    edits = [
        [(best[0], 0, 1.5, 0)],
        [(best[1], 1, 40, 0.5)],
        [(token, -np.inf, 1, 0) for token in range(vocab) if token != 3],
        [(token, -np.inf, 1, 0) for token in range(vocab)],
        [(5, 1e30, 1e-30, 0)],
        [],
    ]
    rules = [Rule(), Rule(), RULES[-1], Rule(1.0), RULES[-1], Rule(1.0)]
    queries = [Query(-1, 1, rule, 5, np.array(own, EDIT)) for rule, own in zip(rules, edits, strict=True)]
    tokens = [found.token for found in check(logits, queries)]
    assert tokens[0] != best[0] and tokens[1] != best[1] and tokens[2:5] == [3, 0, 5]


def test_given_tokens_are_scored(check):
    logits = random_logits(4, 4999)
    best = int(logits[1].argmax())
    answers = check(logits, [Query(4998, 0), Query(best, 5), Query(7), Query(-1, 1)])
    assert answers[1].logprob == dict(answers[1].alternatives)[best]  # exactly: lm-eval compares them


def test_logits_that_are_not_finite_have_no_token(check):
    logits = random_logits(4, 131)
    logits[:3, 130] = np.nan, np.inf, -np.inf
    answers = check(logits, [Query(rule=RULES[-1]), Query(3, 2), Query(), Query()])
    assert [found.token < 0 for found in answers] == [True, True, True, False]
