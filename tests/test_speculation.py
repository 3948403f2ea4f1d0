"""What decides how much is guessed. That guesses change no result is in test_invariance.py."""

import math
from types import SimpleNamespace

import pytest

from gpt2_engine import Engine
from gpt2_engine.backends.seam import Answer, Output
from gpt2_engine.options import parse_options
from gpt2_engine.prompts import Vocabulary
from gpt2_engine.runtime import speculation
from gpt2_engine.runtime.acceptance import Acceptance
from gpt2_engine.runtime.costs import StepCost
from gpt2_engine.runtime.generation import Generation


def test_a_short_call_builds_no_draft():
    with Engine.from_pretrained("distilgpt2", device="cpu") as engine:
        engine.client.backend.build_draft = lambda: (pytest.fail("built") for _ in range(1))
        assert len(engine.generate("Hello", max_new_tokens=20, top_k=40, ignore_eos=True).token_ids) == 20


def test_step_costs_are_learnt():
    def true_cost(rows):
        return 0.01 * (1 + (rows / 4) ** 3) ** (1 / 3)

    cost = StepCost(1, 0.05)  # a first step that was slow
    for rows in [1, 2, 12, 1, 6] * 8:
        cost.observe(rows, true_cost(rows))
    cost.observe(1, 5.0)  # and one that lost its core
    assert [cost(1), cost(16)] == pytest.approx([true_cost(1), true_cost(16)], rel=0.2)


def test_acceptance_is_learnt():
    exact, poor = Acceptance(), Acceptance()
    assert exact(0) < 0.6 < 0.99 < exact(1)
    for _ in range(50):
        exact.observe([0, 1, 1], kept=3)
        poor.observe([1] * 9, kept=1)
    assert exact(0) > 0.95 and exact.mean > 0.99
    assert poor(1) < 0.9 and poor.mean < 0.7


@pytest.mark.parametrize("doubtful", [1, 5, 12])
def test_a_draft_ends_at_a_doubtful_token(monkeypatch, tiny, doubtful):
    def step(spans, draft):
        (span,) = spans
        return [Output([Answer(span.start + 1, lead=0 if span.start + 1 == doubtful else math.inf)])]

    monkeypatch.setattr(speculation, "_updated", lambda cost, *_: cost)
    backend = SimpleNamespace(build_draft=lambda: None, step=step, max_rows=512)
    speculator = speculation.Speculator(backend, SimpleNamespace(grow=lambda *_: None))
    speculator._check_cost, speculator._draft_cost = StepCost(16, 1.0), StepCost(1, 0.2)
    speculator._has_draft = True
    options = parse_options({"max_new_tokens": 90}, Vocabulary(tiny.config, None))
    request = Generation(0, [0], options, 96, None)
    speculator.guess([request])
    assert request.guess == list(range(1, doubtful + 1))
