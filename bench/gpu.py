"""`python -m bench.gpu`: the GPU tests, then a race. It runs offline, on random weights at real shapes."""

import argparse
import copy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from bench.gpu_baseline import Compiled
from bench.peers.huggingface import Transformers
from bench.peers.ours import Ours
from gpt2_engine import Engine
from gpt2_engine.workloads import Workload, workloads
from gpt2_kernels.functions import causal_attention, gelu_mlp, plain_attention, plain_mlp

DTYPES = {"half": torch.float16, "fp32": torch.float32}
SMALL = {"n_embd": 768, "n_layer": 12, "n_head": 12}
XL = {"n_embd": 1600, "n_layer": 48, "n_head": 25}
LAST_START = 400  # seconds after which no measurement begins, so that even a compile ends inside 8 minutes


@dataclass(frozen=True)
class Entry:
    label: str
    call: Callable[[], object]
    tokens: int
    calls: int = 1  # between two looks at the clock


class OursOnGpu(Ours):
    def __init__(self, model: Any, **settings: Any) -> None:
        self.engine = Engine.from_module(model, prefix_cache=False, **settings)


class TransformersOnGpu(Transformers):
    def __init__(self, model: Any) -> None:
        self.model = model

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        with self.model.device:
            return super().generate(workload, seed)


def random_model(sizes: Mapping[str, int], device: torch.device) -> Any:
    hub: Any = transformers
    hub.logging.set_verbosity_error()
    torch.manual_seed(0)
    with device:
        return hub.GPT2LMHeadModel(hub.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)).eval()


def races(config: Any, batch_copies: int) -> list[Workload]:
    ids = torch.randint(config.vocab_size, (2048,), generator=torch.Generator().manual_seed(0)).tolist()
    table = workloads(ids, config.n_positions)
    # Each copy has other ids, so that no two prompts share a prefix.
    prompts = [
        [(token + number) % config.vocab_size for token in prompt]
        for number in range(batch_copies)
        for prompt in table["batch"].prompts
    ]
    return [table["sampled"], table["prefill"], replace(table["batch"], prompts=prompts)]


def function_entries(config: Any, device: torch.device) -> Iterator[Entry]:
    width, heads, length = config.n_embd, config.n_head, config.n_positions
    for precision, dtype in DTYPES.items():
        randn = partial(torch.randn, dtype=dtype, device=device)
        qkv = randn(3, 8, heads, length, width // heads)
        for name, attention in (("ours", causal_attention), ("torch", plain_attention)):
            yield Entry(
                f"attention 8x{length}, {precision}, {name}", partial(attention, *qkv), 8 * length, 20
            )
        weights = [randn(shape) / 32 for shape in ((4 * width, width), 4 * width, (width, 4 * width), width)]
        for rows in (1, 8 * length):
            x = randn(rows, width)
            for name, mlp in (("ours", gelu_mlp), ("torch", plain_mlp)):
                yield Entry(f"MLP of {rows} rows, {precision}, {name}", partial(mlp, x, *weights), rows, 20)


def entries(
    device: torch.device,
    small: Mapping[str, int] = SMALL,
    large: Mapping[str, int] = XL,
    batch_copies: int = 8,
    compiler: str = "inductor",
) -> Iterator[Entry]:
    """Quick ones first, since the last may not get their turn."""

    def run(label: str, runner: Any, loads: list[Workload]) -> Iterator[Entry]:
        for load in loads:
            name = f"{load.name} x{len(load.prompts)}, {label}"
            yield Entry(name, partial(runner.generate, load, seed=0), load.tokens)

    def ours(label: str, model: Any, precision: str, loads: list[Workload]) -> Iterator[Entry]:
        runner = OursOnGpu(model, device=device, precision=precision)
        with runner.engine:
            yield from run(f"{precision}, {label}", runner, loads)

    model = random_model(small, device)
    loads = races(model.config, batch_copies)
    copies = {precision: copy.deepcopy(model).to(dtype) for precision, dtype in DTYPES.items()}
    for precision, converted in copies.items():
        yield from ours("ours", model, precision, loads)
        yield from run(f"{precision}, transformers", TransformersOnGpu(converted), loads)
    yield from function_entries(model.config, device)
    yield from ours("ours at gpt2-xl's size", random_model(large, device), "half", loads[:1])
    for group in (loads[:2], loads[2:]):
        for precision, converted in copies.items():
            yield from run(f"{precision}, torch.compile", Compiled(converted, compiler), group)


def tokens_per_second(entry: Entry, synchronize: Callable[[], None], rounds: int) -> float:
    """The median, after three rounds that compile kernels and capture graphs."""
    seconds = []
    for _ in range(3 + rounds):
        synchronize()
        began = time.perf_counter()
        for _ in range(entry.calls):
            entry.call()
        synchronize()
        seconds.append(time.perf_counter() - began)
    return entry.tokens * entry.calls / median(seconds[3:])


def race(lineup: Iterator[Entry], synchronize: Callable[[], None], rounds: int, deadline: float) -> None:
    print(f"{'':<48}{'tokens/s':>14}")
    for entry in lineup:
        late = time.monotonic() > deadline
        result = "out of time" if late else f"{tokens_per_second(entry, synchronize, rounds):,.0f}"
        print(f"{entry.label:<48}{result:>14}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--only", choices=["tests", "race"], help="run one of the two parts")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("torch sees no NVIDIA GPU; without one, run `pytest tests/gpu`")
    deadline = time.monotonic() + LAST_START
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if only != "race":
        tests = [str(Path(__file__).parents[1] / "tests" / "gpu"), "-k", "cuda and not real_weights"]
        if failure := subprocess.call([sys.executable, "-m", "pytest", "-q", *tests]):
            return failure
    if only != "tests":
        race(entries(torch.device("cuda")), torch.cuda.synchronize, 5, deadline)
    return 0


if __name__ == "__main__":
    sys.exit(main())
