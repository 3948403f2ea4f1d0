import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpt2_engine import Engine
from gpt2_kernels import machine
from models import random_ids

ENDLESS = {"max_new_tokens": 10**9, "overflow": "shift", "temperature": 1}
CHILDREN = """
import multiprocessing, os, sys
from gpt2_engine import Engine

def work(engine, results):
    results.put(engine.generate([1, 2, 3], max_new_tokens=20).token_ids)

if __name__ == "__main__":
    engine = Engine.from_pretrained(sys.argv[1], device="cpu", threads=2)
    expected = engine.generate([1, 2, 3], max_new_tokens=20).token_ids
    running = engine.stream([4], max_new_tokens=10**9, overflow="shift")  # forks and the exit come mid-step
    next(running)
    for method in ["fork"] * 10 + ["spawn"]:
        context = multiprocessing.get_context(method)
        results = context.Queue()
        child = context.Process(target=work, args=(engine, results))
        child.start()
        assert results.get(timeout=60) == expected
        child.join()
        assert child.exitcode == 0
    if not os.fork():
        sys.exit(0)  # runs the exit handlers without the parent's threads
    assert os.wait()[1] == 0
    print("done")
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_comes_to_rest(engine):
    stepper = engine.client.loop.stepper
    wait_until(lambda: not stepper.scheduler.running and not stepper.blocks.reserved)
    stepper.blocks.check([])
    assert len(engine.generate([1], max_new_tokens=3).token_ids) == 3


def test_forked_and_spawned_children_generate_and_exit(tmp_path, hf_tiny):
    hf_tiny.save_pretrained(tmp_path)
    (tmp_path / "script.py").write_text(CHILDREN)
    command = [sys.executable, "-W", "ignore", tmp_path / "script.py", tmp_path]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"done\n", b"")


def test_threads_and_crowded_engines_get_their_own_answers(tiny, hf_tiny):
    engines = [Engine.from_module(hf_tiny, device="cpu", threads=threads) for threads in (2, 16)]

    def work(engine, seed):
        return engine.generate(random_ids(1 + seed, seed=seed), max_new_tokens=30, top_k=9, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, engines * 20, range(40)))
    assert results == [work(tiny, seed) for seed in range(40)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_engine_sleeps_and_a_closed_one_has_no_threads(hf_tiny):
    def state(task):
        with open(f"/proc/self/task/{task}/schedstat") as file:
            return file.read()

    engine = Engine.from_module(hf_tiny, device="cpu", threads=3)
    before = set(os.listdir("/proc/self/task"))
    engine.generate([1], max_new_tokens=5)
    own = set(os.listdir("/proc/self/task")) - before
    assert len(own) == 3

    def asleep():
        first = list(map(state, own))
        time.sleep(0.1)
        return first == list(map(state, own))

    wait_until(asleep)
    engine.close()
    wait_until(lambda: not own & set(os.listdir("/proc/self/task")))
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate([1])


@pytest.mark.parametrize("how", ["close", "drop"])
def test_the_weights_are_freed(hf_tiny, how):
    engine = Engine.from_module(hf_tiny, device="cpu")
    engine.generate([1], max_new_tokens=90, top_k=5)
    backend = weakref.ref(engine.client.backend)
    if how == "close":
        engine.close()
    else:
        del engine
    gc.collect()
    assert backend() is None


def test_closing_fails_the_calls_under_way(hf_tiny):
    engine = Engine.from_module(hf_tiny, device="cpu")
    stream = engine.stream([1], **ENDLESS)
    next(stream)
    engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        list(stream)


def test_leaving_a_stream_frees_its_blocks(tiny):
    for _ in tiny.stream([[1], [2]], **ENDLESS):
        break
    assert_comes_to_rest(tiny)


def test_ctrl_c_frees_its_blocks(tiny):
    def interrupt():
        wait_until(lambda: tiny.client.loop.stepper.scheduler.running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        tiny.generate([1], **ENDLESS)
    signal.signal(signal.SIGINT, previous)
    assert_comes_to_rest(tiny)


def test_asyncio_calls_and_their_cancellation(tiny):
    async def main():
        endless = asyncio.create_task(tiny.agenerate([1], **ENDLESS))
        whole = await tiny.agenerate([2], max_new_tokens=9)
        streamed = [token async for chunk in tiny.astream([2], max_new_tokens=9) for token in chunk.token_ids]
        endless.cancel()
        return whole.token_ids, streamed

    assert asyncio.run(main()) == (tiny.generate([2], max_new_tokens=9).token_ids,) * 2
    assert_comes_to_rest(tiny)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_default_to_the_affinity_or_the_quota(monkeypatch, tmp_path, membership, files, cores):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert machine.usable_cores() == cores
