"""Times the drop-ins against the engine and transformers: `python -m bench.dropins`.

The contestants take turns within each round, and a ratio is the median over rounds of that round's own.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.peers.huggingface import load
from gpt2_engine import Engine, accelerate
from gpt2_engine.reference import GPT2
from gpt2_engine.workloads import TEXT, Workload, workloads

BEAMS = 8
PAUSE = 0.3  # seconds for the last contestant's threads to stop spinning
Run = Callable[[int], list[int]]  # from a seed to the new tokens


def run_engine(engine: Engine, workload: Workload, seed: int) -> list[int]:
    (prompt,), count = workload.prompts, workload.new_tokens
    completion = engine.generate(
        prompt, max_new_tokens=count, top_k=workload.top_k, seed=seed, ignore_eos=True
    )
    return list(completion.token_ids)


def run_reference(model: Any, workload: Workload, seed: int) -> list[int]:
    ids, generator = torch.tensor(workload.prompts), torch.Generator().manual_seed(seed)
    tokens = model.generate(ids, workload.new_tokens, float(bool(workload.top_k)), workload.top_k, generator)
    return list(tokens[0, ids.size(1) :].tolist())


def run_hf(model: Any, workload: Workload, seed: int, beams: int = 1) -> list[int]:
    torch.manual_seed(seed)
    ids = torch.tensor(workload.prompts)
    options = {"do_sample": True, "top_k": workload.top_k} if workload.top_k else {"num_beams": beams}
    tokens = model.generate(ids, max_new_tokens=workload.new_tokens, **options)
    return list(tokens[0, ids.size(1) :].tolist())


def race(name: str, runs: dict[str, Run], rounds: int) -> None:
    rates: dict[str, list[float]] = {contestant: [] for contestant in runs}
    agreed = dict.fromkeys(runs, 0)
    for seed in range(rounds + 1):  # the first round warms up, and builds the draft models
        tokens = {}
        for contestant in list(runs)[:: -1 if seed % 2 else 1]:
            time.sleep(PAUSE)
            began = time.perf_counter()
            tokens[contestant] = runs[contestant](seed)
            if seed:
                rates[contestant].append(len(tokens[contestant]) / (time.perf_counter() - began))
        for contestant in runs if seed else ():
            agreed[contestant] += tokens[contestant] == tokens["transformers"]

    def ratio(contestant: str, base: str) -> str:
        pairs = zip(rates[contestant], rates.get(base, ()), strict=False)
        return f"{statistics.median(a / b for a, b in pairs):.2f}x" if base in runs else ""

    for contestant in runs:
        same = "" if contestant == "Engine" else f"{agreed[contestant]}/{rounds}"  # it has its own noise
        rate = f"{statistics.median(rates[contestant]):.0f}"
        cells = name, contestant, rate, ratio(contestant, "transformers"), ratio(contestant, "Engine"), same
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "half", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["greedy", "sampled", "beams"], action="append")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    settings: dict[str, Any] = {"device": "cpu", "precision": arguments.precision, "prefix_cache": False}
    engine = Engine.from_pretrained(arguments.model, **settings)
    torch.set_num_threads(engine.threads)
    original = load(arguments.model)
    original.generation_config.eos_token_id = None
    hf = accelerate(original, **settings)
    reference = accelerate(GPT2.from_pretrained(arguments.model)[0], **settings)
    table = workloads(engine.vocabulary.ids(TEXT), engine.config.n_positions)

    print("| workload | model | tokens/s | over transformers | over Engine | transformers' tokens |")
    print("|---|---|---|---|---|---|")
    for name in arguments.only or ["greedy", "sampled", "beams"]:
        workload, beams = (table["greedy"], BEAMS) if name == "beams" else (table[name], 1)
        runs: dict[str, Run] = {
            "transformers": partial(run_hf, original, workload, beams=beams),
            "transformers drop-in": partial(run_hf, hf, workload, beams=beams),
        }
        if beams == 1:
            runs["Engine"] = partial(run_engine, engine, workload)
            runs["reference drop-in"] = partial(run_reference, reference, workload)
        race(name, runs, arguments.rounds)


if __name__ == "__main__":
    main()
