"""`gpt2-engine bench`"""

import resource
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

from typer import Context, Option

from gpt2_engine.cli import flags
from gpt2_engine.cli.inputs import read_whole
from gpt2_engine.cli.terminal import progress, write_facts
from gpt2_engine.options import whole_number
from gpt2_engine.runtime.client import Client
from gpt2_engine.workloads import TEXT, Workload, workloads


def bench(
    context: Context,
    text: Annotated[Path | None, Option(help="Take the prompts from this file.")] = None,
    rounds: Annotated[int, Option(help="Each figure is the median of this many.")] = 3,
    json: flags.Json = False,
    model: flags.Model = "gpt2",
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    n_head: flags.NHead = None,
    device: flags.Device = "auto",
    precision: flags.Precision = "fp32",
    threads: flags.Threads = None,
    speculate: flags.Speculate = True,
) -> None:
    """Measure speed and memory, beside the machine's memory bandwidth."""
    whole_number("--rounds", rounds, 1)
    prose = read_whole(text) if text else TEXT
    began = time.perf_counter()
    engine = flags.load_engine(context.params | {"prefix_cache": False})
    load_seconds = time.perf_counter() - began
    # Without a tokenizer, the text's bytes stand in for ids.
    ids = engine.vocabulary.ids(
        prose[:50_000] if engine.tokenizer else [b % engine.config.vocab_size for b in prose.encode()]
    )
    loads = workloads(ids, engine.config.n_positions)
    backend = engine.client.backend
    plain = Client(backend, speculate=False, prefix_cache=False)  # the two clients never run at once

    def seconds(load: Workload, seed: int, client: Client = engine.client) -> float:
        began = time.perf_counter()
        options = {"max_new_tokens": load.new_tokens, "top_k": load.top_k, "seed": seed, "ignore_eos": True}
        list(client.run(engine.prepare(load.prompts, options).requests()))
        return time.perf_counter() - began

    sampled, figures = loads["sampled"], defaultdict(list)
    with progress("Measuring", rounds + 1) as show:
        seconds(sampled, rounds)  # builds the draft model
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
        for seed in range(rounds):
            show(seed + 1)
            for name in ("prefill", "sampled", "greedy", "batch"):
                figures[f"{name}_tokens_per_s"].append(loads[name].tokens / seconds(loads[name], seed))
            first = seconds(replace(sampled, new_tokens=1), seed)
            figures["first_token_ms"].append(1000 * first)
            before = backend.bandwidth()
            rate = (sampled.new_tokens - 1) / (seconds(sampled, seed, plain) - first)
            figures["plain_decode_tokens_per_s"].append(rate)
            figures["plain_decode_gb_per_s"].append(rate * backend.weight_bytes / 1e9)
            if before and (after := backend.bandwidth()):
                figures["bandwidth_gb_per_s"].append((before + after) / 2e9)
                figures["share_of_bandwidth"].append(2 * rate * backend.weight_bytes / (before + after))
    plain.close()
    facts: dict[str, Any] = {"model": engine.name, "backend": backend.description, "precision": precision}
    facts |= {"load_s": load_seconds} | {name: median(values) for name, values in figures.items()}
    write_facts(facts | {"sampled_peak_memory_mib": round(memory)}, json)
