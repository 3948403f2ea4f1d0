"""The openai package, lm-eval and schemathesis, against a server process."""

import json
import os
import subprocess
import sys

import openai
import pytest
from live_server import PATIENCE, as_command

from gpt2_engine.workloads import TEXT

GREEDY = {"model": "gpt2", "prompt": "Hello, my name is", "max_tokens": 20, "temperature": 0}
JOHN = " John. I'm a writer, and I'm a writer. I'm a writer. I'm"
METRICS = {"likelihood": ["perplexity", "acc"], "rolling": ["byte_perplexity"], "until": ["exact_match"]}
LOOPBACK = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with as_command(tmp_path_factory.mktemp("real") / "log", "--model", "gpt2") as server:
        yield server


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the whole completions API
def test_the_openai_client(real, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("gpt2").id] == ["gpt2"]
        reply = client.completions.create(**GREEDY, logprobs=2)
        openai.types.Completion.model_validate(reply.to_dict(), strict=True)
        assert reply.choices[0].text == "".join(reply.choices[0].logprobs.tokens) == JOHN
        *chunks, last = client.completions.create(
            **GREEDY, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == JOHN
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (5, 20)
        sampled = GREEDY | {"temperature": 1, "stop": ".", "extra_body": {"top_k": 1}}
        assert client.completions.create(**sampled).choices[0].text == " John"
        with pytest.raises(openai.BadRequestError) as caught:
            client.completions.create(**GREEDY | {"max_tokens": 2000})
        assert caught.value.code == "context_length_exceeded"


def local_tasks(folder):
    def task(name, rows, **fields):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder)}
        source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        metrics = [{"metric": metric} for metric in METRICS[name]]
        return {"task": name, "metric_list": metrics, **source, **fields}

    pairs = [
        {"context": "The Eiffel Tower is in the city of", "target": " Paris"},
        {"context": "One, two, three,", "target": " four"},
        {"context": "The United States of", "target": " America"},
        {"context": "She wrote 你", "target": " and left 😀"},
        {"context": "", "target": "The end"},
    ]
    asking = {"doc_to_text": "{{context}}", "doc_to_target": "{{target}}", "target_delimiter": ""}
    until = {"until": [",", ".", "\n", ";", "?"], "max_gen_toks": 8, "do_sample": False}
    texts = [{"text": TEXT[:1500]}, {"text": TEXT[2000:2100]}]
    whole = {"doc_to_text": "", "doc_to_target": "{{text}}"}
    return [
        task("likelihood", pairs, output_type="loglikelihood", **asking),
        task("rolling", texts, output_type="loglikelihood_rolling", **whole),
        task(
            "until",
            pairs[:3],
            output_type="generate_until",
            generation_kwargs=until,
            **asking,
        ),
    ]


def test_lm_eval_scores_as_its_own_hf_backend_does(real, hf_gpt2, tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    import datasets
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def evaluate(model):
        manager = TaskManager(include_defaults=False)
        return simple_evaluate(model, tasks=local_tasks(tmp_path), task_manager=manager, bootstrap_iters=0)

    # lm-eval takes two off an API's max_length, so these give the same rolling windows.
    api = LocalCompletionsAPI(f"{real.url}/v1/completions", model="gpt2", max_length=130, batch_size=4)
    assert api.tokenizer_backend == "remote"
    ours, theirs = evaluate(api), evaluate(HFLM(hf_gpt2, max_length=128))

    def replies(results, task):
        return [sample["filtered_resps"][0] for sample in results["samples"][task]]

    assert replies(ours, "until") == replies(theirs, "until")
    (logprobs, greedy), (expected, expected_greedy) = (
        zip(*replies(results, "likelihood"), strict=True) for results in (ours, theirs)
    )
    assert logprobs == pytest.approx(expected, abs=2e-3)
    assert greedy == expected_greedy and set(greedy) == {True, False}
    assert replies(ours, "rolling") == pytest.approx(replies(theirs, "rolling"), rel=1e-5)
    for task, metrics in METRICS.items():
        for name in (f"{metric},none" for metric in metrics):
            assert ours["results"][task][name] == pytest.approx(theirs["results"][task][name], rel=1e-4)


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--phases", "coverage,fuzzing", "--mode", "all"]
    command += ["--max-examples", "100", "--seed", "0", "--generation-database", "none"]
    before = server.metric("requests_total", route="/v1/completions", status="200")
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=2 * PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert server.metric("requests_total", route="/v1/completions", status="200") > before + 20
