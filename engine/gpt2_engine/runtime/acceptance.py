"""How likely the model is to keep a token of its draft, learnt from the checks."""

import math
from collections.abc import Sequence

# Fitted to gpt2. Its int8 draft goes wrong mostly where two tokens are nearly level, and otherwise at the
# edge of a top-k.
USUAL_ERROR, LEAST_RISK = 0.035, 0.003  # in logits, and as a probability
FIRST_MEAN, FIRST_TRIALS = 0.995, 30  # hopeful, or there would never be any evidence
MEMORY = 0.97  # of the evidence, from one step to the next


def _usual_risk(lead: float) -> float:
    return math.exp(-lead / USUAL_ERROR) / 2 + LEAST_RISK


class Acceptance:
    def __init__(self) -> None:
        self._tried = self._missed = self._foreseen = 0.0

    @property
    def mean(self) -> float:
        return 1 - (self._missed + (1 - FIRST_MEAN) * FIRST_TRIALS) / (self._tried + FIRST_TRIALS)

    def __call__(self, lead: float) -> float:
        """For a token that the draft chose with this lead over the runner-up."""
        return max(1 - _usual_risk(lead) * (self._missed + 1) / (self._foreseen + 1), 0)

    def observe(self, leads: Sequence[float], kept: int) -> None:
        """The first `kept` tokens of a draft were right. The check says nothing of those after a miss."""
        tried = leads[: kept + 1]
        self._tried += len(tried)
        self._missed += len(tried) - kept
        self._foreseen += sum(map(_usual_risk, tried))

    def age(self) -> None:
        self._tried *= MEMORY
        self._missed *= MEMORY
        self._foreseen *= MEMORY
