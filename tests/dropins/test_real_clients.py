"""Libraries written for transformers' GPT-2, given the drop-in with real weights instead."""

import json

import pytest
import torch
import transformers

from gpt2_engine.hf import GPT2LMHeadModel

SENTENCES = ["The keys to the cabinet are on the table.", "The keys to the cabinet is here.", "Hi there"]


@pytest.fixture(scope="module")
def fast():
    model = GPT2LMHeadModel.from_pretrained("gpt2")
    yield model
    model.engine.close()


@pytest.fixture
def both(fast, hf_gpt2):
    """Runs a client on the drop-in and on the original, from one seed."""

    def run(client):
        results = []
        for model in (fast, hf_gpt2):
            tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
            torch.manual_seed(0)
            results.append(client(model, tokenizer))
        return results

    return run


def test_logits_and_loss(fast, hf_gpt2, prose):
    ids = torch.tensor(prose[:128]).view(2, 64)
    with torch.no_grad():
        actual, expected = fast(ids, labels=ids), hf_gpt2(ids, labels=ids)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-2, rtol=0)
    torch.testing.assert_close(actual.loss, expected.loss, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 110, "top_p": 0.95, "repetition_penalty": 1.2},  # long enough to draft
        {"max_new_tokens": 10, "do_sample": False},
        {"max_new_tokens": 8, "do_sample": False, "num_beams": 8},
    ],
)
def test_pipeline(both, options):
    actual, expected = both(
        lambda model, tokenizer: transformers.pipeline(
            "text-generation", model=model, tokenizer=tokenizer, device="cpu"
        )("Hello, my name is", **options)
    )
    assert actual == expected


def test_pipeline_in_padded_batches(both):
    def client(model, tokenizer):
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        return pipe(SENTENCES, batch_size=3, max_new_tokens=6, num_return_sequences=2)

    actual, expected = both(client)
    assert actual == expected


def test_minicons(both):
    from minicons.scorer import IncrementalLMScorer

    def client(model, tokenizer):
        scorer = IncrementalLMScorer(model, "cpu", tokenizer=tokenizer)
        tokens = scorer.token_score(SENTENCES, surprisal=True, rank=True)
        totals = scorer.sequence_score(SENTENCES, bos_token=True)
        totals += scorer.conditional_score(["The cat", "A dog and a cat"], ["sat down", "ran"])
        flat = [entry for sentence in tokens for entry in sentence]
        return [(token, rank) for token, _, rank in flat], totals + [score for _, score, _ in flat]

    (ranks, scores), (expected_ranks, expected_scores) = both(client)
    assert ranks == expected_ranks
    assert scores == pytest.approx(expected_scores, abs=2e-3)


def test_lm_eval(both, tmp_path, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = [
        {"question": "The capital of France is", "choices": ["Paris", "a fish", "blue"], "answer": 0},
        {"question": "One, two, three,", "choices": ["cheese and ham", "four"], "answer": 1},
        {"question": "Ice is very", "choices": ["hot", "cold"], "answer": 1},
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = {
        "multiple_choice": {"doc_to_target": "answer", "doc_to_choice": "choices"},
        "loglikelihood_rolling": {"doc_to_target": "question"},
        "generate_until": {
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 6},
        },
    }
    for kind, fields in tasks.items():
        source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        task = {"task": kind, "output_type": kind, "doc_to_text": "question", **common, **fields}
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))

    def client(model, tokenizer):
        results = lm_eval.simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=2),
            tasks=list(tasks),
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
            bootstrap_iters=0,
        )
        return {kind: [row["filtered_resps"] for row in results["samples"][kind]] for kind in tasks}

    actual, expected = both(client)
    assert len(actual["generate_until"]) == 3 and actual["generate_until"] == expected["generate_until"]
    for kind in ("multiple_choice", "loglikelihood_rolling"):
        torch.testing.assert_close(actual[kind], expected[kind], atol=2e-3, rtol=0)
