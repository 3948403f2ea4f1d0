"""Thousands of mixed requests against a server process on loopback."""

import asyncio
import json
import random

import aiohttp
from live_server import PATIENCE, as_command, events, eventually

from gpt2_engine.workloads import TEXT

WAVES, WAVE, CLIENTS = 5, 1000, 24
OPTIONS = [
    {"temperature": 0},
    {"top_k": 40},
    {"top_k": 50, "top_p": 0.9, "n": 2},
    {"top_k": 20, "stop": ["e", "in"]},
    {"top_k": 5, "repetition_penalty": 1.3, "logit_bias": {262: 5.0}},
    {"temperature": 0, "logprobs": 2},
]
BAD = [
    {"prompt": [2**40]},
    {"temperature": -1},
    {"max_tokens": 5000},
    {"n": 10**6},
    {"stop": ""},
    "no object",
]


async def ask(session, body):
    """The texts and log-probabilities of the choices."""
    async with session.post("/v1/completions", json=body) as response:
        text = await response.text()
        assert response.status == 200, text
    merged = [("", []) for _ in range(body.get("n", 1))]
    for frame in events(text) if body["stream"] else [json.loads(text)]:
        for part in frame["choices"]:
            text, logprobs = merged[part["index"]]
            more = part["logprobs"]["token_logprobs"] if part["logprobs"] else []
            merged[part["index"]] = text + part["text"], logprobs + more
    return merged


async def leave(server, stream, early):
    body = {"prompt": "Bye", "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    with server.begin(body, length=1000 if early else None) as connection:
        if stream and not early:
            await asyncio.to_thread(connection.recv, 1)
        else:
            await asyncio.sleep(0.002)


async def wave(server, dice, answers):
    turns = iter(range(WAVE))

    async def client(session):
        for _ in turns:
            luck, stream = dice.random(), dice.random() < 0.5
            if luck < 0.1:
                async with session.post("/v1/completions", json=dice.choice(BAD)) as response:
                    assert response.status == 400
            elif luck < 0.2:
                await leave(server, stream, early=luck < 0.12)
            else:
                start = dice.randrange(40) * 50  # few starts, so that prefixes are shared
                prompt, count = TEXT[start : start + dice.randrange(200)], dice.randrange(7)
                options = {"temperature": 1, "seed": dice.randrange(1000)} | dice.choice(OPTIONS)
                body = options | {"prompt": prompt, "max_tokens": count, "stream": stream}
                answers.append((prompt, options | {"max_new_tokens": count}, await ask(session, body)))

    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def test_every_answer_is_the_solo_answer_and_nothing_leaks(small, small_folder, tmp_path):
    dice, answers, memory = random.Random(0), [], []
    with as_command(tmp_path / "log", "--model", small_folder, "--threads", 1) as server:
        for _ in range(WAVES):
            asyncio.run(wave(server, dice, answers))
            eventually(server.is_idle)
            memory.append(server.metric("process_resident_memory_bytes"))
        assert server.metric("requests_total", route="/v1/completions") == WAVES * WAVE
        assert server.metric("requests_total", status="499") > 100
        assert len(server.log.read_text().splitlines()) == 1
    assert memory[-1] - memory[1] < 4 << 20, memory
    assert len(answers) > 3900
    for prompt, options, answer in answers:
        solo = small.generate(prompt, **options)
        samples = solo if "n" in options else [solo]
        assert answer == [(one.text, [entry.logprob for entry in one.logprobs or ()]) for one in samples]
