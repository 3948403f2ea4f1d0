"""transformers in fp32. With eager attention it is also the oracle of fidelity."""

from typing import Any

import torch
import transformers

from bench.peers.runner import LOOKUP_NGRAM, LOOKUP_TOKENS, Logits, looks_up, score_padded
from gpt2_engine.workloads import Workload


def load(model: str, attention: str = "sdpa") -> Any:
    hub: Any = transformers
    hub.logging.set_verbosity_error()
    hub.logging.disable_progress_bar()
    return hub.GPT2LMHeadModel.from_pretrained(
        model, dtype=torch.float32, attn_implementation=attention
    ).eval()


class Transformers:
    def __init__(self, model: str, threads: int, attention: str = "sdpa") -> None:
        torch.set_num_threads(threads)
        self.model = load(model, attention)
        self.model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        torch.manual_seed(seed)
        width = max(map(len, workload.prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in workload.prompts])
        options: dict[str, Any] = {"max_new_tokens": workload.new_tokens, "do_sample": False}
        if workload.top_k:
            options |= {"do_sample": True, "top_k": workload.top_k}
        if looks_up(workload):
            options |= {"prompt_lookup_num_tokens": LOOKUP_TOKENS, "max_matching_ngram_size": LOOKUP_NGRAM}
        rows = self.model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
        return [row[width:].tolist() for row in rows]

    @torch.inference_mode()
    def score(self, texts: list[list[int]]) -> list[float]:
        def logprobs(array: Any) -> torch.Tensor:
            ids = torch.from_numpy(array)
            logits: torch.Tensor = self.model(ids[:, :-1], use_cache=False).logits
            return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

        return score_padded(texts, logprobs)

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Logits:
        logits: torch.Tensor = self.model(torch.tensor([ids]), use_cache=False).logits
        return logits[0].numpy()
