"""A server on loopback, and streaming clients that leave nearly all the CPU to it."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from gpt2_engine.workloads import Workload

_HOST = "127.0.0.1"
_LONGEST_RUN_SECONDS = 300


@dataclass
class Outcome:
    tokens_per_second: float
    first_token_seconds: list[float]  # of each request


@contextmanager
def served(model: str, precision: str, threads: int) -> Iterator[int]:
    """The port of a `gpt2-engine serve` with no prefix cache, which would make repeated prompts free."""
    command = [
        sys.executable,
        "-m",
        "gpt2_engine",
        "serve",
        "--host",
        _HOST,
        "--port",
        "0",
        "--device",
        "cpu",
    ]
    command += ["--model", model, "--precision", precision, "--threads", str(threads), "--no-prefix-cache"]
    environment = {name: value for name, value in os.environ.items() if name != "GPT2_ENGINE_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if found := re.search(rf"http://{_HOST}:(\d+)$", line):
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield int(found[1])
        finally:
            process.kill()


def run_clients(port: int, workload: Workload, clients: int, requests_each: int, seed: int) -> Outcome:
    """Each client sends one prompt at a time, and the next as soon as it has the answer."""
    prompts = workload.prompts
    messages = [
        _message(workload, prompts[number % len(prompts)], seed + number // len(prompts))
        for number in range(clients * requests_each)
    ]

    async def client(number: int) -> list[float]:
        return [await _stream(port, message, workload.new_tokens) for message in messages[number::clients]]

    async def run() -> Outcome:
        start = time.perf_counter()
        async with asyncio.timeout(_LONGEST_RUN_SECONDS):
            waits = await asyncio.gather(*map(client, range(clients)))
        rate = len(messages) * workload.new_tokens / (time.perf_counter() - start)
        return Outcome(rate, [wait for some in waits for wait in some])

    return asyncio.run(run())


def _message(workload: Workload, prompt: list[int], seed: int) -> bytes:
    body = {
        "prompt": prompt,
        "max_tokens": workload.new_tokens,
        "top_k": workload.top_k,
        "temperature": 0 if workload.top_k is None else 1,
        "seed": seed,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    data = json.dumps(body)
    head = f"Host: {_HOST}\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{data}".encode()


async def _stream(port: int, message: bytes, new_tokens: int) -> float:
    """Reads a reply to its end, and returns the time to its first token."""
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection(_HOST, port)
    with closing(writer):
        writer.write(message)
        try:
            await reader.readuntil(b"data: ")
        except asyncio.IncompleteReadError as error:
            raise RuntimeError(f"the server answered {error.partial[-500:]!r}") from None
        wait = time.perf_counter() - start
        rest = await reader.read()
    if b'"completion_tokens":%d,' % new_tokens not in rest:
        raise RuntimeError(f"a stream of {new_tokens} tokens ended with {rest[-500:]!r}")
    return wait
