"""What a decoding step costs on this machine, learnt from the steps that run anyway."""

import math

SHARPNESS = 3  # how well reading weights and multiplying overlap: 1 is not at all, infinity is perfectly
FIRST_FREE_ROWS = 12  # the guess at how many rows take as long to multiply as the weights take to read

# Standard deviations, in log units.
FIRST_DOUBT = 0.6
NOISE = 0.08  # of one timing
READ_DRIFT, FREE_ROWS_DRIFT = 0.03, 0.015  # from one step to the next
LARGEST_DELAY = 0.25  # a step that lost its core says little about the next


class StepCost:
    """Seconds for a step of so many rows: the time to read the weights or to multiply, whichever is longer.

    A Kalman filter follows the logarithms of the reading time and of the number of free rows.
    """

    def __init__(self, rows: int, seconds: float) -> None:
        self._read, self._free_rows = 1.0, float(FIRST_FREE_ROWS)
        self._read = seconds / self(rows)
        self._covariance = FIRST_DOUBT**2, 0.0, FIRST_DOUBT**2  # read, both, free rows
        self.observe(rows, seconds)

    def __call__(self, rows: int) -> float:
        return float(self._read * (1 + (rows / self._free_rows) ** SHARPNESS) ** (1 / SHARPNESS))

    def discount(self, factor: float) -> None:
        self._read *= factor

    def observe(self, rows: int, seconds: float) -> None:
        expected = self(rows)
        slope = (self._read / expected) ** SHARPNESS - 1  # of the log cost, against the log of free rows
        read, both, free = self._covariance
        read, free = read + READ_DRIFT**2, free + FREE_ROWS_DRIFT**2 * (free < FIRST_DOUBT**2)
        with_read, with_free = read + slope * both, both + slope * free
        variance = with_read + slope * with_free + NOISE**2
        surprise = min(math.log(seconds / expected), LARGEST_DELAY + math.sqrt(variance))
        self._read *= math.exp(surprise * with_read / variance)
        self._free_rows = min(max(self._free_rows * math.exp(surprise * with_free / variance), 0.5), 100)
        self._covariance = (
            read - with_read**2 / variance,
            both - with_read * with_free / variance,
            free - with_free**2 / variance,
        )
