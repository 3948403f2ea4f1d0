"""What a decoding step costs on this machine, learnt from the steps that run anyway."""

import math

SHARPNESS = 3  # how well reading weights and multiplying overlap: 1 is not at all, infinity is perfectly
FIRST_FREE_ROWS = 6  # the guess at where the two take equally long
LEARNING_RATE = 0.2
LARGEST_SURPRISE = 0.5  # in log units; a step that lost its core says little about the next


class StepCost:
    """Seconds for a step of so many rows: the time to read the weights or to multiply, whichever is longer."""

    def __init__(self, rows: int, seconds: float) -> None:
        self._read, self._per_row = 1.0, 1 / FIRST_FREE_ROWS
        self.scale(seconds / self(rows))

    def __call__(self, rows: int) -> float:
        return float((self._read**SHARPNESS + (rows * self._per_row) ** SHARPNESS) ** (1 / SHARPNESS))

    def scale(self, factor: float) -> None:
        self._read *= factor
        self._per_row *= factor

    def observe(self, rows: int, seconds: float) -> None:
        """Corrects each of the two times by its share in the prediction."""
        expected = self(rows)
        surprise = max(-2 * LARGEST_SURPRISE, min(LARGEST_SURPRISE, math.log(seconds / expected)))
        reading = (self._read / expected) ** SHARPNESS
        self._read *= math.exp(LEARNING_RATE * surprise * reading)
        self._per_row *= math.exp(LEARNING_RATE * surprise * (1 - reading))
