import argparse
import gc
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from statistics import median
from typing import Any

from bench.report import table
from bench.sweep.cells import FEATURES, PRECISIONS, TOP_K, cells
from bench.sweep.interfaces import contestants
from gpt2_engine import Engine
from gpt2_engine.backends.seam import Precision
from gpt2_engine.workloads import TEXT, workloads

PAUSE = 0.05  # for the last call's threads to stop spinning
OPTION_WORKLOADS: list[tuple[Precision, str]] = [("fp32", "sampled"), ("int8", "sampled"), ("int8", "batch")]
OPTIONS = {name: FEATURES[name] for name in ("greedy", "top-k 950", "top-p", "logprobs", "stop strings")} | {
    "temperature alone": {"temperature": 1.0},
    "min-p": {"min_p": 0.05},
    "all penalties": FEATURES["penalties"] | {"presence_penalty": 0.2, "frequency_penalty": 0.2},
    "n-gram ban": TOP_K | {"no_repeat_ngram_size": 3},
    "logit bias": TOP_K | {"logit_bias": dict.fromkeys(range(300), -1.0)},
}


def alternate(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Each call's seconds in each round."""
    seconds: list[list[float]] = [[] for _ in calls]
    for number in range(rounds):
        for call, own in list(zip(calls, seconds, strict=True))[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE)
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return seconds


def ratio(these: list[float], those: list[float]) -> float:
    return median(this / that for this, that in zip(these, those, strict=True))


def generator(
    engine: Engine, prompts: list[list[int]], new_tokens: int, options: Any
) -> Callable[[], object]:
    seeds = count()
    return lambda: engine.generate(
        prompts, max_new_tokens=new_tokens, ignore_eos=True, seed=next(seeds), **options
    )


def against_transformers() -> None:
    rows = []
    for cell in cells():
        print(cell, file=sys.stderr, flush=True)
        with contestants(cell) as calls:
            first = alternate(calls, 1)  # a warm-up, unless it is long enough to stand alone
            ours, theirs = first if first[1][0] > 4 else alternate(calls, 2)
        del calls
        gc.collect()
        rows.append((ratio(theirs, ours), [*map(str, vars(cell).values()), f"{median(ours):.3f}"]))
    header = ["feature", "interface", "model", "precision", "tokens", "prompts", "seconds", "times faster"]
    print(table(header, [[*row, f"{lead:.2f}"] for lead, row in sorted(rows)], text_columns=4))


def option_costs() -> None:
    columns = {}
    for precision, name in OPTION_WORKLOADS:
        with Engine.from_pretrained("gpt2", precision=precision, prefix_cache=False) as engine:
            load = workloads(engine.vocabulary.ids(TEXT), engine.config.n_positions)[name]
            make = partial(generator, engine, load.prompts, load.new_tokens)
            make(TOP_K)()
            # In pairs of their own, since the machine's speed can change within one round of all options.
            pairs = [alternate([make(options), make(TOP_K)], 7) for options in OPTIONS.values()]
        columns[f"{name}, {precision}"] = [f"{ratio(*pair) - 1:+.0%}" for pair in pairs]
    rows = [list(row) for row in zip(OPTIONS, *columns.values(), strict=True)]
    print(table(["time added to top-k 40", *columns], rows, text_columns=1))


def scaling() -> None:
    with Engine.from_pretrained("distilgpt2", precision="int8", prefix_cache=False) as engine:
        ids = engine.vocabulary.ids(TEXT)
        sizes = (1, 10, 100, 1000)
        calls = [generator(engine, [ids[at : at + 16] for at in range(size)], 8, TOP_K) for size in sizes]
        seconds = alternate(calls, 3)
    rows = [[str(sizes[at]), f"{ratio(seconds[at], seconds[at - 1]):.1f}"] for at in range(1, len(sizes))]
    print(table(["prompts", "times the time of a tenth as many"], rows, text_columns=0))


def speculation_costs() -> None:
    """Where guessing pays least."""
    cases = [("temperature 2", 1, 48, {"temperature": 2.0}), ("4 new tokens", 1, 4, TOP_K)]
    cases += [(f"{size} prompts", size, 32, TOP_K) for size in (2, 4, 8, 16, 64)]
    rows = [[name] for name, *_ in cases]
    for precision in PRECISIONS:
        engines = [
            Engine.from_pretrained(precision=precision, speculate=on, prefix_cache=False)
            for on in (True, False)
        ]
        ids = engines[0].vocabulary.ids(TEXT)
        generator(engines[0], [ids[:8]], 128, TOP_K)()
        for row, (_, size, new_tokens, options) in zip(rows, cases, strict=True):
            prompts = [ids[8 * at : 8 * at + 8] for at in range(size)]
            on, off = alternate([generator(engine, prompts, new_tokens, options) for engine in engines], 5)
            row.append(f"{ratio(off, on):.2f}")
    print(table(["speed-up from speculation", *PRECISIONS], rows, text_columns=1))


PARTS = {
    "cells": against_transformers,
    "options": option_costs,
    "scaling": scaling,
    "speculation": speculation_costs,
}
parser = argparse.ArgumentParser(prog="python -m bench.sweep")
parser.add_argument("--only", choices=list(PARTS), action="append", help="default: all")
for part in parser.parse_args().only or PARTS:
    PARTS[part]()
    print(flush=True)
