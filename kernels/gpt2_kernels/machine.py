"""What this process may use of the machine: cores, memory and instruction sets."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpt2_kernels import _cpu

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def instruction_set() -> str:
    """The fastest build of the kernels that runs here, unless GPT2_ENGINE_ISA names another."""
    available = _cpu.instruction_sets()
    name = os.environ.get("GPT2_ENGINE_ISA", "").lower() or available[0]
    if name not in available:
        raise ValueError(
            f"GPT2_ENGINE_ISA={name!r} does not run on this CPU: use one of {', '.join(available)}"
        )
    return name


def usable_cores() -> int:
    """The cores in this process's affinity mask, or fewer under a cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """Physical memory in bytes, or less under a cgroup limit."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit[0] for limit in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for each enclosing cgroup that sets them. Version 2 has no controller name."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    texts = [(CGROUPS / controller / group / file).read_text() for file in files]
                    numbers = [int(word) for text in texts for word in text.split()]
                    if numbers and numbers[0] > 0:
                        yield numbers
