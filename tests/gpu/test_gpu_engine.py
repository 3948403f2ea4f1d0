"""Whole calls through the Triton backend, against transformers, the reference and the torch backend."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models

from gpt2_engine import Engine
from gpt2_engine.backends.seam import EMBEDDED, Query, Rule, Span, Want
from gpt2_engine.reference import GPT2, GPT2Config
from gpt2_kernels.gpu import linear
from models import divergence, hf_logits, random_ids, tiny_hf

WORDS = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(131)}, "<0>"))


@pytest.fixture(scope="module")
def model():
    return tiny_hf(n_layer=1, n_embd=40, n_head=2, n_inner=52, n_positions=160)


@pytest.fixture(scope="module")
def engine(model, device):
    with Engine.from_module(model, device=device, backend="triton", tokenizer=WORDS) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(model):
    with Engine.from_module(model, device="cpu", backend="torch", tokenizer=WORDS) as engine:
        yield engine


@pytest.fixture
def trips(engine, monkeypatch):
    """The number of steps in each call of `decode`."""
    counts, backend = [], engine.client.backend
    decode = backend.decode
    monkeypatch.setattr(backend, "decode", lambda spans, steps: counts.append(steps) or decode(spans, steps))
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 1e-2},
        {"scale_attn_weights": False, "activation_function": "gelu", "tie_word_embeddings": False},
    ],
)
def test_logits_and_hidden_states(device, settings):
    model, ids = tiny_hf(n_layer=2, n_inner=100, **settings), random_ids(19)
    with Engine.from_module(model, device=device, backend="triton") as engine, torch.no_grad():
        torch.testing.assert_close(engine.logits(ids), hf_logits(model, ids), atol=1e-4, rtol=0)
        hidden = model.transformer(torch.tensor([ids])).last_hidden_state[0]
        torch.testing.assert_close(engine.hidden_states(ids), hidden, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "half"])
def test_greedy_tokens_are_the_references_even_past_the_window(device, precision):
    torch.manual_seed(0)
    reference = GPT2(GPT2Config(vocab_size=65, n_positions=8, n_embd=24, n_layer=2, n_head=2)).eval()
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ids = random_ids(5, 65)
    expected = reference.generate(torch.tensor([ids]), 6, temperature=0)[0, 5:].tolist()
    with Engine.from_module(reference, device=device, backend="triton", precision=precision) as engine:
        assert engine.generate(ids, max_new_tokens=6).token_ids == expected


def test_a_ragged_batch_decodes_many_steps_a_trip(engine, plain, trips, monkeypatch):
    monkeypatch.setattr(engine.client.backend, "steps_ahead", 4)
    prompts = [random_ids(length, seed=length) for length in (1, 61, 126)]  # two grow into a new block
    options = {"max_new_tokens": 7, "top_k": 20, "seed": 3}
    assert engine.generate(prompts, **options) == plain.generate(prompts, **options)
    assert trips == [4, 2]


def test_end_tokens_and_stop_strings_cut_a_trip_short(engine, plain, trips):
    ids, options = random_ids(4), {"max_new_tokens": 6, "temperature": 2.0, "seed": 1}
    free = plain.generate(ids, **options).token_ids
    assert len(set(free)) == 6
    for ending in ({"stop_token_ids": [free[2]]}, {"stop": f"<{free[3]}>"}):
        result = engine.generate(ids, **options, **ending)
        assert result == plain.generate(ids, **options, **ending)
        assert result.finish_reason == "stop" and len(result.token_ids) < 6
    assert [token for chunk in engine.stream(ids, **options) for token in chunk.token_ids] == free
    assert trips == [5, 5, 5]


def test_samples_share_a_prompt_and_a_cached_prefix(engine, plain):
    ids, options = random_ids(70, seed=9), {"max_new_tokens": 3, "temperature": 1.0, "seed": 0}
    for n in (2, 1):
        assert engine.generate(ids, n=n, **options) == plain.generate(ids, n=n, **options)


def test_penalties_and_logprobs_take_a_step_a_trip(engine, plain, trips):
    options = {"max_new_tokens": 4, "repetition_penalty": 1.5, "logit_bias": {7: 2.0}, "logprobs": 2}
    actual, expected = (each.generate(random_ids(6), **options) for each in (engine, plain))
    assert actual.token_ids == expected.token_ids and not trips
    for ours, theirs in zip(actual.logprobs, expected.logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_scores_and_logits_come_in_slices(engine, plain, monkeypatch):
    monkeypatch.setattr("gpt2_engine.backends.gpu.HEAD_ROWS", 4)
    ids = random_ids(11)
    actual, expected = engine.score(ids), plain.score(ids)
    assert actual.ranks == expected.ranks
    assert actual.logprobs[1:] == pytest.approx(expected.logprobs[1:], abs=1e-4)
    assert actual.entropies[1:] == pytest.approx(expected.entropies[1:], abs=1e-4)
    torch.testing.assert_close(engine.logits(ids), plain.logits(ids), atol=1e-4, rtol=0)


def test_one_step_serves_every_kind_of_span(model, device):
    random = np.random.default_rng(0)
    noisy = Query(rule=Rule(1.0), noise=random.gumbel(size=131).astype(np.float32))
    spans = [
        Span(random_ids(3), 0, [2], 2, Want.LOGITS, positions=[9, 0, 159]),
        Span(random_ids(2), 0, [0], 2, queries=[Query(5), noisy]),
        Span(random_ids(4), 0, [4]),
        Span([EMBEDDED] * 2, 0, [1], 1, Want.HIDDEN, embeddings=random.random((2, 40), np.float32)),
        Span([3], 0, [3], 1, Want.LOGITS),
    ]
    results = []
    for settings in ({"device": device, "backend": "triton"}, {"device": "cpu", "backend": "torch"}):
        with Engine.from_module(model, **settings) as engine:
            results.append(engine.client.backend.step(spans))
    for actual, expected in zip(*results, strict=True):
        # The GPU reports no lead.
        assert list(actual.answers) == [answer._replace(lead=np.inf) for answer in expected.answers]
        if expected.rows is not None:
            np.testing.assert_allclose(actual.rows, expected.rows, rtol=0, atol=1e-4)


def test_overflow_in_half_is_an_error(device):
    model = tiny_hf(n_layer=1, n_embd=16, n_head=1)
    model.transformer.h[0].mlp.c_fc.bias.data.fill_(1e6)
    engine = Engine.from_module(model, device=device, backend="triton", precision="half")
    with engine, pytest.raises(FloatingPointError, match="precision='fp32'"):
        engine.generate([1, 2], max_new_tokens=3)


def test_what_the_backend_cannot_do_is_refused(model, device):
    with pytest.raises(ValueError, match="precision='int8' has no GPU kernels"):
        Engine.from_module(model, device=device, backend="triton", precision="int8")
    with pytest.raises(ValueError, match=f"cache_memory={2**50} is more than"):
        Engine.from_module(model, device=device, backend="triton", cache_memory=2**50)
    with pytest.raises(ValueError, match="head size 136"):
        Engine.from_module(tiny_hf(n_layer=1, n_embd=136, n_head=1), device=device, backend="triton")


def test_half_keeps_its_guarantee_on_real_weights(device, hf_gpt2, prose, monkeypatch):
    if device.type == "cpu":  # the interpreter's time goes by the number of tiles
        monkeypatch.setattr(linear, "TILINGS", [linear.Tiling(64, 1024, 512, 4, 1, 0)])
    ids = prose[: 64 if device.type == "cpu" else 1024]
    with Engine.from_module(hf_gpt2, device=device, backend="triton", precision="half") as engine:
        assert divergence(hf_logits(hf_gpt2, ids), engine.logits(ids))[0] <= 5e-6


@pytest.mark.parametrize("precision, tolerance", [("fp32", 2e-3), ("half", 5e-2)])
@pytest.mark.parametrize("width", [768, 1600])
def test_real_shapes_at_every_batch_size(gpu, precision, tolerance, width):
    """A greedy token must be within the tolerance of transformers' best, as near ties go either way."""
    model = tiny_hf(n_layer=2, n_embd=width, n_head=width // 64, n_positions=1024, vocab_size=50257)
    batches = [
        [random_ids(900 // size + at % 5, 50257, at) for at in range(size)] for size in (1, 3, 20, 256)
    ]
    runs = []
    for _ in range(2):
        with Engine.from_module(model, device=gpu, precision=precision) as engine:
            assert engine.client.backend.description.startswith("Triton")
            runs.append([engine.generate(prompts, max_new_tokens=40) for prompts in batches])
    assert runs[0] == runs[1]
    model.to(gpu)
    for prompts, results in zip(batches, runs[0], strict=True):
        for prompt, result in zip(prompts, results, strict=True):
            ids = torch.tensor([prompt + result.token_ids], device=gpu)
            with torch.no_grad():
                logits = model(ids).logits[0, len(prompt) - 1 : -1]
            assert (logits.amax(1) - logits.gather(1, ids[:, len(prompt) :].T)[:, 0]).max() <= tolerance
