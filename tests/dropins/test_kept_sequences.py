"""Kept sequences give the bits of a fresh read, whatever has happened to their blocks."""

import multiprocessing
import queue

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_engine import Engine
from gpt2_engine.backends.seam import Want
from gpt2_engine.runtime.sequences import Extension, Sequence, Sequences
from models import random_ids


def engine_with(hf_tiny, tiny, windows):
    backend = tiny.client.backend
    blocks = windows * -(-tiny.config.n_positions // backend.block_size)
    return Engine.from_module(hf_tiny, device="cpu", cache_memory=blocks * backend.block_bytes)


def extend(sequences, oracle, pairs):
    """Extends each past by its ids, and checks the logits."""
    batch = [
        Extension(past, ids, list(range(len(past), len(past) + len(ids))), np.empty((len(ids), 131), "f4"))
        for past, ids in pairs
    ]
    grown = sequences.extend(batch, Want.LOGITS, keep=True)
    for (past, ids), extension in zip(pairs, batch, strict=True):
        np.testing.assert_array_equal(extension.out, oracle.logits(past.inputs + ids).numpy()[len(past) :])
    return grown


def reserved(engine):
    loop, answer = engine.client.loop, queue.SimpleQueue()
    loop.post(lambda: answer.put(loop.stepper.blocks.reserved))
    return answer.get(timeout=30)


def count_rows(engine, monkeypatch):
    rows, step = [], engine.client.backend.step

    def counted(spans, **keywords):
        rows.extend(len(span.tokens) for span in spans)
        return step(spans, **keywords)

    monkeypatch.setattr(engine.client.backend, "step", counted)
    return rows


@given(st.sampled_from([1, 2, 3, 20]), st.data())
def test_any_tree_of_sequences_in_any_cache(hf_tiny, tiny, windows, data):
    with engine_with(hf_tiny, tiny, windows) as engine:
        sequences, known = Sequences(engine.client), [Sequence()]
        for _ in range(6):
            pairs = []
            for index in data.draw(st.lists(st.integers(0, len(known) - 1), min_size=1, max_size=5)):
                length = min(len(known[index]), data.draw(st.sampled_from([60, 60, 33, 32, 5])))
                ids = random_ids(
                    data.draw(st.sampled_from([1, 1, 17, 32])), seed=data.draw(st.integers(0, 2))
                )
                pairs.append((known[index].prefix(length), ids))
            known = [*extend(sequences, tiny, pairs), *known][:8]
        assert engine.logits(random_ids(96)).equal(tiny.logits(random_ids(96)))
        del known, pairs
        assert reserved(engine) == 0


def test_branches_compute_only_their_new_tokens(hf_tiny, tiny, monkeypatch):
    with engine_with(hf_tiny, tiny, 20) as engine:
        sequences = Sequences(engine.client)
        (trunk,) = extend(sequences, tiny, [(Sequence(), random_ids(45))])
        rows = count_rows(engine, monkeypatch)
        beams = extend(sequences, tiny, [(trunk, [token]) for token in range(4)])
        extend(sequences, tiny, [(beams[2], [1]), (beams[2], [2]), (trunk.prefix(20), [3])])
        assert rows == [1] * 7


def test_an_interrupted_call_leaves_the_past_usable(hf_tiny, tiny, monkeypatch):
    with engine_with(hf_tiny, tiny, 20) as engine:
        sequences, run = Sequences(engine.client), engine.client.run
        (past,) = extend(sequences, tiny, [(Sequence(), random_ids(20))])

        def interrupted(requests):
            yield next(run(requests))
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine.client, "run", interrupted)
            extend(sequences, tiny, [(past, random_ids(40, seed=seed)) for seed in range(9)])
        extend(sequences, tiny, [(past, [5, 6])])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_continues_its_parents_sequence(hf_tiny, tiny):
    with engine_with(hf_tiny, tiny, 4) as engine:
        sequences = Sequences(engine.client)
        (past,) = extend(sequences, tiny, [(Sequence(), random_ids(40))])
        arguments = sequences, tiny, [(Sequence(), random_ids(50, seed=1)), (past, [1, 2])]
        child = multiprocessing.get_context("fork").Process(target=extend, args=arguments, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        extend(sequences, tiny, [(past, [3])])


def test_idle_sequences_give_way_to_generation(hf_tiny, tiny):
    with engine_with(hf_tiny, tiny, 3) as engine:
        sequences = Sequences(engine.client)
        kept = extend(sequences, tiny, [(Sequence(), random_ids(90, seed=seed)) for seed in range(2)])
        assert reserved(engine) > 0
        sequences.make_room([96] * 3)
        assert reserved(engine) == 0
        extend(sequences, tiny, [(past, [1]) for past in kept])
