"""The race itself: load and warm up every engine, then time them in turns."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

from bench.fidelity import Oracle
from bench.peers import REFERENCE, Entrant
from bench.peers.runner import Runner
from bench.results import Results, Row
from bench.worker import Worker, WorkerError
from gpt2_engine.workloads import Workload

# A peer sits out the later rounds of a workload once it has spent this long on it, if even its best round
# is under this share of the median of its class's leader. Lower values of the share cost minutes.
_PATIENCE_SECONDS = 3.0
_CONTENDER_SHARE = 0.75
# Without a cache, every new token costs a pass over the prompt: `long` would take minutes.
_UNCACHED_TOKEN_LIMIT = 10_000


class Race:
    """Fills `results`. An engine that fails is struck out, and the others go on."""

    def __init__(self, results: Results, workloads: dict[str, Workload], oracle: Oracle | None) -> None:
        self.results = results
        self.oracle = oracle
        self.workloads = [workloads[name] for name in results.workloads]
        # Each shape once, briefly, and one whole generation for engines that prepare more as they decode.
        self.brief_warm_up = [replace(load, new_tokens=min(load.new_tokens, 4)) for load in self.workloads]
        self.whole_warm_up = workloads["sampled"]

    def run(self, entrants: list[Entrant], rounds: int) -> None:
        with ExitStack() as stack:
            lanes: list[tuple[Entrant, Row, Worker]] = []
            for entrant in entrants:
                if missing := entrant.library.missing():
                    self.results.skipped[entrant.name] = f"{', '.join(missing)} is not installed"
                    continue
                row = Row(entrant.name, entrant.label, entrant.grade, entrant.ours, entrant.library.version())
                worker = stack.enter_context(
                    closing(Worker(entrant, self.results.model, self.results.threads))
                )
                self.results.rows.append(row)
                lanes.append((entrant, row, worker))
                with self._striking_out(row, worker):
                    self._prepare(entrant, row, worker)

            for number in range(rounds):
                for workload in self.workloads:
                    _note(f"round {number + 1} of {rounds}: {workload.name}")
                    # The order flips every round, so a steady drift favours nobody.
                    for entrant, row, worker in lanes[:: -1 if number % 2 else 1]:
                        if self._takes_turn(entrant, row, workload, number):
                            with self._striking_out(row, worker):
                                rate = worker.call(timing(workload, seed=number))
                                row.rates.setdefault(workload.name, []).append(rate)

    def _prepare(self, entrant: Entrant, row: Row, worker: Worker) -> None:
        _note(f"loading {entrant.name}")
        if self.oracle:
            row.fidelity = worker.call(self.oracle.compare)
        if entrant.library is REFERENCE:
            warm_up = [replace(self.whole_warm_up, new_tokens=4)]
        else:
            warm_up = [self.whole_warm_up, *self.brief_warm_up]
        for workload in warm_up:
            worker.call(timing(workload, seed=1_000_000))  # a seed that no round has

    def _takes_turn(self, entrant: Entrant, row: Row, workload: Workload, number: int) -> bool:
        rates = row.rates.get(workload.name, [])
        if row.name in self.results.failed or len(rates) < number:  # who sits out once stays out
            return False
        if entrant.library is REFERENCE:
            cost = len(workload.prompts[0]) * workload.new_tokens
            return number == 0 and len(workload.prompts) == 1 and 0 < cost <= _UNCACHED_TOKEN_LIMIT
        leader = self.results.fastest_peer(row.grade, workload.name)
        if row.ours or leader is None or sum(workload.tokens / rate for rate in rates) < _PATIENCE_SECONDS:
            return True
        return max(rates) >= _CONTENDER_SHARE * median(leader.rates[workload.name])

    @contextmanager
    def _striking_out(self, row: Row, worker: Worker) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            _note(f"{row.name} failed: {error}")
            self.results.failed[row.name] = str(error)
            self.results.rows.remove(row)
            worker.close()


def timing(workload: Workload, seed: int) -> Callable[[Runner], float]:
    return partial(_tokens_per_second, workload, seed)


def _tokens_per_second(workload: Workload, seed: int, runner: Runner) -> float:
    start = time.perf_counter()
    if not workload.new_tokens:
        totals = runner.score(workload.prompts)
        seconds = time.perf_counter() - start
        if len(totals) != len(workload.prompts) or not all(-math.inf < total < 0 for total in totals):
            raise RuntimeError(f"{workload.name} got the log-probabilities {totals}")
        return workload.tokens / seconds
    made = runner.generate(workload, seed)
    seconds = time.perf_counter() - start
    counts = [len(tokens) for tokens in made]
    if counts != [workload.new_tokens] * len(workload.prompts):
        raise RuntimeError(
            f"{workload.name} asks for {workload.new_tokens} tokens a prompt, and got {counts}"
        )
    return workload.tokens / seconds


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
