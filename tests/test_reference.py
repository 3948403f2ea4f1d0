import math

import pytest
import torch

from gpt2_engine.reference import GPT2, GPT2Classifier, GPT2Config, count_parameters
from models import hf_logits, random_ids, tiny_hf

SMALL = GPT2Config(vocab_size=100, n_positions=32, n_embd=64, n_layer=2, n_head=4, dropout=0.0)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return GPT2(SMALL).eval()


@pytest.fixture
def batch():
    return torch.tensor(random_ids(48, 100)).view(3, 16)


def test_gpt2_small_has_its_published_size():
    with torch.device("meta"):
        assert count_parameters(GPT2(GPT2Config())) == 124_439_808


def test_an_untrained_model_is_about_uniform(model, batch):
    logits, loss = model(batch[:, :-1], batch[:, 1:])
    assert logits.shape == (3, 15, 100)
    assert loss.item() == pytest.approx(math.log(100), abs=0.1)
    assert model(batch)[1] is None


def test_a_token_changes_nothing_before_it(model, batch):
    other = batch.clone()
    other[:, 9] = (other[:, 9] + 1) % 100
    before, after = model(batch)[0], model(other)[0]
    assert torch.equal(before[:, :9], after[:, :9])
    assert not torch.allclose(before[:, 9:], after[:, 9:])


def test_it_trains(model, batch):
    optimiser = torch.optim.Adam(model.train().parameters(), 1e-2)
    for _ in range(30):
        optimiser.zero_grad()
        loss = model(batch[:, :-1], batch[:, 1:])[1]
        loss.backward()
        optimiser.step()
    assert loss.item() < 1


def test_forward_refuses_what_generate_slides_over(model):
    ids = torch.tensor([random_ids(33, 100)])
    with pytest.raises(ValueError, match="33 tokens"):
        model(ids)
    assert model.generate(ids, 1, temperature=0)[0, -1] == model(ids[:, 1:])[0][0, -1].argmax()


def test_the_classifier_reads_the_last_real_token(model, batch):
    classifier = GPT2Classifier(model, 2)
    mask = torch.arange(16) < torch.tensor([[10], [16], [1]])
    alone = classifier(batch[:1, :10], mask[:1, :10])
    torch.testing.assert_close(classifier(batch, mask)[:1], alone)


def test_pretrained_logits_are_those_of_transformers(prose):
    ours, theirs = GPT2.from_pretrained("distilgpt2")
    with torch.no_grad():
        assert (ours(torch.tensor([prose[:64]]))[0][0] - hf_logits(theirs, prose[:64])).abs().max() < 2e-2


def test_a_folder_loads_unless_its_arithmetic_differs(tmp_path):
    tiny_hf(tie_word_embeddings=False, layer_norm_epsilon=1e-2).save_pretrained(tmp_path)
    ours, theirs = GPT2.from_pretrained(tmp_path)
    torch.testing.assert_close(ours(torch.tensor([[1, 2, 3]]))[0][0], hf_logits(theirs, [1, 2, 3]))
    tiny_hf(activation_function="relu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="activation_function='relu'"):
        GPT2.from_pretrained(tmp_path)
