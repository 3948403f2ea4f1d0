import logging
import math

import numpy as np
import pytest
import torch

from gpt2_engine import Engine
from gpt2_engine.reference import GPT2
from models import hf_logits, random_ids, tiny_hf

HELLO = "Hello, my name is"
JOHN = " John. I'm a writer, and I'm a writer. I'm a writer. I'm"


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0, "top_k": 40}, {"temperature": 1e-30}, {"temperature": 1e-37}, {"top_k": 1}],
)
def test_the_greedy_text(gpt2, options):
    out = gpt2.generate(HELLO, max_new_tokens=20, **options)
    assert (out.text, len(out.token_ids), out.finish_reason) == (JOHN, 20, "length")


def test_the_torch_backend_generates_the_same(hf_tiny, tiny):
    plain = Engine.from_module(hf_tiny, device="cpu", backend="torch")
    prompts, options = [[1], random_ids(70)], {"top_p": 0.9, "seed": 2, "n": 2, "repetition_penalty": 1.2}
    assert plain.generate(prompts, max_new_tokens=40, **options) == tiny.generate(
        prompts, max_new_tokens=40, **options
    )


def test_every_form_of_prompt(tiny):
    expected = tiny.generate([3, 4, 5], max_new_tokens=3)
    assert expected.text is None
    for prompt in (
        (3, 4, 5),
        range(3, 6),
        np.array([3, 4, 5]),
        torch.tensor([3, 4, 5]),
        list(np.arange(3, 6)),
    ):
        assert tiny.generate(prompt, max_new_tokens=3) == expected
    for prompts in ([[3, 4, 5]], torch.tensor([[3, 4, 5]]), [torch.tensor([3, 4, 5])], iter([[3, 4, 5]])):
        assert tiny.generate(prompts, max_new_tokens=3) == [expected]


def test_empty_things(gpt2):
    from_start = gpt2.generate([50256], max_new_tokens=5)
    assert gpt2.generate("", max_new_tokens=5) == from_start
    assert gpt2.generate(["", "Hi"], max_new_tokens=5) == [from_start, gpt2.generate("Hi", max_new_tokens=5)]
    assert gpt2.generate([]) == [] == list(gpt2.stream([]))
    nothing = gpt2.generate(HELLO, max_new_tokens=0)
    assert (nothing.text, nothing.token_ids, nothing.finish_reason) == ("", [], "length")


@pytest.mark.parametrize("length", [1023, 1024, 1025])
def test_the_edge_of_the_window(gpt2, hf_gpt2, prose, length):
    ids = prose[:length]
    for _ in range(2):
        with torch.no_grad():
            ids.append(hf_gpt2(torch.tensor([ids[-1024:]]), logits_to_keep=1).logits.argmax().item())
    for count in (1, 2):
        expected = ids[length : length + count]
        assert gpt2.generate(prose[:length], max_new_tokens=count).token_ids == expected
        if length + count <= 1025:
            assert gpt2.generate(prose[:length], max_new_tokens=count, overflow="error").token_ids == expected
        else:
            with pytest.raises(ValueError, match=f"{length} prompt tokens and {count} new"):
                gpt2.generate(prose[:length], max_new_tokens=count, overflow="error")


def test_sliding_is_the_reference_and_says_once_that_it_is_slow(tmp_path, caplog):
    tiny_hf(n_positions=32).save_pretrained(tmp_path)
    engine, ids = Engine.from_pretrained(tmp_path), random_ids(20)
    expected = GPT2.from_pretrained(tmp_path)[0].generate(torch.tensor([ids]), 50, temperature=0)
    with caplog.at_level(logging.WARNING, "gpt2_engine"):
        for _ in range(2):
            assert engine.generate(ids, max_new_tokens=50).token_ids == expected[0, 20:].tolist()
    assert caplog.text.count("overflow='shift'") == 1


def test_shifting_goes_on_from_the_newer_half(tiny):
    ids = random_ids(90)
    made = tiny.generate(ids, max_new_tokens=30, overflow="shift").token_ids
    assert made[:7] == tiny.generate(ids, max_new_tokens=7).token_ids
    assert made[7:] == tiny.generate((ids + made[:7])[-48:], max_new_tokens=23).token_ids


def test_only_a_new_end_token_ends_the_text(gpt2, hf_gpt2):
    out = gpt2.generate([17250, 50256], max_new_tokens=3)
    assert out.token_ids[0] == hf_logits(hf_gpt2, [17250, 50256])[-1].argmax()
    assert out.finish_reason == "length"
    ending = {"logit_bias": {50256: 100}, "max_new_tokens": 4}
    out = gpt2.generate(HELLO, min_new_tokens=2, **ending)
    assert (out.text, out.token_ids[-1], out.finish_reason) == (" John.", 50256, "stop")
    assert gpt2.generate(HELLO, ignore_eos=True, **ending).text == "<|endoftext|>" * 4


def test_an_end_token_of_zero():
    out = Engine.from_module(tiny_hf(eos_token_id=0)).generate([5], logit_bias={0: 100})
    assert (out.token_ids, out.finish_reason) == ([0], "stop")


def test_seeds(gpt2):
    def texts(**options):
        return [out.text for out in gpt2.generate(HELLO, max_new_tokens=8, top_k=950, n=8, **options)]

    eight = texts(seed=1)
    assert len(set(eight)) == 8
    assert texts(seed=1) == eight
    assert len({*eight, *texts(seed=2), *texts(), *texts()}) == 32


def test_the_repetition_penalty_on_negative_logits(gpt2, hf_gpt2):
    ids = torch.tensor([gpt2.tokenizer.encode(HELLO).ids])
    expected = hf_gpt2.generate(ids, max_new_tokens=30, repetition_penalty=1.5, pad_token_id=0)[0, 5:]
    assert gpt2.generate(HELLO, max_new_tokens=30, repetition_penalty=1.5).token_ids == expected.tolist()


def test_logprobs_are_the_models_own(tiny, hf_tiny):
    ids = random_ids(40)
    options = {
        "temperature": 3,
        "top_k": 20,
        "logit_bias": {7: 2},
        "seed": 0,
        "logprobs": 3,
        "prompt_logprobs": 3,
    }
    out = tiny.generate(ids, max_new_tokens=9, **options)
    rows = hf_logits(hf_tiny, ids + out.token_ids[:-1]).log_softmax(-1)
    entries = out.prompt_logprobs + out.logprobs
    for token, row, entry in zip(ids[1:] + out.token_ids, rows, entries, strict=True):
        assert entry[:2] == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert list(entry.top) == row.topk(3).indices.tolist()
    assert tiny.generate(ids, max_new_tokens=0, **options).prompt_logprobs == out.prompt_logprobs
    assert tiny.generate([5], max_new_tokens=0, **options).prompt_logprobs == []


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Hi", {"temperature": -1}, "temperature .* -1"),
        ("Hi", {"temperature": math.nan}, "temperature .* nan"),
        ("Hi", {"temperature": math.inf}, "temperature .* inf"),
        ("Hi", {"top_p": 0}, "top_p .* 0"),
        ("Hi", {"top_k": 2.5}, r"top_k .* 2\.5"),
        ("Hi", {"top_k": -1}, "top_k .* -1"),
        ("Hi", {"max_new_tokens": -1}, "max_new_tokens .* -1"),
        ("Hi", {"n": 0}, "n must .* 0"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty .* 0"),
        ("Hi", {"logit_bias": {5: math.nan}}, r"logit_bias\[5\] .* nan"),
        ("Hi", {"stop": ""}, "stop holds ''"),
        ("Hi", {"stop": [5]}, "stop_token_ids"),
        ("Hi", {"overflow": "wrap"}, "'wrap'"),
        ("Hi", {"max_tokens": 5}, "'max_tokens'; did you mean 'max_new_tokens'"),
        ("a\ud800", {}, "surrogate .* character 1"),
        (b"Hi", {}, "b'Hi'"),
        (None, {}, "None"),
        ([1, 2.5], {}, r"2\.5"),
        (torch.tensor([1.0]), {}, r"1\.0"),
        *(([5, bad], {}, f"id {bad},") for bad in (-1, 50257, 2**40)),
        *(("Hi", {"logit_bias": {bad: 1}}, f"logit_bias has the id {bad},") for bad in (-1, 50257, 2**40)),
        *(
            ("Hi", {"stop_token_ids": [bad]}, f"stop_token_ids has the id {bad},")
            for bad in (-1, 50257, 2**40)
        ),
    ],
)
def test_bad_input_is_named_and_harmless(gpt2, prompt, options, message):
    for call in (gpt2.generate, gpt2.stream):
        with pytest.raises((ValueError, TypeError), match=message):
            call(prompt, **options)
    assert gpt2.generate(HELLO, max_new_tokens=1).text == " John"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "fp8"}, "'fp8'"),
        ({"threads": 0}, "threads"),
        ({"device": "abacus"}, "'abacus'"),
        ({"cache_memory": 5}, "cache_memory=5"),
        ({"cache_memory": 2**50, "device": "cpu"}, "cache_memory"),
    ],
)
def test_bad_settings_are_named(hf_tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        Engine.from_module(hf_tiny, **settings)


def test_a_small_cache_queues_what_fits_and_refuses_the_rest(tiny, hf_tiny):
    small = Engine.from_module(hf_tiny, device="cpu", cache_memory=2 * tiny.client.backend.block_bytes)
    prompts = [random_ids(30, seed=seed) for seed in range(9)]
    assert small.generate(prompts, max_new_tokens=35) == tiny.generate(prompts, max_new_tokens=35)
    with pytest.raises(ValueError, match="raise cache_memory"):
        small.generate(prompts, max_new_tokens=36)


@pytest.mark.parametrize("precision", ["fp32", "half", "int8"])
def test_overflowing_activations_fail_their_own_call_only(precision):
    model = tiny_hf(tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.wpe.weight[50] = 3e38
    engine = Engine.from_module(model, device="cpu", precision=precision)
    before = engine.generate([1, 2], max_new_tokens=40)
    with pytest.raises(FloatingPointError, match="not finite"):
        engine.score([1] * 60)
    with pytest.raises(FloatingPointError, match="not finite"):
        engine.generate(random_ids(60))
    assert engine.generate([1, 2], max_new_tokens=40) == before
