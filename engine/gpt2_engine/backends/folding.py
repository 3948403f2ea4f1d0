"""Rewrites a layer into an equal one whose weights and inputs round better."""

from dataclasses import dataclass

import numpy as np

from gpt2_engine.weights import Dense, Floats, Matrix


@dataclass(frozen=True)
class Calibration:
    """Per input of a layer: its mean, and the divisor that evens out its spread and its weights' size."""

    mean: Floats
    divisor: Floats

    @classmethod
    def from_statistics(cls, mean: Floats, deviation: Floats, weight_norm: Floats) -> "Calibration":
        def floored(sizes: Floats) -> Floats:  # an input that was quiet in the sample may not stay so
            return sizes.clip(min=sizes.mean() / 8 + 1e-12)

        return cls(mean, np.sqrt(floored(deviation) / floored(weight_norm)))


def mean_column(matrix: Matrix) -> Floats:
    """Softmax ignores what all columns of the output head share, and that is most of their size."""
    total = sum(np.einsum("kn->k", matrix.read(*band)) for band in matrix.bands())
    return np.asarray(total / matrix.columns, np.float32)


class Folding:
    """Moves a layer's gain and shift into its matrix and bias.

    With a calibration, inputs become `(x - mean) / divisor`. With a centre, that column leaves the matrix,
    and its product with the input comes back as the level.
    """

    def __init__(
        self, dense: Dense, calibration: Calibration | None = None, centre: Floats | None = None
    ) -> None:
        ones = np.ones_like(dense.gain)
        mean, divisor = (calibration.mean, calibration.divisor) if calibration else (0 * ones, ones)
        self.gain = ones / divisor
        self.shift = -mean / divisor
        self.level = dense.level
        self._bias = dense.bias
        self._centre = centre
        self._factor = (dense.gain * divisor)[:, None]
        self._constant_input = dense.shift + mean * dense.gain
        if centre is not None:
            self.level = dense.gain * centre + (0 if dense.level is None else dense.level)
            self._bias = dense.bias + (dense.shift * centre).sum()

    def columns(self, first: int, weights: Floats) -> tuple[Floats, Floats]:
        """The folded weights and bias for the matrix's columns from `first` on."""
        if self._centre is not None:
            weights = weights - self._centre[:, None]
        # einsum, as BLAS may order its sums by the number of threads.
        bias = self._bias[first : first + weights.shape[1]] + np.einsum(
            "k,kn->n", self._constant_input, weights
        )
        return weights * self._factor, bias
