"""Guesses the next tokens cheaply, so that one step of the model can check many.

Draft and check share their noise, so a guess is kept exactly when the model would have chosen it. Nothing
here can change a result: timings and acceptance rates decide only how much is guessed, and by what.
"""

import logging
import time
from collections.abc import Iterator, Sequence

from gpt2_engine.backends.seam import Backend, Output, Span
from gpt2_engine.runtime.blocks import Blocks
from gpt2_engine.runtime.costs import StepCost
from gpt2_engine.runtime.generation import Generation

logger = logging.getLogger("gpt2_engine")

LONGEST_GUESS = 23
LEAST_GAIN = 1.05  # the speed-up that must be expected before anything is guessed
STEPS_TO_REPAY = 100  # decoding steps, done or asked for, at which the draft model is built
BUILD_SHARE = 6  # steps' worth of building between two steps: less keeps streams smoother, more ends sooner
FIRST_ACCEPTANCE, FIRST_TRIALS = 0.995, 30  # hopeful, or there would never be any evidence
MEMORY = 0.97  # of the evidence, from one step to the next


class Speculator:
    def __init__(self, backend: Backend, blocks: Blocks) -> None:
        self._backend, self._blocks = backend, blocks
        self._check_cost: StepCost | None = None
        self._draft_cost: StepCost | None = None
        self._builder: Iterator[None] | None = backend.build_draft()
        self._has_draft = False
        self._steps = 0
        self._drafted = False  # whether the pending guesses are the draft model's
        self._kept = self._tried = 0.0

    def guess(self, batch: Sequence[Generation]) -> None:
        """Sets `guess` in requests that are all decoding."""
        self._drafted = False
        cost = self._check_cost
        if cost is None:
            return
        plain_rate = len(batch) / cost(len(batch))
        most = min(LONGEST_GUESS, self._backend.max_rows // len(batch) - 1)
        # The ceiling: every guess free, and right.
        if len(batch) * (most + 1) / cost(len(batch) * (most + 1)) < plain_rate * LEAST_GAIN**3:
            return
        for request in batch:
            request.lookup.follow(request.tokens)
        guesses, lookup_rate = _look_up(batch, [min(most, request.room) for request in batch], cost)
        if self._builder:
            self._build(batch, cost)
        depth, draft_rate = self._best_depth(batch, most, cost) if self._has_draft else (0, 0.0)
        if draft_rate > max(lookup_rate, plain_rate * LEAST_GAIN):
            self._draft(batch, depth)
        elif lookup_rate > plain_rate * LEAST_GAIN:
            for request, guess in zip(batch, guesses, strict=True):
                request.guess = guess

    def observe(self, spans: Sequence[Span], outputs: Sequence[Output], seconds: float) -> None:
        """Learns from the step that checked the guesses."""
        self._check_cost = _updated(self._check_cost, spans, seconds)
        self._kept, self._tried = self._kept * MEMORY, self._tried * MEMORY
        if not self._drafted:
            if self._draft_cost:  # or one bad timing could rule drafting out for good
                self._draft_cost.discount(0.998)
            return
        for span, output in zip(spans, outputs, strict=True):
            kept = _agreed(span.tokens[1:], output)
            self._kept += kept
            self._tried += min(kept + 1, len(span.tokens) - 1)

    def _build(self, batch: Sequence[Generation], cost: StepCost) -> None:
        self._steps += 1
        asked = max(request.options.max_new_tokens - request.generated for request in batch)
        if (
            self._builder is None
            or self._steps + asked < STEPS_TO_REPAY
            or cost(8 * len(batch)) > 5 * cost(len(batch))
        ):
            return
        deadline = time.perf_counter() + max(BUILD_SHARE * cost(len(batch)), 0.01)
        try:
            for _ in self._builder:
                if time.perf_counter() > deadline:
                    return
            self._has_draft = True
        except (MemoryError, RuntimeError) as error:  # no memory or no thread: the calls can do without it
            logger.warning(f"The draft model could not be built ({error}), so decoding will be slower.")
        self._builder = None

    def _best_depth(self, batch: Sequence[Generation], most: int, cost: StepCost) -> tuple[int, float]:
        """The number of draft steps that gives the most tokens a second, and that rate."""
        size = len(batch)
        acceptance = (self._kept + FIRST_ACCEPTANCE * FIRST_TRIALS) / (self._tried + FIRST_TRIALS)
        draft_seconds = self._draft_cost(size) if self._draft_cost else cost(size) / 4
        best, tokens = (0, 0.0), float(size)
        rooms = [request.room for request in batch]
        rows = size
        for depth in range(1, min(most, max(rooms)) + 1):
            active = sum(room >= depth for room in rooms)
            rows += active
            tokens += active * acceptance**depth
            rate = tokens / (depth * draft_seconds + cost(rows))
            if rate > best[1]:
                best = depth, rate
        return best

    def _draft(self, batch: Sequence[Generation], depth: int) -> None:
        """Runs the draft model, which in turn checks what lookup guesses."""
        self._drafted = True
        while active := [request for request in batch if len(request.guess) < min(depth, request.room)]:
            hints: list[list[int]] = [[] for _ in active]
            if self._draft_cost:
                limits = [min(depth, request.room) - len(request.guess) - 1 for request in active]
                hints, _ = _look_up(active, limits, self._draft_cost)
            spans = []
            for request, hint in zip(active, hints, strict=True):
                guess = request.guess
                start = len(request.tokens) + len(guess) - 1
                self._blocks.grow(request.table, start + 1 + len(hint))
                queries = [request.query(guess + hint[:n]) for n in range(len(hint) + 1)]
                tokens = [(guess or request.tokens)[-1], *hint]
                spans.append(Span(tokens, start, request.table.blocks, len(tokens), queries=queries))
            began = time.perf_counter()
            outputs = self._backend.step(spans, draft=True)
            self._draft_cost = _updated(self._draft_cost, spans, time.perf_counter() - began)
            for request, hint, output in zip(active, hints, outputs, strict=True):
                request.guess += [
                    max(answer.token, 0) for answer in output.answers[: _agreed(hint, output) + 1]
                ]


def _look_up(
    batch: Sequence[Generation], limits: Sequence[int], cost: StepCost
) -> tuple[list[list[int]], float]:
    """The looked-up tokens that are worth their rows at this cost, and the expected tokens a second."""
    found = [request.lookup.guess(request.guess, limit) for request, limit in zip(batch, limits, strict=True)]
    offers = sorted((-chance, number) for number, (_, chances) in enumerate(found) for chance in chances)
    tokens = float(len(batch))
    taken, best = 0, tokens / cost(len(batch))
    for count, (negated_chance, _) in enumerate(offers, 1):
        tokens -= negated_chance
        if (rate := tokens / cost(len(batch) + count)) > best:
            taken, best = count, rate
    guesses: list[list[int]] = [[] for _ in batch]
    for _, number in offers[:taken]:
        guesses[number].append(found[number][0][len(guesses[number])])
    return guesses, best


def _agreed(guess: Sequence[int], output: Output) -> int:
    return next((at for at, token in enumerate(guess) if output.answers[at].token != token), len(guess))


def _updated(cost: StepCost | None, spans: Sequence[Span], seconds: float) -> StepCost:
    rows, seconds = sum(len(span.tokens) for span in spans), max(seconds, 1e-9)
    if cost is None:
        return StepCost(rows, seconds)
    cost.observe(rows, seconds)
    return cost
