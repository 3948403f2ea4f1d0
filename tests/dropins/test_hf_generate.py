"""transformers' generate: the same tokens, and the same global generator afterwards."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gpt2_engine import accelerate
from gpt2_engine.hf.cache import CACHE_NAME
from models import random_ids, tiny_hf

IDS = torch.tensor(random_ids(36)).view(3, 12)
LEFT = (torch.arange(12) >= torch.tensor([[0], [5], [11]])).long()
ENDS = {"eos_token_id": [0, 7, 20, 33, 90], "pad_token_id": 2}


@pytest.fixture(scope="module")
def fast(hf_tiny):
    return accelerate(hf_tiny)


def same(fast, original, *arguments, seed=0, **keywords):
    """Both outputs, and how often the drop-in's forward ran."""
    keywords = {"max_new_tokens": 16} | keywords
    calls = []
    with fast.register_forward_pre_hook(lambda *_: calls.append(1)):
        torch.manual_seed(seed)
        actual, state = fast.generate(*arguments, **keywords), torch.get_rng_state()
    torch.manual_seed(seed)
    expected = original.generate(*arguments, **keywords)
    assert getattr(actual, "sequences", actual).tolist() == getattr(expected, "sequences", expected).tolist()
    assert torch.equal(state, torch.get_rng_state())
    return actual, expected, len(calls)


BANS = {
    "repetition_penalty": st.sampled_from([0.8, 1.5]),
    "no_repeat_ngram_size": st.integers(1, 3),
    "min_new_tokens": st.integers(0, 10),
    "min_length": st.integers(0, 22),
    "suppress_tokens": st.just([3, 50, 51]),
}
FILTERS = {
    "temperature": st.sampled_from([0.3, 1.7]),
    "top_k": st.sampled_from([0, 1, 5, 1000]),
    "top_p": st.sampled_from([0.3, 0.9]),
    "min_p": st.sampled_from([0.0, 0.1]),
    "num_return_sequences": st.just(2),
}
GREEDY = st.fixed_dictionaries({}, optional=BANS)
SAMPLED = st.fixed_dictionaries({"do_sample": st.just(True)}, optional=BANS | FILTERS)


@given(GREEDY | SAMPLED, st.sampled_from([{}, ENDS]), st.integers(0, 1000))
def test_plain_calls_take_the_engines_loop(fast, hf_tiny, options, ends, seed):
    mask = torch.ones_like(IDS)
    assert same(fast, hf_tiny, IDS, attention_mask=mask, seed=seed, **options, **ends)[2] == 0


@given(GREEDY | SAMPLED, st.integers(0, 1000))
def test_padded_prompts(fast, hf_tiny, options, seed):
    *_, calls = same(fast, hf_tiny, IDS, attention_mask=LEFT, seed=seed, **options, **ENDS)
    assert calls == 0 or options.keys() & {"repetition_penalty", "no_repeat_ngram_size"}


class Sharper(transformers.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return scores * 5


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4, "num_return_sequences": 3, **ENDS},
        {"num_beams": 3, "do_sample": True, "max_new_tokens": 40},
        {"num_beams": 3, "use_cache": False},
        {"do_sample": True, "typical_p": 0.5},
        {"do_sample": True, "top_p": 0.0},
        {"do_sample": True, "logits_processor": [Sharper(1.0)]},
        {"do_sample": True, "temperature": 3.0, "logits_processor": [transformers.TopPLogitsWarper(0.5)]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] % 5 == 0], **ENDS},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row, 9, 17]},
        {"bad_words_ids": [[5, 6], [8]]},
        {"token_type_ids": IDS % 2},
        {"position_ids": torch.arange(20, 32).repeat(3, 1)},
        {"prefill_chunk_size": 5, "renormalize_logits": True},
    ],
)
def test_other_calls_take_transformers_loop(fast, hf_tiny, options):
    threads = torch.get_num_threads()
    assert same(fast, hf_tiny, IDS, attention_mask=LEFT, **options)[2] > 0
    assert torch.get_num_threads() == threads


def test_other_kinds_of_prompt(fast, hf_tiny):
    same(fast, hf_tiny, do_sample=True)
    same(fast, hf_tiny, IDS.clamp(min=3).masked_fill(LEFT == 0, 2), **ENDS)
    same(fast, hf_tiny, inputs_embeds=torch.randn(3, 12, 72), attention_mask=LEFT, num_beams=2)
    with torch.inference_mode():
        same(fast, hf_tiny, IDS, do_sample=True)


def test_guidance_lookup_and_assistants(fast, hf_tiny):
    same(fast, hf_tiny, IDS[:1], guidance_scale=1.5, negative_prompt_ids=IDS[1:2])
    same(fast, hf_tiny, IDS[:1].repeat(1, 2), prompt_lookup_num_tokens=4)
    assistant = tiny_hf(seed=1)
    expected = same(fast, hf_tiny, IDS[:1], assistant_model=assistant)[1]
    assert torch.equal(
        fast.generate(IDS[:1], max_new_tokens=16, assistant_model=accelerate(assistant)), expected
    )


def test_scores_and_streamers(fast, hf_tiny):
    actual, expected, _ = same(fast, hf_tiny, IDS, return_dict_in_generate=True, output_scores=True)
    torch.testing.assert_close(actual.scores, expected.scores, atol=2e-4, rtol=0)

    class Collector(list):
        put = list.append

        def end(self):
            self.append(None)

    tokens = fast.generate(IDS[:1], max_new_tokens=5, streamer=(pieces := Collector()))
    assert pieces.pop() is None and len(pieces) == 6
    assert torch.cat([piece.flatten() for piece in pieces]).tolist() == tokens[0].tolist()


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_generation_continues_from_its_cache(fast, hf_tiny, name):
    first, _, calls = same(fast, hf_tiny, IDS, attention_mask=LEFT, return_dict_in_generate=True, **ENDS)
    assert calls == 0 and first[CACHE_NAME].get_seq_length() == first.sequences.size(1) - 1
    ids = torch.hstack([first.sequences, IDS])
    arguments = {"attention_mask": torch.hstack([LEFT, torch.ones_like(ids[:, 12:])]), "max_new_tokens": 8}
    actual = fast.generate(ids, **arguments, **{name: first[CACHE_NAME]})
    assert torch.equal(actual, hf_tiny.generate(ids, **arguments))
    assert first[CACHE_NAME].get_seq_length() == actual.size(1) - 1


def test_the_window_matters_only_when_it_is_reached(fast, hf_tiny):
    same(fast, hf_tiny, IDS, max_new_tokens=85)
    same(fast, hf_tiny, IDS, max_new_tokens=500, do_sample=True, eos_token_id=list(range(40)), pad_token_id=0)
    with pytest.raises(ValueError, match="window of 96"):
        fast.generate(IDS, max_new_tokens=86)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"attention_mask": LEFT.flip(1)}, "padding_side"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"top_kk": 3}, "top_kk"),
    ],
)
def test_what_cannot_be_served_is_named(fast, options, named):
    with pytest.raises((NotImplementedError, ValueError), match=named):
        fast.generate(IDS, **{"max_new_tokens": 4} | options)


def test_stop_strings_with_the_tokenizer_that_they_need(hf_gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    call = {
        **tokenizer("Hello, my name is", return_tensors="pt"),
        "tokenizer": tokenizer,
        "max_new_tokens": 20,
    }
    tokens = accelerate(hf_gpt2).generate(**call, stop_strings=["a writer"])
    assert tokenizer.decode(tokens[0]) == "Hello, my name is John. I'm a writer"
