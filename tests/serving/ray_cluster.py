"""Runs jobs on a local Ray cluster and saves what came of them: `python ray_cluster.py MODEL OUTPUT`."""

import json
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from live_server import Server, events, eventually
from ray import serve

from gpt2_engine.ray import deployment, generate, score
from gpt2_engine.server import Access


def workers(busy=False):
    """The processes of the engine's stage, which Ray names after what they are running."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            if title.startswith("ray::MapWorker") and (not busy or ".submit" in title):
                found.add(process)
    return found


def killing_a_worker(model):
    rows = [{"id": number, "prompt": f"Story {number}:"} for number in range(1600)]
    dataset = ray.data.from_items(rows, override_num_blocks=40)
    job = generate(dataset, model, workers=2, batch_size=20, max_new_tokens=24, top_k=40, seed=0)
    results = iter(job.iter_rows())
    done = [next(results)]
    eventually(lambda: len(workers()) == 2)
    eventually(lambda: workers(busy=True)).pop().kill()
    return [*done, *results]


def small_jobs(model):
    dataset = ray.data.from_items(
        [{"prompt": "Hi", "text": " there"}, {"prompt": "", "text": "word " * 1200}]
    )
    sampled = generate(dataset, model, n=2, top_k=40, seed=0, max_new_tokens=3, logprobs=0)
    return score(sampled, model, context_column="prompt", settings={"precision": "half"}).take_all()


def failure(job):
    try:
        job.take_all()
    except Exception as error:
        return str(error)


def serving(model):
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(deployment(model, replicas=2, access=Access("key")), route_prefix="/gpt2")

    def post(body, key="key"):
        with Server(8000) as server:
            return server.post("/gpt2/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})

    bodies = [{"prompt": f"Story {number}:", "temperature": 0} for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        texts = [reply.json()["choices"][0]["text"] for reply in pool.map(post, bodies)]
    (status,) = serve.status().applications["default"].deployments.values()
    report = {
        "replicas": sum(status.replica_states.values()),
        "texts": texts,
        "streamed": [
            frame["choices"][0]["text"] for frame in events(post(bodies[0] | {"stream": True}).text)
        ],
        "refusals": [post({"n": 0}).status_code, post({}, key="wrong").status_code],
    }
    serve.run(deployment(model))
    with Server(8000) as server:
        headers = ({}, {"host": "page.test"})
        report["keyless"] = [server.get("/v1/models", headers=some).status_code for some in headers]
    serve.shutdown()
    return report


def main(model, output):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray probes outside addresses as it starts"
    with tempfile.TemporaryDirectory() as folder:  # a short path: Ray puts sockets there
        ray.init(
            "local", num_cpus=4, include_dashboard=False, object_store_memory=200 << 20, _temp_dir=folder
        )
        try:
            nulls = ray.data.from_items([{"prompt": "a"}, {"prompt": None}])
            report = {
                "killed": killing_a_worker(model),
                "small": small_jobs(model),
                "nulls": failure(generate(nulls, model)),
                "served": serving(model),
            }
        finally:
            ray.shutdown()
    Path(output).write_text(json.dumps(report, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
