"""What the race asks of an engine."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2_engine.workloads import Workload

Logits = NDArray[np.float32]  # [tokens, vocab]

# Prompt lookup, for the peers that offer it: the longest n-gram to match, and how many tokens to draft.
LOOKUP_NGRAM, LOOKUP_TOKENS = 3, 10


class Runner(Protocol):
    """A loaded model. Its constructor takes `(model, threads, **options)`.

    No call may reuse work from an earlier one: the race repeats its prompts in every round.
    """

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        """The new tokens of each prompt."""

    def logits(self, ids: list[int]) -> Logits:
        """The logits at every position of one window, in the number formats that `generate` uses."""


def looks_up(workload: Workload) -> bool:
    """Whether prompt lookup pays: greedy GPT-2 repeats itself, and sampled text does not."""
    return workload.top_k is None and len(workload.prompts) == 1 and workload.new_tokens > 1
