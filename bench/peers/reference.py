"""The plain torch module, which runs the whole context again for every token."""

import torch

from bench.peers.runner import Logits
from gpt2_engine.reference import GPT2
from gpt2_engine.workloads import Workload


class Reference:
    def __init__(self, model: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.model, _ = GPT2.from_pretrained(model)

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        torch.manual_seed(seed)
        ids = self.model.generate(
            torch.tensor(workload.prompts),
            workload.new_tokens,
            temperature=0.0 if workload.top_k is None else 1.0,
            top_k=workload.top_k,
        )
        return [row[len(prompt) :].tolist() for prompt, row in zip(workload.prompts, ids, strict=True)]

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Logits:
        logits: torch.Tensor = self.model(torch.tensor([ids]))[0]
        return logits[0].numpy()
