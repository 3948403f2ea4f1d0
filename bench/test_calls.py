"""Whole calls on gpt2: `pytest bench/test_calls.py`."""

import pytest


@pytest.mark.parametrize("name", ["sampled", "greedy", "prefill", "batch", "long"])
def test_generate(benchmark, engine, loads, name):
    load, benchmark.group = loads[name], name
    options = {"max_new_tokens": load.new_tokens, "top_k": load.top_k, "seed": 0, "ignore_eos": True}
    results = benchmark.pedantic(engine.generate, [load.prompts], options, rounds=3, warmup_rounds=1)
    assert [len(result.token_ids) for result in results] == [load.new_tokens] * len(load.prompts)


@pytest.mark.parametrize("name", ["score", "sentences"])
def test_score(benchmark, engine, loads, name):
    load, benchmark.group = loads[name], name
    scores = benchmark.pedantic(engine.score, [load.prompts], rounds=3, warmup_rounds=1)
    assert sum(score.count + 1 for score in scores) == load.tokens
