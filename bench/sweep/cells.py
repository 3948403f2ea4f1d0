"""What the sweep times: a subset of the combinations in which every feature meets every interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from gpt2_engine.backends.seam import Precision

TOP_K = {"top_k": 40}
# The engine's options for each feature. The last two generate nothing.
FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k 950": {"top_k": 950},
    "top-p": {"top_p": 0.9},
    "penalties": TOP_K | {"repetition_penalty": 1.3},
    "n=8": TOP_K | {"n": 8},
    "logprobs": TOP_K | {"logprobs": 5},
    "stop strings": TOP_K | {"stop": ["zebra crossing", "\n\n\n\n\n\n\n\nQ"]},
    "shared prefix": TOP_K,
    "overflow": TOP_K,
    "scoring": {},
    "classifying": {},
}
OFFERED = {
    "python": FEATURES.keys() - {"classifying"},
    "cli": FEATURES.keys() - {"classifying"},
    "reference": {"greedy", "top-k 950", "shared prefix", "overflow", "scoring", "classifying"},
    "hf": FEATURES.keys() - {"overflow"},
    "http": FEATURES.keys() - {"overflow", "classifying"},
}
# (model, prompt tokens, prompts). Their number is coprime with those of the interfaces and the precisions.
SHAPES = [
    ("gpt2", 1, 1),
    ("distilgpt2", 4, 1000),
    ("gpt2-large", 32, 1),
    ("gpt2", 1000, 1),
    ("gpt2-medium", 16, 8),
    ("distilgpt2", 16, 100),
    ("distilgpt2", 200, 8),
]
PRECISIONS: list[Precision] = ["fp32", "half", "int8"]


@dataclass(frozen=True)
class Cell:
    feature: str
    interface: str
    model: str
    precision: Precision
    length: int
    batch: int

    @property
    def new_tokens(self) -> int:
        return 3 if self.batch >= 100 or self.feature == "overflow" else 16

    def prompts(self, ids: list[int]) -> list[list[int]]:
        shared = self.length - 2 if self.feature == "shared prefix" else 0
        starts = (1000 + 7 * row % 300 + row // 300 for row in range(self.batch))
        return [ids[:shared] + ids[start : start + self.length - shared] for start in starts]


def cells() -> Iterator[Cell]:
    shapes, precisions = cycle(SHAPES), cycle(PRECISIONS)
    for feature in FEATURES:
        for interface in (name for name, offered in OFFERED.items() if feature in offered):
            model, length, batch = next(shapes)
            if feature == "overflow":
                model, length, batch = "distilgpt2", 1024, 1
            elif feature == "shared prefix":
                model, length, batch = "distilgpt2", 200, 8
            elif feature == "n=8":
                length, batch = min(length, 200), -(-batch // 8)
            elif feature == "scoring":
                length = max(length, 2)
            yield Cell(feature, interface, model, next(precisions), length, batch)
