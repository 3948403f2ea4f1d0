"""Ray Data and Ray Serve on a real cluster, in a network namespace that has only loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpt2_engine import Engine

# With a process namespace too, nothing that Ray starts can outlive the test.
ISOLATED = [
    *("unshare", "-n", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(["--map-root-user"] if os.geteuid() else []),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def report(small_folder, tmp_path_factory):
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Ray needs a network namespace of its own: {getattr(error, 'stderr', error)}")
    output = tmp_path_factory.mktemp("ray") / "report.json"
    command = [*ISOLATED, sys.executable, Path(__file__).with_name("ray_cluster.py"), small_folder, output]
    environment = os.environ | QUIET | {"HOME": str(output.parent)}  # Ray writes there
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(output.read_text())


def test_killing_a_worker_loses_and_repeats_no_row(report, small):
    rows = sorted(report["killed"], key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(1600))
    expected = small.generate([row["prompt"] for row in rows], max_new_tokens=24, top_k=40, seed=0)
    assert [(row["completion"], row["completion_ids"], row["finish_reason"]) for row in rows] == [
        (one.text, one.token_ids, one.finish_reason) for one in expected
    ]


def test_samples_and_scores(report, small, small_folder):
    rows = report["small"]
    assert sorted((row["prompt"], row["sample"]) for row in rows) == [("", 0), ("", 1), ("Hi", 0), ("Hi", 1)]
    with Engine.from_pretrained(small_folder, device="cpu", precision="half") as half:
        for row in rows:
            samples = small.generate(row["prompt"], n=2, top_k=40, seed=0, max_new_tokens=3, logprobs=0)
            assert row["logprobs"] == [entry.logprob for entry in samples[row["sample"]].logprobs]
            score = half.score(row["text"], row["prompt"])
            figures = [row[name] for name in ("logprob", "scored_tokens", "perplexity", "is_greedy")]
            assert figures == [score.total, score.count, score.perplexity, score.is_greedy]


def test_a_bad_row_fails_the_job_by_name(report):
    assert "the column 'prompt' has nulls" in report["nulls"]


def test_replicas_serve_the_same_app(report, small):
    served = report["served"]
    expected = small.generate([f"Story {number}:" for number in range(16)], max_new_tokens=16)
    assert (served["replicas"], served["texts"]) == (2, [one.text for one in expected])
    assert "".join(served["streamed"]) == expected[0].text
    assert (served["refusals"], served["keyless"]) == ([400, 401], [200, 403])
