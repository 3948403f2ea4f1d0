"""The guarantees of each precision, along the chain transformers = reference = torch backend = C++."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from gpt2_engine import Engine
from gpt2_engine.reference import GPT2
from gpt2_kernels import _cpu
from models import divergence, hf_logits, load_hf, random_ids, tiny_hf

MOST_KL = {"half": 5e-6, "int8": 2e-3}
GUARANTEES = [("half", 0.997, 2e-4), ("int8", 0.97, 5e-3)]
VARIANTS = {
    "plain": {},
    "unscaled": {"scale_attn_weights": False},
    "scaled by layer": {"scale_attn_by_inverse_layer_idx": True},
    "narrow MLP": {"n_inner": 100},
    "epsilon": {"layer_norm_epsilon": 0.1},
    "gelu": {"activation_function": "gelu"},
    "relu": {"activation_function": "relu"},
    "own head": {"tie_word_embeddings": False},
    "xl width": {"n_embd": 1600, "n_head": 25, "n_layer": 1, "vocab_size": 65, "n_positions": 32},
    "odd width": {"n_embd": 21, "n_head": 3, "vocab_size": 65},
    "one wide head": {"n_embd": 320, "n_head": 1, "n_layer": 1},
    "long window": {"n_positions": 4096, "n_layer": 1},
}


def assert_exact(expected, actual):
    assert (expected - actual).abs().max() <= 2e-2
    assert (expected.log_softmax(-1) - actual.log_softmax(-1)).abs().max() <= 2e-3
    chosen = expected.gather(1, actual.argmax(-1, keepdim=True))[:, 0]
    assert (expected.max(-1).values - chosen).max() <= 2e-3


@pytest.mark.parametrize("name", ["distilgpt2", "gpt2", "gpt2-medium"])
def test_fp32_gives_the_logits_of_the_reference_and_transformers(name, prose):
    reference, theirs = GPT2.from_pretrained(name)
    theirs.set_attn_implementation("eager")
    with Engine.from_pretrained(name, device="cpu") as engine, torch.no_grad():
        logits = engine.logits(prose[:1024])
        assert_exact(hf_logits(theirs, prose[:1024]), logits)
        assert_exact(reference(torch.tensor([prose[:1024]]))[0][0], logits)
        states = reference.hidden_states(torch.tensor([prose[:50]]))[0]
        torch.testing.assert_close(engine.hidden_states(prose[:50]), states, atol=2e-3, rtol=1e-4)


@pytest.fixture(scope="module")
def windows(prose):
    """4,096 tokens in full windows, with transformers' logits."""
    model = load_hf("distilgpt2")
    texts = [prose[start : start + 1024] for start in (0, 440, 880, 1320)]
    return texts, torch.cat([hf_logits(model, ids) for ids in texts])


@pytest.mark.parametrize(("precision", "same_top", "perplexity_error"), GUARANTEES)
def test_integer_formats_keep_their_guarantees(windows, precision, same_top, perplexity_error):
    texts, expected = windows
    with Engine.from_pretrained("distilgpt2", device="cpu", precision=precision) as engine:
        actual = torch.cat(engine.logits(texts))
    kl, agreement = divergence(expected, actual)
    assert kl <= MOST_KL[precision]
    assert agreement >= same_top
    targets = torch.tensor([[*ids[1:], -100] for ids in texts]).flatten()
    ratio = (cross_entropy(actual, targets) - cross_entropy(expected, targets)).exp()
    assert abs(ratio - 1) <= perplexity_error
    assert (expected.mean(-1) - actual.mean(-1)).abs().median() < 1  # the level, which is near -100


@pytest.mark.parametrize("precision", ["fp32", "half", "int8"])
@pytest.mark.parametrize("isa", _cpu.instruction_sets())
def test_each_instruction_set_on_real_weights(monkeypatch, windows, isa, precision):
    monkeypatch.setenv("GPT2_ENGINE_ISA", isa)
    texts, expected = windows
    with Engine.from_pretrained("distilgpt2", device="cpu", precision=precision) as engine:
        assert isa in repr(engine)
        actual = engine.logits(texts[0][:300])
    if precision == "fp32":
        assert_exact(expected[:300], actual)
    else:
        assert divergence(expected[:300], actual)[0] <= MOST_KL[precision]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_architecture(monkeypatch, variant):
    model = tiny_hf(**VARIANTS[variant])
    ids = random_ids(model.config.n_positions, model.config.vocab_size)
    expected = hf_logits(model, ids)
    plain = Engine.from_module(model, device="cpu", backend="torch")
    torch.testing.assert_close(plain.logits(ids), expected, atol=5e-4, rtol=0)
    for isa in _cpu.instruction_sets():
        monkeypatch.setenv("GPT2_ENGINE_ISA", isa)
        engine = Engine.from_module(model, device="cpu")
        torch.testing.assert_close(engine.logits(ids), expected, atol=5e-4, rtol=0)
        torch.testing.assert_close(engine.hidden_states(ids), plain.hidden_states(ids), atol=5e-4, rtol=0)
        # These random models amplify rounding far more than trained ones; a wrong layout gives a KL near 1.
        for precision, most in (("half", 2e-4), ("int8", 0.1)):
            narrow = Engine.from_module(model, device="cpu", precision=precision)
            assert divergence(expected, narrow.logits(ids))[0] < most


def test_an_unknown_instruction_set_is_named(monkeypatch, hf_tiny):
    monkeypatch.setenv("GPT2_ENGINE_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*generic"):
        Engine.from_module(hf_tiny, device="cpu")
