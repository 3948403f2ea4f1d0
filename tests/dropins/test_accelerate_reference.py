"""`accelerate` on the reference's classes, and on copies of them."""

import inspect
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpt2_engine import accelerate, reference
from gpt2_engine.dropins import noise
from models import random_ids

IDS = torch.tensor(random_ids(60)).view(3, 20)
MASK = torch.arange(20) < torch.tensor([[20], [9], [1]])


def small(classes=reference):
    torch.manual_seed(0)
    model = classes.GPT2(classes.GPT2Config(131, 32, 48, 2, 3)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def copied_classes(monkeypatch, old="", new=""):
    module = type(sys)("users_gpt2")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(inspect.getsource(reference).replace(old, new), vars(module))
    return module


@pytest.fixture(scope="module")
def model():
    return small()


@pytest.fixture(scope="module")
def fast(model):
    return accelerate(model)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_same_samples(fast, model, ids, count, seed=0, **options):
    ours, theirs = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    actual = fast.generate(ids, count, generator=ours, **options)
    assert actual.tolist() == model.generate(ids, count, generator=theirs, **options).tolist()
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_forward_and_hidden_states(fast, model):
    targets = IDS.roll(-1, 1).masked_fill(~MASK, -100)
    assert_close(fast(IDS), model(IDS))
    assert_close(fast(IDS, targets), model(IDS, targets))
    holes = MASK & (torch.arange(20) % 4 != 2)
    for mask in (MASK, holes):
        assert_close(fast.hidden_states(IDS, mask)[mask], model.hidden_states(IDS, mask)[mask])


def test_classifier(model):
    classifier = reference.GPT2Classifier(model, 5).eval()
    fast = accelerate(classifier)
    assert_close(fast(IDS, MASK), classifier(IDS, MASK))
    with pytest.raises(ValueError, match="pad on the right"):
        fast(IDS, MASK.flip(1))


@given(
    st.integers(1, 3),
    st.integers(0, 24),
    st.sampled_from([0, 0.5, 1.0, 2.0]),
    st.sampled_from([None, 1, 7, 500]),
    st.integers(0, 1000),
)
def test_generate_within_and_past_the_window(fast, model, rows, count, temperature, top_k, seed):
    assert_same_samples(fast, model, IDS[:rows], count, seed, temperature=temperature, top_k=top_k)


@pytest.mark.parametrize("by_inversion", [True, False])
def test_more_rows_than_run_at_once(fast, model, monkeypatch, by_inversion):
    if not by_inversion:
        monkeypatch.setattr(noise, "draws_by_inversion", lambda: False)
    assert_same_samples(fast, model, torch.tensor(random_ids(450)).view(150, 3), 6)


def test_the_global_generator_is_the_default(fast, model):
    results = []
    for either in (fast, model):
        torch.manual_seed(3)
        torch.randn(1)  # leaves a spare normal variate in the state
        results.append(
            [either.generate(IDS, 5).tolist(), either.generate(IDS, 5).tolist(), torch.randn(2).tolist()]
        )
    assert results[0] == results[1]


@given(st.lists(st.tuples(st.integers(0, 69), st.integers(0, 5)), max_size=40))
def test_noise_is_the_same_in_any_order(places):
    generator = torch.Generator().manual_seed(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "RECENT_STATES", 3)
        patch.setattr(noise, "RECENT_ROWS", 2)
        stream = noise.Noise(generator.get_state(), torch.device("cpu"), 70, 11)
        expected = -torch.stack(
            [torch.empty(70, 11).exponential_(generator=generator) for _ in range(6)]
        ).log()
        for row, step in places * 2:
            torch.testing.assert_close(torch.tensor(stream.gumbel(row, step)), expected[step, row])
        assert torch.equal(stream.state_after(6), generator.get_state())


def test_threads_that_share_a_generator_get_different_samples(fast, monkeypatch):
    together, run = threading.Barrier(3, timeout=30), fast.engine.client.run

    def run_together(requests):
        together.wait()
        return run(requests)

    monkeypatch.setattr(fast.engine.client, "run", run_together)
    with ThreadPoolExecutor(3) as pool:
        samples = pool.map(lambda _: str(fast.generate(IDS, 10).tolist()), range(3))
    assert len(set(samples)) == 3


def test_real_weights(hf_gpt2, prose):
    model, _ = reference.GPT2.from_pretrained("gpt2")
    fast, ids = accelerate(model), torch.tensor([prose[:6]])
    with torch.no_grad():
        torch.testing.assert_close(fast(ids)[0], model(ids)[0], atol=2e-2, rtol=0)
    assert_same_samples(fast, model, ids, 8, top_k=40)


def test_a_users_own_copy(monkeypatch):
    classes = copied_classes(monkeypatch)
    model = small(classes)
    assert_same_samples(accelerate(model), model, IDS, 5)
    classifier = classes.GPT2Classifier(model, 2)
    assert_close(accelerate(classifier)(IDS, MASK), classifier(IDS, MASK))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('functional.gelu(self.c_fc(x), approximate="tanh")', "self.c_fc(x).relu()", "something other"),
        ("temperature: float = 1.0", "temperature: float = 0.8", "GPT2.generate"),
    ],
)
def test_an_edited_copy_is_refused(monkeypatch, old, new, named):
    with pytest.raises((TypeError, ValueError), match=named):
        accelerate(small(copied_classes(monkeypatch, old, new)))


def test_training_is_refused(fast):
    for train in (fast.train, fast.requires_grad_, lambda: fast(IDS, IDS)[1].backward()):
        with pytest.raises(RuntimeError, match="inference only"):
            train()
    logits = fast(IDS)[0]
    logits[:, :, 0] = 0  # callers edit them in place
    with pytest.raises(RuntimeError, match="inference only"):
        logits.sum().backward()


def test_the_weights_are_taken_once_and_the_original_is_left_alone():
    model = small()
    expected, state = model(IDS)[0], torch.get_rng_state()
    fast = accelerate(model.train())
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(state, torch.get_rng_state())
    assert_close(pickle.loads(pickle.dumps(fast))(IDS)[0], expected)
    model.transformer.wte.weight.data += 1
    assert_close(fast(IDS)[0], expected)
    with pytest.raises(RuntimeError, match="have changed"):
        fast.state_dict()


@pytest.mark.parametrize("precision", ["half", "int8"])
def test_settings_reach_the_engine(model, precision):
    assert accelerate(model, precision=precision).engine.precision == precision


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda fast: fast(IDS.view(1, -1)), "n_positions=32"),
        (lambda fast: fast(IDS[0]), r"\[batch, time\]"),
        (lambda fast: fast(IDS - 200), "idx holds -"),
        (lambda fast: fast.hidden_states(IDS, MASK.long()), "pad_mask"),
        (lambda fast: fast.generate(IDS, 3, top_k=0), "top_k"),
        (lambda fast: fast.generate(IDS, 3, temperature=-1), "temperature"),
        (lambda fast: fast.generate(IDS[:, :0], 3), "no tokens"),
    ],
)
def test_bad_input_is_named(fast, call, named):
    with pytest.raises(ValueError, match=named):
        call(fast)


def test_importing_accelerate_does_not_import_torch():
    code = "import sys; from gpt2_engine import accelerate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
