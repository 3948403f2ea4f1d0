"""transformers' forward pass, and its cache, against the original classes."""

import copy
import functools
import io
import pickle

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gpt2_engine import CheckpointError, accelerate, hf
from gpt2_engine.hf.cache import CACHE_NAME
from models import random_ids, tiny_hf

IDS = torch.tensor(random_ids(120)).view(3, 40)
RIGHT = (torch.arange(40) < torch.tensor([[40], [25], [3]])).long()
LEFT = RIGHT.flip(1)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def fast(hf_tiny):
    return accelerate(hf_tiny)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@given(st.integers(0, 2**31), st.lists(st.integers(1, 30), min_size=1, max_size=3), st.data())
def test_any_masks_positions_and_types_in_any_chunks(fast, hf_tiny, seed, chunks, data):
    generator = torch.Generator().manual_seed(seed)
    shape = 3, sum(chunks)
    ids, types = torch.randint(131, (2, *shape), generator=generator)
    mask = torch.rand(shape, generator=generator) < data.draw(st.sampled_from([0.6, 1.0]))
    extras = {"token_type_ids": types, "position_ids": torch.randint(96, shape, generator=generator)}
    ours, theirs, start = None, None, 0
    for length in chunks:
        part = slice(start, start := start + length)
        arguments = {name: value[:, part] for name, value in extras.items() if data.draw(st.booleans())}
        if data.draw(st.booleans()):
            arguments["input_ids"] = ids[:, part]
        else:
            arguments["inputs_embeds"] = fast.get_input_embeddings()(ids[:, part]) * 0.7
        arguments["attention_mask"] = mask[:, :start]
        actual, expected = fast(**arguments, cache=ours), hf_tiny(**arguments, **{CACHE_NAME: theirs})
        ours, theirs = actual[CACHE_NAME], expected[CACHE_NAME]
        assert ours.get_seq_length() == start
        assert_close(actual.logits[mask[:, part]], expected.logits[mask[:, part]])


@pytest.mark.parametrize(
    "arguments",
    [
        {"labels": IDS},
        {"labels": IDS, "num_items_in_batch": torch.tensor(7)},
        {"logits_to_keep": 1},
        {"logits_to_keep": 99},
        {"logits_to_keep": torch.tensor([5, 0, 5])},
        {"use_cache": False, "position_ids": torch.arange(7, 47)[None]},
    ],
)
def test_outputs_have_the_same_fields(fast, hf_tiny, arguments):
    actual, expected = fast(IDS, **arguments), hf_tiny(IDS, **arguments)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert_close(actual.logits, expected.logits)
    assert_close(actual.loss, expected.loss)
    as_tuple = fast(IDS, **arguments, return_dict=False)
    assert type(as_tuple) is tuple and len(as_tuple) == len(expected)


def test_ids_with_a_dimension_of_choices(fast, hf_tiny):
    assert_close(fast(IDS.view(3, 4, 10)).logits, hf_tiny(IDS.view(3, 4, 10)).logits)


def test_embeddings_that_are_not_finite_spoil_no_later_call(fast, hf_tiny):
    assert fast(inputs_embeds=torch.full((8, 96, 72), torch.nan), use_cache=False).logits.isnan().all()
    assert_close(fast(IDS[:, 3:10]).logits, hf_tiny(IDS[:, 3:10]).logits)


def test_loss_skips_padding(fast, hf_tiny):
    arguments = {"attention_mask": RIGHT, "labels": IDS.masked_fill(RIGHT == 0, -100)}
    assert_close(fast(IDS, **arguments).loss, hf_tiny(IDS, **arguments).loss)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_callers_empty_cache_is_filled_in_place(fast, hf_tiny, name):
    cache = transformers.DynamicCache(config=hf_tiny.config)
    fast(IDS[:, :30], **{name: cache})
    assert_close(fast(IDS[:, 30:], **{name: cache}).logits, hf_tiny(IDS).logits[:, 30:])


def test_the_cache_can_be_copied_cropped_and_rearranged(fast, hf_tiny):
    expected = hf_tiny(IDS, attention_mask=LEFT).logits[:, -2:]
    cache = fast(IDS[:, :-2], attention_mask=LEFT[:, :-2])[CACHE_NAME]
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        fast(IDS[:, :2], twin, LEFT)
        twin.crop(-2)
        twin.batch_repeat_interleave(2)
        twin.reorder_cache(torch.tensor([5, 0, 1, 2]))
        rows = [2, 0, 0, 1]
        assert_close(fast(IDS[rows, -2:], twin, LEFT[rows]).logits, expected[rows])


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"encoder_hidden_states": torch.zeros(3, 2, 72)}, "encoder_hidden_states"),
        ({"head_mask": torch.ones(3)}, "head_mask"),
        ({"attention_mask": torch.ones(3, 1, 40, 40)}, "4-D attention_mask"),
        ({"attention_mask": RIGHT[:, :5]}, r"\[3, 40\]"),
        ({"attention_mask": RIGHT, "labels": IDS}, "padded position"),
        ({"attention_mask": LEFT, "labels": IDS.masked_fill(LEFT == 0, -100)}, "first token after padding"),
        ({"position_ids": torch.arange(40)[None] % 20, "use_cache": False}, "packed"),
        ({"position_ids": torch.arange(60, 100)[None]}, "position_ids holds 99"),
        ({"token_type_ids": IDS * 0 - 1}, "token_type_ids holds -1"),
        ({"inputs_embeds": torch.zeros(3, 40, 72)}, "not both"),
        ({"input_ids": IDS * 0 + 131}, "input_ids holds 131"),
        ({"input_ids": IDS.float()}, "float32"),
        ({"input_ids": IDS[:, :0]}, "at least one token"),
        ({"input_ids": IDS.view(1, -1)}, "0 to 95"),
    ],
)
def test_what_cannot_be_served_is_named(fast, arguments, named):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=named):
        fast(**{"input_ids": IDS} | arguments)


def test_caches_that_cannot_be_continued_are_refused(fast, hf_tiny):
    with pytest.raises(NotImplementedError, match="DynamicCache"):
        fast(IDS, hf_tiny(IDS)[CACHE_NAME])
    cache = fast(IDS, attention_mask=LEFT)[CACHE_NAME]
    with pytest.raises(NotImplementedError, match="differs over the cached"):
        fast(IDS, cache)
    with pytest.raises(ValueError, match="3 rows"):
        fast(IDS[:1], cache)
    with pytest.raises(NotImplementedError, match="keys and values"):
        hf_tiny(IDS, cache)


@pytest.mark.parametrize("surgery", [False, True])
def test_a_body_takes_embeddings_step_by_step(surgery):
    body = tiny_hf().transformer
    if surgery:  # as speech models do
        del body.wte, body.wpe
        body.wpe = functools.partial(lambda positions, width: torch.zeros(*positions.shape, width), width=72)
    fast = accelerate(body)
    embeddings = torch.randn(2, 40, 72)
    output = fast(inputs_embeds=embeddings[:, :30])
    states, buffer = [output.last_hidden_state], torch.empty(2, 1, 72)
    for step in range(30, 40):
        output = fast(inputs_embeds=buffer.copy_(embeddings[:, step, None]), cache=output[CACHE_NAME])
        states.append(output.last_hidden_state)
    assert_close(torch.cat(states, 1), body(inputs_embeds=embeddings).last_hidden_state)
    if surgery:
        with pytest.raises(ValueError, match="inputs_embeds"):
            fast(IDS)


@pytest.mark.parametrize("mask", [RIGHT, LEFT, None])
@pytest.mark.parametrize("labels", [torch.tensor([0, 3, 1]), torch.eye(4)[:3]])
def test_classifier(mask, labels):
    model = transformers.GPT2ForSequenceClassification(tiny_hf(pad_token_id=0, num_labels=4).config).eval()
    model.transformer = tiny_hf().transformer
    fast = accelerate(model)
    ids = IDS.clamp(min=1) * (RIGHT if mask is None else mask)
    actual, expected = (either(ids, attention_mask=mask, labels=labels) for either in (fast, model))
    assert_close(actual.logits, expected.logits)
    assert_close(actual.loss, expected.loss)
    with pytest.raises(NotImplementedError, match="pad_token_id"):
        fast(IDS.clamp(min=1), attention_mask=RIGHT)


def test_saving_and_loading(fast, hf_tiny, tmp_path):
    fast.save_pretrained(tmp_path)
    expected = hf_tiny(IDS).logits
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, expected)
    loaded = hf.GPT2LMHeadModel.from_pretrained(tmp_path, threads=1)
    assert loaded.engine.threads == 1 and loaded.name_or_path == str(tmp_path)
    torch.save(loaded, file := io.BytesIO())
    for model in (loaded, copy.deepcopy(loaded), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(model(IDS).logits, expected)
    assert_close(fast.state_dict(), hf_tiny.state_dict())
    assert fast.num_parameters() == hf_tiny.num_parameters()
    assert_close(fast.lm_head(fast.transformer(IDS).last_hidden_state), expected)
    assert_close(hf.GPT2Model.from_pretrained(tmp_path)(IDS)[0], hf_tiny.transformer(IDS)[0])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.half(), "precision="),
        (lambda model: model.to(torch.bfloat16), "precision="),
        (lambda model: torch.nn.Sequential(model).double(), "precision="),
        (lambda model: model.to("meta"), "meta"),
        (lambda model: model.train(), "inference only"),
        (lambda model: model.resize_token_embeddings(200), "resize_token_embeddings"),
        (lambda model: model.load_state_dict(model.state_dict()), "load_state_dict"),
        (lambda model: model.set_input_embeddings(torch.nn.Embedding(3, 72)), "set_input_embeddings"),
        (lambda model: setattr(model, "lm_head", torch.nn.Identity()), "lm_head"),
        (lambda model: type(model)(model.config), "from_pretrained"),
    ],
)
def test_changes_are_refused(fast, hf_tiny, change, named):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=named):
        change(fast)
    assert fast.to("cpu").float().eval() is fast
    assert_close(fast(IDS).logits, hf_tiny(IDS).logits)


def test_a_prompt_cannot_be_tuned_through_a_frozen_model():
    fast = accelerate(tiny_hf().requires_grad_(False))
    with torch.enable_grad():
        assert not fast(IDS).logits.requires_grad
        with pytest.raises(RuntimeError, match="inference only"):
            fast(inputs_embeds=torch.zeros(3, 40, 72, requires_grad=True), labels=IDS).loss.backward()


def test_a_16_bit_model_keeps_its_dtype():
    body = tiny_hf().transformer.bfloat16()
    states = accelerate(body)(IDS).last_hidden_state
    assert states.dtype == torch.bfloat16
    torch.testing.assert_close(states, body.float()(IDS).last_hidden_state.bfloat16())


def test_models_that_do_something_else_are_refused():
    class Custom(transformers.GPT2LMHeadModel):
        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords).logits * 2

    hooked, patched = tiny_hf(), tiny_hf()
    hooked.transformer.h[1].register_forward_hook(lambda *_: None)
    patched.transformer.h[0].mlp.act = torch.nn.Tanh()
    for model, named in [
        (Custom(hooked.config), "overrides forward"),
        (hooked, "transformer.h.1 has a forward hook"),
        (patched, "something other than GPT-2"),
        (transformers.GPT2DoubleHeadsModel(hooked.config), "not a GPT2DoubleHeadsModel"),
    ]:
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=named):
            accelerate(model)


def test_lora_is_merged_first():
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(tiny_hf(), config).eval()
    expected = model(IDS).logits
    with pytest.raises(CheckpointError, match="merge_and_unload"):
        accelerate(model)
    assert_close(accelerate(model.merge_and_unload())(IDS).logits, expected)
