"""For each cell, the call on our side and the same work in transformers."""

import http.client
import json
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from bench.http_clients import served
from bench.sweep import torch_calls
from bench.sweep.cells import FEATURES, Cell
from gpt2_engine import Engine, accelerate
from gpt2_engine.reference import GPT2, GPT2Classifier
from gpt2_engine.workloads import TEXT
from gpt2_kernels.machine import usable_cores

Call = Callable[[], object]


@contextmanager
def contestants(cell: Cell) -> Iterator[tuple[Call, Call]]:
    tokenizer = torch_calls.HUB.AutoTokenizer.from_pretrained(cell.model)
    prompts = cell.prompts(tokenizer.encode(TEXT, verbose=False))
    options: Any = FEATURES[cell.feature] | {"max_new_tokens": cell.new_tokens, "ignore_eos": True}
    if cell.interface == "cli":
        lines = "\n".join(json.dumps(tokenizer.decode(prompt)) for prompt in prompts).encode()
        theirs = partial(_python, [torch_calls.__name__], pickle.dumps((cell, prompts)))
        yield partial(_python, _command(cell, options), lines), theirs
        return

    original = torch_calls.load_original(cell)
    theirs = partial(torch_calls.call_hf, original, tokenizer, cell, prompts)
    settings: dict[str, Any] = {"device": "cpu", "precision": cell.precision, "prefix_cache": False}
    if cell.interface == "python":
        with Engine.from_pretrained(cell.model, **settings) as engine:
            call = engine.score if cell.feature == "scoring" else partial(engine.generate, **options)
            yield partial(call, prompts), theirs
    elif cell.interface == "hf":
        yield partial(torch_calls.call_hf, accelerate(original, **settings), tokenizer, cell, prompts), theirs
    elif cell.interface == "reference":
        body = GPT2.from_pretrained(cell.model)[0]
        model = GPT2Classifier(body, 2).eval() if cell.feature == "classifying" else body
        yield partial(torch_calls.call_reference, accelerate(model, **settings), cell, prompts), theirs
    else:
        request = {"prompt": prompts, "temperature": float(bool(FEATURES[cell.feature])), **options}
        request["max_tokens"] = request.pop("max_new_tokens")
        if cell.feature == "scoring":
            request |= {"echo": True, "logprobs": 0, "max_tokens": 0}
        with served(cell.model, cell.precision, usable_cores()) as port:
            yield partial(_post, port, json.dumps(request)), theirs


def _command(cell: Cell, options: dict[str, Any]) -> list[str]:
    scoring = cell.feature == "scoring"
    command = ["gpt2_engine", "score" if scoring else "generate", "--file", "-", "--jsonl", "--json"]
    for name, value in (
        ({} if scoring else options) | {"model": cell.model, "precision": cell.precision}
    ).items():
        flag = "--" + name.replace("_", "-")
        command += [
            flag if item is True else f"{flag}={item}" for item in (value if type(value) is list else [value])
        ]
    return [*command, "--device", "cpu"]


def _python(command: list[str], stdin: bytes) -> None:
    result = subprocess.run([sys.executable, "-m", *command], input=stdin, capture_output=True)
    if result.returncode:
        raise RuntimeError(result.stderr.decode())


def _post(port: int, body: str) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        content = reply.read()
    if reply.status != 200:
        raise RuntimeError(content.decode())
