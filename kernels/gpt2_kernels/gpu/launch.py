# mypy: allow-untyped-decorators
"""How kernels start: plainly, overlapped with the kernel before, or under Triton's interpreter."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = bool(triton.knobs.runtime.interpret)
_INTERPRETER = threading.Lock()  # it patches triton.language while a kernel runs


def _count(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    start = start + tl.full((), 0, tl.int32)
    while start < stop:
        yield start
        start = start + step


# `range` with run-time bounds. Triton 3.6 cannot interpret those on NumPy 2.4, and `while` is not pipelined.
walk: Any = _count if INTERPRETED else tl.range


@dataclass(frozen=True)
class Launcher:
    """With `overlap` (Hopper's programmatic dependent launch), a kernel starts before the last one ends.

    It may then read weights ahead of `await_inputs`, so no kernel in flight may be writing those.
    """

    overlap: bool = False

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if INTERPRETED:
            with _INTERPRETER, np.errstate(all="ignore"):
                kernel[grid](*arguments, OVERLAP=False, **constants)
        else:
            kernel[grid](*arguments, **self.options(), **constants)

    def options(self) -> dict[str, bool]:
        return {"OVERLAP": self.overlap, "launch_pdl": self.overlap, "enable_fp_fusion": True}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every program calls this before it touches anything but weights, and outside any loop."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """For fp32, three TF32 products: a single one keeps only 10 bits of each input."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
