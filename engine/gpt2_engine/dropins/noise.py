"""The noise that `torch.multinomial` would draw, served to rows that advance at their own pace.

For one sample, multinomial takes the argmax of probabilities over exponential variates. It draws them for
the whole batch, step after step, for finished rows too, so each variate has a fixed place in the stream.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt2_engine.weights import Floats

# A generator's state is 5 kB. One is kept for good in this many rows: fewer would mean longer replays.
ROWS_PER_LANDMARK = 32
RECENT_STATES = 4096
RECENT_ROWS = 128  # of finished noise, which a draft and its check both ask for

_borrowers: dict[tuple[int, Any], object] = {}  # process-wide, as torch's default generators are


def _exponential(uniform: Tensor) -> Floats:
    """Overwrites its argument."""
    values = uniform.numpy()
    np.log1p(np.negative(values, out=values), out=values)
    variates: Floats = np.negative(values, dtype=np.float32)
    return variates


@cache
def draws_by_inversion() -> bool:
    """Whether torch's CPU exponential is -log1p(-u) of a float64 uniform, which NumPy computes sooner."""
    theirs, ours = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    expected = torch.empty(2, 500, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    uniform = torch.empty(500, dtype=torch.float64, device="cpu")
    rows = [_exponential(uniform.uniform_(generator=ours)) for _ in expected]
    return np.allclose(rows, expected.numpy(), 1e-6, 0) and torch.equal(theirs.get_state(), ours.get_state())


class Noise:
    """Reads a generator's stream in any order, by replaying it from saved states.

    The stream is cut into draws: one row each where that is exact, or else the whole batch.
    """

    def __init__(self, state: Tensor, device: torch.device, rows: int, vocab: int) -> None:
        self._generator = torch.Generator(device)
        self._inverts = device.type == "cpu" and draws_by_inversion()
        self._rows, self._rows_per_draw = rows, 1 if self._inverts else rows
        dtype = torch.float64 if self._inverts else torch.float32
        with torch.inference_mode(False):  # the loop's thread writes to it
            self._scratch = torch.empty(self._rows_per_draw, vocab, dtype=dtype, device=device)
        self._landmarks = {0: state}  # like the next, the state before each draw
        self._recent_states: OrderedDict[int, Tensor] = OrderedDict()
        self._recent_noise: OrderedDict[int, Floats] = OrderedDict()

    def of_row(self, row: int) -> Callable[[int], Floats]:
        return partial(self.gumbel, row)

    def gumbel(self, row: int, step: int) -> Floats:
        draw, within = divmod(step * self._rows + row, self._rows_per_draw)
        if draw not in self._recent_noise:
            self._replay(draw, draw + 1)
            values = _exponential(self._scratch) if self._inverts else self._scratch.cpu().numpy()
            self._recent_noise[draw] = -np.log(np.maximum(values, np.finfo(np.float32).tiny))
            if len(self._recent_noise) > max(2, RECENT_ROWS // self._rows_per_draw):
                self._recent_noise.popitem(last=False)
        noise: Floats = self._recent_noise[draw][within]
        return noise

    def state_after(self, steps: int) -> Tensor:
        draws = steps * self._rows // self._rows_per_draw
        self._replay(draws, draws)
        return self._generator.get_state()

    def _replay(self, latest_start: int, end: int) -> None:
        """Runs the generator up to draw `end`. The scratch is left with the draw before it."""
        start = latest_start
        while (state := self._landmarks.get(start, self._recent_states.get(start))) is None:
            start -= 1
        self._generator.set_state(state)
        fill = self._scratch.uniform_ if self._inverts else self._scratch.exponential_
        for draw in range(start + 1, end + 1):
            fill(generator=self._generator)
            if draw % ROWS_PER_LANDMARK == 0:
                self._landmarks[draw] = self._generator.get_state()
            elif end - draw < 2 * ROWS_PER_LANDMARK:
                self._recent_states[draw] = self._generator.get_state()
                if len(self._recent_states) > RECENT_STATES:
                    self._recent_states.popitem(last=False)


class Source:
    """The caller's generator, or the default one of a device."""

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        if generator is not None and generator.device.type != device.type:
            raise ValueError(
                f"the generator is on {generator.device} and the ids are on {device}; put them on one device"
            )
        self.device = device
        self._generator = torch.default_generator if generator is None and device.type == "cpu" else generator

    def get_state(self) -> Tensor:
        if self._generator is not None:
            return self._generator.get_state()
        state: Tensor = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor) -> None:
        if self._generator is not None:
            self._generator.set_state(state)
        else:
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Tells whether no other call is replaying this generator. Two would sample the very same noise."""
        key = os.getpid(), self.device if self._generator is None else id(self._generator)
        try:
            yield _borrowers.setdefault(key, self) is self
        finally:
            if _borrowers.get(key) is self:
                del _borrowers[key]
