"""This engine, on the CPU."""

from typing import Any

from bench.peers.runner import Logits
from gpt2_engine import Engine
from gpt2_engine.workloads import Workload


class Ours:
    def __init__(self, model: str, threads: int, **options: Any) -> None:
        self.engine = Engine.from_pretrained(
            model, device="cpu", threads=threads, prefix_cache=False, **options
        )

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        results: Any = self.engine.generate(
            workload.prompts,
            max_new_tokens=workload.new_tokens,
            top_k=workload.top_k,
            seed=seed,
            ignore_eos=True,
        )
        return [list(result.token_ids) for result in results]

    def score(self, texts: list[list[int]]) -> list[float]:
        return [score.total for score in self.engine.score(texts)]

    def logits(self, ids: list[int]) -> Logits:
        logits: Logits = self.engine.logits(ids).numpy()
        return logits
