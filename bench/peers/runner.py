"""What the race asks of an engine."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2_engine.workloads import Workload

Logits = NDArray[np.float32]  # [tokens, vocab]

# Prompt lookup, for the peers that offer it: the longest n-gram to match, and how many tokens to draft.
LOOKUP_NGRAM, LOOKUP_TOKENS = 3, 10
PADDED_TOKENS = 320  # in a batch of texts to score: more pad more, and fewer read the weights more often


class Runner(Protocol):
    """A loaded model. Its constructor takes `(model, threads, **options)`.

    No call may reuse work from an earlier one: the race repeats its prompts in every round.
    """

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        """The new tokens of each prompt."""

    def score(self, texts: list[list[int]]) -> list[float]:
        """The summed log-probability of each text's tokens after the first."""

    def logits(self, ids: list[int]) -> Logits:
        """The logits at every position of one window, in the number formats that `generate` uses."""


def looks_up(workload: Workload) -> bool:
    """Whether prompt lookup pays: greedy GPT-2 repeats itself, and sampled text does not."""
    return workload.name == "greedy"


def score_padded(texts: list[list[int]], logprobs: Callable[[NDArray[np.int64]], Any]) -> list[float]:
    """Scores texts of like length together, padded on the right. `logprobs` maps [B, T] ids to [B, T - 1]."""
    order = sorted(range(len(texts)), key=lambda number: -len(texts[number]))
    totals = [0.0] * len(texts)
    while order:
        width = len(texts[order[0]])
        rows = max(1, PADDED_TOKENS // width)
        group, order = order[:rows], order[rows:]
        ids = np.array([texts[number] + [0] * (width - len(texts[number])) for number in group])
        for number, row in zip(group, logprobs(ids), strict=True):
            totals[number] = float(row[: len(texts[number]) - 1].sum())
    return totals
