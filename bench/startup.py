"""Whole-process time and peak memory, beside transformers: `python -m bench.startup`."""

import os
import subprocess
import sys
import time
from statistics import median

from bench.report import table

ROUNDS = 7
PROMPT = "Hello, my name is"
TRANSFORMERS = f"""
from transformers import AutoTokenizer, GPT2LMHeadModel
tokenizer, model = AutoTokenizer.from_pretrained("gpt2"), GPT2LMHeadModel.from_pretrained("gpt2")
print(tokenizer.decode(model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=20)[0]))
"""
GENERATE = ["-m", "gpt2_engine", "generate", PROMPT, "--device", "cpu", "--max-new-tokens"]
SAMPLED = [*GENERATE, "160", "--top-k", "40", "--ignore-eos", "--precision"]
COMMANDS = {
    "transformers, 20 tokens": ["-c", TRANSFORMERS],
    "generate, 20 tokens": [*GENERATE, "20"],
    **{
        f"generate, 160 sampled, {precision}": [*SAMPLED, precision] for precision in ("fp32", "half", "int8")
    },
}


def measure(arguments: list[str]) -> tuple[float, float]:
    """Seconds and MiB. Offline, so that neither side waits for the hub."""
    began, environment = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "1"}
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet, env=environment)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit("a command failed; run `gpt2-engine generate Hi` once, so that gpt2 is cached")
    return time.perf_counter() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    rounds = [[measure(command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    rows = [
        [
            name,
            f"{median(figures[at][0] for figures in rounds):.2f}",
            f"{median(figures[at][0] / figures[0][0] for figures in rounds):.2f}",
            f"{max(figures[at][1] for figures in rounds):.0f}",
        ]
        for at, name in enumerate(COMMANDS)
    ]
    print(table(["process", "seconds", "share of transformers", "peak MiB"], rows, text_columns=1))


if __name__ == "__main__":
    main()
