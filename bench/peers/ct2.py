"""CTranslate2. One fp32 conversion serves both rows: it quantizes while loading."""

import json
import sys
from pathlib import Path

import ctranslate2
import numpy as np

from bench.cache import cached, run_tool
from bench.peers.runner import PADDED_TOKENS, Logits
from gpt2_engine.workloads import Workload


class CTranslate2:
    def __init__(self, model: str, threads: int, compute_type: str) -> None:
        def convert(folder: Path) -> None:
            converter = "ctranslate2.converters.transformers"
            run_tool(sys.executable, "-m", converter, "--model", model, "--output_dir", folder)

        folder = cached(model, "ctranslate2", convert)
        self.vocabulary: list[str] = json.loads((folder / "vocabulary.json").read_text(encoding="utf-8"))
        self.generator = ctranslate2.Generator(str(folder), compute_type=compute_type, intra_threads=threads)

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        ctranslate2.set_random_seed(seed)
        results = self.generator.generate_batch(
            [[self.vocabulary[token] for token in prompt] for prompt in workload.prompts],
            max_length=workload.new_tokens,
            sampling_topk=workload.top_k or 1,
            end_token=[],
            include_prompt_in_result=False,  # otherwise the prompt is fed one token at a time
        )
        return [result.sequences_ids[0] for result in results]

    def score(self, texts: list[list[int]]) -> list[float]:
        spelt = [[self.vocabulary[token] for token in text] for text in texts]
        results = self.generator.score_batch(spelt, max_batch_size=PADDED_TOKENS, batch_type="tokens")
        return [sum(result.log_probs) for result in results]

    def logits(self, ids: list[int]) -> Logits:
        return np.array(self.generator.forward_batch([ids]), dtype=np.float32).reshape(len(ids), -1)
