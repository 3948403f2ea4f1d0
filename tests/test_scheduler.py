"""The scheduler and the cache, on a backend whose every answer proves what the cache held."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpt2_engine.backends.seam import Answer, Backend, Output
from gpt2_engine.options import parse_options
from gpt2_engine.prompts import Vocabulary
from gpt2_engine.runtime.generation import Generation
from gpt2_engine.runtime.loop import Stepper
from gpt2_engine.runtime.requests import Call, Scoring
from gpt2_engine.weights import Config

WINDOW = 32
CONFIG = Config(vocab_size=5, n_positions=WINDOW, n_embd=1, n_inner=1, n_layer=1, n_head=1)


def follower(tokens):
    return hash(tuple(tokens)) % 3


class Recorder(Backend):
    """Caches the ids themselves, and answers with a hash of all that a row can see. Its draft errs often."""

    config, block_size, max_rows, max_batch, speculates = CONFIG, 4, 24, 4, True

    def __init__(self, block_count):
        self.block_count, self.rows = block_count, 0
        self.cache = np.full((block_count, self.block_size), -1)

    def copy_block(self, source, target):
        self.cache[target] = self.cache[source]

    def build_draft(self):
        yield

    def step(self, spans, draft=False):
        assert 0 < sum(len(span.tokens) for span in spans) <= self.max_rows
        for span in spans:
            for slot, token in enumerate(span.tokens, span.start):
                assert slot < WINDOW
                self.cache[span.blocks[slot // 4], slot % 4] = token + 10 * draft
                self.rows += 1
        outputs = []
        for span in spans:
            seen = self.cache[span.blocks].ravel()[: span.start + len(span.tokens)]
            seen = (seen % 10 if draft else seen).tolist()
            ends = range(len(seen) - span.wanted + 1, len(seen) + 1)
            outputs.append(
                Output([Answer(4 if draft and end % 5 == 0 else follower(seen[:end])) for end in ends])
            )
        return outputs


def generation(prompt, count, overflow="slide", index=0):
    options = parse_options({"max_new_tokens": count, "overflow": overflow}, Vocabulary(CONFIG, None))
    return Generation(index, prompt, options, WINDOW, None)


def continuation(prompt, count, overflow):
    context, made = list(prompt), []
    for _ in range(count):
        if len(context) > WINDOW:
            context = context[-(WINDOW if overflow == "slide" else WINDOW // 2) :]
        made.append(follower(context))
        context.append(made[-1])
    return made


def drain(stepper):
    assert any(not stepper.turn() for _ in range(10_000))


prompts = st.builds(
    lambda run, rest: [1] * run + rest, st.integers(1, 30), st.lists(st.integers(0, 1), max_size=6)
)


class Machine(RuleBasedStateMachine):
    @initialize(blocks=st.integers(8, 30), speculate=st.booleans(), prefix_cache=st.booleans())
    def start(self, blocks, speculate, prefix_cache):
        self.stepper = Stepper(Recorder(blocks), speculate, prefix_cache)
        if speculate:
            self.stepper.speculator._has_draft = True
        self.calls = []

    def submit(self, requests, check, streaming=False):
        events = []
        self.calls.append((call := Call(iter(requests), events.append, streaming), events, check))
        self.stepper.scheduler.add(call)

    @rule(
        texts=st.lists(prompts, max_size=6),
        count=st.integers(0, 40),
        overflow=st.sampled_from(["slide", "shift"]),
        streaming=st.booleans(),
    )
    def generate(self, texts, count, overflow, streaming):
        def check(chunks):
            for index, text in enumerate(texts):
                own = [chunk for chunk in chunks if chunk.index == index]
                assert [t for chunk in own for t in chunk.token_ids] == continuation(text, count, overflow)
                assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + ["length"]

        self.submit(
            [generation(text, count, overflow, at) for at, text in enumerate(texts)], check, streaming
        )

    @rule(text=prompts, first=st.integers(1, 30))
    def score(self, text, first):
        def check(events):
            ids = text[:WINDOW]
            assert [a.token for a in events[0].answers] == [
                follower(ids[:end]) for end in range(first, len(ids))
            ]

        self.submit([Scoring(text[:WINDOW], first)], check)

    @precondition(lambda self: self.calls)
    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        self.calls[which % len(self.calls)][0].cancelled = True

    @rule(turns=st.integers(1, 8))
    def step(self, turns):
        for _ in range(turns):
            self.stepper.turn()

    @invariant()
    def blocks_are_accounted_for(self):
        self.stepper.blocks.check([request.table for request in self.stepper.scheduler.running])

    def teardown(self):
        drain(self.stepper)
        self.stepper.blocks.check([])
        for call, events, check in self.calls:
            assert not any(isinstance(event, Exception) for event in events)
            if not call.cancelled:
                assert events.index(None) == len(events) - 1
                check(events[:-1])


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=150, stateful_step_count=25)


def rows_computed(stepper, requests):
    before = stepper.backend.rows
    stepper.scheduler.add(Call(iter(requests), lambda event: None))
    drain(stepper)
    return stepper.backend.rows - before


def test_no_row_is_spent_on_padding_or_on_a_shared_start():
    stepper = Stepper(Recorder(40), speculate=False, prefix_cache=False)
    assert rows_computed(stepper, [generation([0] * 2, 1), generation([1] * 30, 1)]) == 32
    assert rows_computed(stepper, [generation([1] * 19, 1) for _ in range(4)]) == 19 + 3
    assert rows_computed(stepper, [Scoring([2] * 18 + [token, 0], 18) for token in range(3)]) == 19 + 2 * 2


def test_the_prefix_cache_forgets_the_least_recently_used():
    stepper = Stepper(Recorder(40), speculate=False, prefix_cache=True)
    spent = [rows_computed(stepper, [generation([token] * 32, 1)]) for token in (0, 1, 0, 2, 0, 1)]
    assert spent == [32, 32, 4, 32, 4, 32]


def test_a_large_call_does_not_hold_up_a_small_one():
    stepper, large, small = Stepper(Recorder(40), speculate=False, prefix_cache=False), [], []
    stepper.scheduler.add(Call((generation([1], 9) for _ in range(1000)), large.append))
    stepper.turn()
    stepper.scheduler.add(Call(iter([generation([2], 3)]), small.append))
    for _ in range(4):
        stepper.turn()
    assert small[-1] is None
    assert not large
