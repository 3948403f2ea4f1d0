"""Load the HTTP server, and compare it with the engine alone and llama.cpp: `python -m bench.load`."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from statistics import median
from typing import get_args

import numpy as np

from bench.http_clients import run_clients, served
from bench.peers import ENTRANTS
from bench.race import encode, positive, processor
from bench.rounds import timing
from bench.worker import Worker, WorkerError
from gpt2_engine.backends.seam import Precision
from gpt2_engine.workloads import TEXT, Workload, workloads
from gpt2_kernels.machine import usable_cores

REQUESTS_EACH = {1: 32, 8: 12, 64: 4}  # by number of clients
WARM_UP_SEED = 1_000_000  # no round has it

Lane = Callable[[Workload, int], float]  # tokens a second, given a workload and a seed


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.load",
        description="Time a server of its own, on loopback, under streaming clients.",
    )
    add = parser.add_argument
    add("--model", default="gpt2", help="hub name or folder (default: gpt2)")
    add("--precision", default="int8", choices=get_args(Precision), help="(default: int8)")
    add("--threads", type=positive, default=usable_cores(), help="for every engine (default: %(default)s)")
    add("--rounds", type=positive, default=7, help="of each comparison (default: %(default)s)")
    add("--no-llama", dest="llama", action="store_false", help="leave llama.cpp out")
    args = parser.parse_args()
    try:
        _report(args)
    except (OSError, ValueError, RuntimeError, WorkerError) as error:
        sys.exit(f"error: {str(error) or type(error).__name__}")


def _report(args: argparse.Namespace) -> None:
    loads = workloads(*encode(args.model, TEXT))
    sampled, batch = loads["sampled"], loads["batch"]
    entrants = {entrant.name: entrant for entrant in ENTRANTS}
    with ExitStack() as stack:
        port = stack.enter_context(served(args.model, args.precision, args.threads))

        def over_http(workload: Workload, seed: int) -> float:
            return run_clients(port, workload, len(workload.prompts), 1, seed).tokens_per_second

        def lane(name: str) -> Lane:
            worker = stack.enter_context(closing(Worker(entrants[name], args.model, args.threads)))
            return lambda workload, seed: worker.call(timing(workload, seed))

        alone = lane(args.precision)
        rivals = {"in process": alone}
        if args.llama and (missing := entrants["llama-q8"].library.missing()):
            print(f"llama.cpp is left out: {', '.join(missing)} is not installed", file=sys.stderr)
        elif args.llama:
            rivals[entrants["llama-q8"].label] = lane("llama-q8")

        print(f"{args.model}, {args.precision}, {args.threads} threads of {processor()}\n")
        print("| clients | against | HTTP tokens/s | its tokens/s | ratio | range of the ratio |")
        print("|---:|---|---:|---:|---:|---:|")
        compare = partial(_compare, over_http, args.rounds)
        compare(sampled, {"in process": alone})
        compare(batch, rivals)

        print("\n| clients | requests | tokens/s | first token, p50 | p99 |\n|---:|---:|---:|---:|---:|")
        for clients, each in REQUESTS_EACH.items():
            outcome = run_clients(port, batch, clients, each, seed=0)
            p50, p99 = 1000 * np.percentile(outcome.first_token_seconds, [50, 99])
            rate = outcome.tokens_per_second
            print(f"| {clients} | {clients * each} | {rate:.0f} | {p50:.0f} ms | {p99:.0f} ms |", flush=True)


def _compare(ours: Lane, rounds: int, workload: Workload, rivals: dict[str, Lane]) -> None:
    """Prints a row for each rival. A ratio is the median over rounds, so drift cancels."""
    lanes = [ours, *rivals.values()]
    rates: dict[Lane, list[float]] = {lane: [] for lane in lanes}
    for lane in lanes:
        lane(workload, WARM_UP_SEED)
    for number in range(rounds):
        for lane in lanes[:: -1 if number % 2 else 1]:
            rates[lane].append(lane(workload, number))
    for name, rival in rivals.items():
        ratios = np.divide(rates[ours], rates[rival])
        print(
            f"| {len(workload.prompts)} | {name} | {median(rates[ours]):.0f} | {median(rates[rival]):.0f} "
            f"| {np.median(ratios):.2f} | {ratios.min():.2f} to {ratios.max():.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
