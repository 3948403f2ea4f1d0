"""`agenerate` and `astream`."""

import asyncio

import pytest
from live_server import eventually, paused

from gpt2_engine import Engine

SAMPLED = {"max_new_tokens": 24, "top_k": 40, "seed": 0, "ignore_eos": True}
ENDLESS = {"max_new_tokens": 10**9, "ignore_eos": True, "overflow": "shift"}


def test_the_answers_are_those_of_generate(small):
    prompts = ["Hello", [1, 2, 3], "word " * 900]

    async def main():
        streamed = [[chunk.text async for chunk in small.astream(prompt, **SAMPLED)] for prompt in prompts]
        return await small.agenerate(prompts, **SAMPLED), ["".join(texts) for texts in streamed]

    expected = small.generate(prompts, **SAMPLED)
    assert asyncio.run(main()) == (expected, [one.text for one in expected])


@pytest.fixture
def watched(small_folder):
    """An engine that makes one token a step, and a list of each step's rows by sequence."""
    with Engine.from_pretrained(small_folder, device="cpu", threads=1, speculate=False) as engine:
        steps, step = [], engine.client.backend.step

        def recording(spans):
            steps.append([len(span.tokens) for span in spans])
            return step(spans)

        engine.client.backend.step = recording
        yield engine, steps


def test_concurrent_calls_share_steps_and_a_bad_one_fails_alone(small, watched):
    (engine, steps), prompts = watched, [f"Story {number}" for number in range(12)]

    async def main():
        with paused(engine):
            calls = [engine.agenerate(prompt, **SAMPLED) for prompt in ["\ud800", *prompts]]
            results = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(0)
        return await results

    error, *results = asyncio.run(main())
    assert isinstance(error, ValueError)
    assert results == [small.generate(prompt, **SAMPLED) for prompt in prompts]
    assert [len(rows) for rows in steps[1:]] == [12] * 24


@pytest.mark.parametrize("lengths", [[1000], [20] * 1000], ids=["long", "many"])
def test_a_stream_has_a_token_in_every_step_of_a_large_call(watched, prose, lengths):
    engine, steps = watched
    prompts = [prose[at : at + length] for at, length in enumerate(lengths)]
    job = engine.prepare(prompts, {"max_new_tokens": 1})

    async def count(chunks):
        return len([chunk async for chunk in chunks])

    async def main():
        with paused(engine):
            stream = engine.astream("Hi", max_new_tokens=500, ignore_eos=True)
            counts = asyncio.gather(count(stream), count(engine.client.arun(job.requests())))
            await asyncio.sleep(0)
        return await counts

    assert asyncio.run(main()) == [500, len(lengths)]
    assert len(steps[1:]) == 500
    assert all(rows[0] == 1 and sum(rows) <= 128 for rows in steps)


def test_cancelling_or_leaving_frees_the_work(small):
    blocks = small.client.loop.stepper.blocks

    async def main():
        task = asyncio.create_task(small.agenerate("Hi", **ENDLESS))
        await asyncio.to_thread(eventually, lambda: blocks.held)
        task.cancel()
        await asyncio.to_thread(eventually, lambda: not blocks.reserved)
        async for _ in small.astream("Hi", **ENDLESS):
            break
        await asyncio.to_thread(eventually, lambda: not blocks.reserved)

    asyncio.run(main())
    blocks.check([])
