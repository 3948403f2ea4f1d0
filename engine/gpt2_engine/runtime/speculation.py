"""Guesses the next tokens cheaply, so that one step of the model can check many.

Draft and check share their noise, so a guess is kept exactly when the model would have chosen it. Nothing
here can change a result: timings and acceptance rates decide only how much is guessed, and by what.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpt2_engine.backends.seam import Backend, Output, Span
from gpt2_engine.runtime.acceptance import Acceptance
from gpt2_engine.runtime.blocks import Blocks
from gpt2_engine.runtime.costs import StepCost
from gpt2_engine.runtime.generation import Generation
from gpt2_engine.runtime.lookup import Offer

logger = logging.getLogger("gpt2_engine")

LONGEST_GUESS = 127
LONGEST_DRAFT = 31  # more would need fewer checks, but a stream gets nothing until the check
ECHO_CHANCE = 0.07  # measured on gpt2: 5% under top-k 40, and 11% under no filter
LEAST_GAIN = 1.05  # the speed-up that must be expected before anything is guessed
STEPS_TO_REPAY = 100  # decoding steps, done or asked for, at which the draft model is built
BUILD_SHARE = 6  # steps' worth of building between two steps: less keeps streams smoother, more ends sooner


@dataclass(slots=True)
class Draft:
    """One request's guess, while the draft model writes it."""

    request: Generation
    most: int  # tokens
    leads: list[float] = field(default_factory=list)
    chance: float = 1.0  # that it is right so far
    echo: int = 0  # the next token as chosen after a wrong hint; the same noise may choose it again

    @property
    def room(self) -> int:
        return self.most - len(self.leads)

    def offer(self) -> Offer:
        """A hint at what follows the token that the draft model is about to read."""
        tokens, chances = self.request.lookup.guess(self.request.guess, self.room - 1)
        if not tokens and self.room > 1 and self.request.options.rule.temperature:
            return [self.echo], [ECHO_CHANCE]
        return tokens, chances


class Speculator:
    def __init__(self, backend: Backend, blocks: Blocks) -> None:
        self._backend, self._blocks = backend, blocks
        self._check_cost: StepCost | None = None
        self._draft_cost: StepCost | None = None
        self._builder: Iterator[None] | None = backend.build_draft()
        self._has_draft = False
        self._steps = 0
        self._acceptance = Acceptance()
        self._leads: list[list[float]] = []  # of each request's pending guesses, if they were drafted

    def guess(self, batch: Sequence[Generation]) -> None:
        """Sets `guess` in requests that are all decoding."""
        self._leads = []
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
        offers = [request.lookup.guess([], min(most, request.room)) for request in batch]
        guesses, lookup_rate = _worthwhile(offers, cost)
        if self._builder:
            self._build(batch, cost)
        most = min(most, LONGEST_DRAFT)
        draft_rate = self._draft_rate(batch, most, cost) if self._has_draft else 0.0
        if draft_rate > max(lookup_rate, plain_rate * LEAST_GAIN):
            self._draft(batch, most, draft_rate, cost)
        elif lookup_rate > plain_rate * LEAST_GAIN:
            for request, guess in zip(batch, guesses, strict=True):
                request.guess = guess

    def observe(self, spans: Sequence[Span], outputs: Sequence[Output], seconds: float) -> None:
        """Learns from the step that checked the guesses."""
        self._check_cost = _updated(self._check_cost, spans, seconds)
        self._acceptance.age()
        if self._leads:
            for span, output, leads in zip(spans, outputs, self._leads, strict=True):
                self._acceptance.observe(leads, _agreed(span.tokens[1:], output))
        elif self._draft_cost:  # or one bad timing could rule drafting out for good
            self._draft_cost.discount(0.998)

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

    def _draft_seconds(self, rows: int, cost: StepCost) -> float:
        return self._draft_cost(rows) if self._draft_cost else cost(rows) / 4

    def _draft_rate(self, batch: Sequence[Generation], most: int, cost: StepCost) -> float:
        """The tokens a second that drafting promises, at its best depth."""
        rooms, acceptance = [request.room for request in batch], self._acceptance.mean
        draft_seconds = self._draft_seconds(len(batch), cost)
        best, tokens, rows = 0.0, float(len(batch)), len(batch)
        for depth in range(1, min(most, max(rooms)) + 1):
            active = sum(room >= depth for room in rooms)
            rows += active
            tokens += active * acceptance**depth
            best = max(best, tokens / (depth * draft_seconds + cost(rows)))
        return best

    def _draft(self, batch: Sequence[Generation], most: int, rate: float, cost: StepCost) -> None:
        """Runs the draft model for as long as its next step is expected to keep up with `rate`."""
        drafts = [Draft(request, min(most, request.room)) for request in batch]
        self._leads = [draft.leads for draft in drafts]
        while active := [draft for draft in drafts if draft.room]:
            rows = sum(len(request.guess) + 1 for request in batch)
            seconds = self._draft_seconds(len(active), cost) + cost(rows + len(active)) - cost(rows)
            if rows > len(batch) and sum(draft.chance for draft in active) < rate * seconds:
                break
            self._draft_step(active)

    def _draft_step(self, drafts: Sequence[Draft]) -> None:
        """The draft model in turn checks hints, which take spare rows of its step."""
        hints: list[list[int]] = [[] for _ in drafts]
        if self._draft_cost:
            hints, _ = _worthwhile([draft.offer() for draft in drafts], self._draft_cost)
        spans = []
        for draft, hint in zip(drafts, hints, strict=True):
            request, guess = draft.request, draft.request.guess
            start = len(request.tokens) + len(guess) - 1
            self._blocks.grow(request.table, start + 1 + len(hint))
            queries = [request.query(guess + hint[:n]) for n in range(len(hint) + 1)]
            tokens = [(guess or request.tokens)[-1], *hint]
            spans.append(Span(tokens, start, request.table.blocks, len(tokens), queries=queries))
        began = time.perf_counter()
        outputs = self._backend.step(spans, draft=True)
        self._draft_cost = _updated(self._draft_cost, spans, time.perf_counter() - began)
        for draft, hint, output in zip(drafts, hints, outputs, strict=True):
            kept = _agreed(hint, output) + 1
            draft.echo = max(output.answers[min(kept, len(hint))].token, 0)
            for answer in output.answers[:kept]:
                draft.request.guess.append(max(answer.token, 0))
                draft.leads.append(answer.lead)
                draft.chance *= self._acceptance(answer.lead)


def _worthwhile(offers: Sequence[Offer], cost: StepCost) -> tuple[list[list[int]], float]:
    """As much of each offer as is worth its rows at this cost, and the expected tokens a second."""
    ranked = sorted((-chance, number) for number, (_, chances) in enumerate(offers) for chance in chances)
    tokens = float(len(offers))
    taken, best = 0, tokens / cost(len(offers))
    for count, (negated_chance, _) in enumerate(ranked, 1):
        tokens -= negated_chance
        if (rate := tokens / cost(len(offers) + count)) > best:
            taken, best = count, rate
    guesses: list[list[int]] = [[] for _ in offers]
    for _, number in ranked[:taken]:
        guesses[number].append(offers[number][0][len(guesses[number])])
    return guesses, best


def _agreed(guess: Sequence[int], output: Output) -> int:
    return next((at for at, token in enumerate(guess) if output.answers[at].token != token), len(guess))


def _updated(cost: StepCost | None, spans: Sequence[Span], seconds: float) -> StepCost:
    rows, seconds = sum(len(span.tokens) for span in spans), max(seconds, 1e-9)
    if cost is None:
        return StepCost(rows, seconds)
    cost.observe(rows, seconds)
    return cost
