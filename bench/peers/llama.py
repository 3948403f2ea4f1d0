"""llama.cpp through its C API, with its own samplers. A batch is one sequence per prompt.

Every row keeps the default f16 cache: with F32 weights an f32 one is slower, and llama.cpp is then still
about 2e-7 in KL from the model.
"""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as api
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from bench.cache import cached, run_tool
from bench.peers.runner import LOOKUP_NGRAM, LOOKUP_TOKENS, Logits, looks_up
from gpt2_engine.workloads import Workload

_BATCH_TOKENS = 2048  # the most that one `llama_decode` takes; llama.cpp's default


def converted(model: str, weights: str) -> Path:
    def convert(path: Path) -> None:
        run_tool(sys.executable, "-m", "bench.peers.gguf_file", model, weights, path)

    return cached(model, f"{weights}.gguf", convert)


class LlamaCpp:
    def __init__(self, model: str, threads: int, weights: str) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        path = converted(model, weights)
        self.model: Any = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.threads = threads
        self.batch: Any = api.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self.contexts: dict[tuple[int, int], Any] = {}

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        context = self._empty_context(
            len(workload.prompts), max(map(len, workload.prompts)) + workload.new_tokens
        )
        sampler = _sampler(workload.top_k, seed)
        loop = self._generate_with_lookup if looks_up(workload) else self._generate_in_step
        made = loop(context, sampler, workload)
        api.llama_sampler_free(sampler)
        return made

    def score(self, texts: list[list[int]]) -> list[float]:
        totals = []
        together = max(1, _BATCH_TOKENS // 4 // max(map(len, texts)))
        for first in range(0, len(texts), together):
            group = texts[first : first + together]
            rows = iter(self._every_row([text[:-1] for text in group], together))
            for text in group:
                totals.append(sum(_logprob(next(rows), token) for token in text[1:]))
        return totals

    def logits(self, ids: list[int]) -> Logits:
        return self._every_row([ids], 1).copy()

    def _every_row(self, texts: list[list[int]], sequences: int) -> Logits:
        """A view of the context's own logits."""
        context = self._empty_context(sequences, max(map(len, texts)))
        self._decode(context, texts, [0] * len(texts), every_row=True)
        vocab: Any = api.llama_model_get_vocab(self.model)
        shape = (sum(map(len, texts)), api.llama_vocab_n_tokens(vocab))
        return np.ctypeslib.as_array(api.llama_get_logits(context), shape)

    def _generate_in_step(self, context: Any, sampler: Any, workload: Workload) -> list[list[int]]:
        made: list[list[int]] = [[] for _ in workload.prompts]
        starts, pending = [0] * len(made), workload.prompts
        for _ in range(workload.new_tokens):
            for tokens, row in zip(made, self._decode(context, pending, starts), strict=True):
                tokens.append(api.llama_sampler_sample(sampler, context, row))
            starts = [start + len(fed) for start, fed in zip(starts, pending, strict=True)]
            pending = [tokens[-1:] for tokens in made]
        return made

    def _generate_with_lookup(self, context: Any, sampler: Any, workload: Workload) -> list[list[int]]:
        """The C API leaves speculation to its caller; the drafter is llama-cpp-python's."""
        drafter = LlamaPromptLookupDecoding(LOOKUP_NGRAM, LOOKUP_TOKENS)
        (prompt,) = workload.prompts
        memory: Any = api.llama_get_memory(context)
        (row,) = self._decode(context, [prompt], [0])
        known = [*prompt, api.llama_sampler_sample(sampler, context, row)]  # all cached but the last
        while (left := len(prompt) + workload.new_tokens - len(known)) > 0:
            draft = drafter(np.array(known, dtype=np.intc)).tolist()[: left - 1]
            self._decode(context, [[known[-1], *draft]], [len(known) - 1], every_row=True)
            for row, guess in enumerate([*draft, None]):
                known.append(api.llama_sampler_sample(sampler, context, row))
                if known[-1] != guess:
                    break
            api.llama_memory_seq_rm(memory, 0, len(known) - 1, -1)
        return [known[len(prompt) :]]

    def _empty_context(self, sequences: int, length: int) -> Any:
        length = -(-length // 256) * 256  # llama.cpp's own padding; a short warm-up then shares the context
        key = (sequences, length)
        if key not in self.contexts:
            params = api.llama_context_default_params()
            params.n_ctx, params.n_seq_max, params.n_batch = sequences * length, sequences, _BATCH_TOKENS
            params.n_threads = params.n_threads_batch = self.threads
            params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
            params.kv_unified = True  # lets ragged prompts share a step
            self.contexts[key] = api.llama_init_from_model(self.model, params)
        memory: Any = api.llama_get_memory(self.contexts[key])
        api.llama_memory_clear(memory, False)
        return self.contexts[key]

    def _decode(
        self, context: Any, pending: Sequence[list[int]], starts: Sequence[int], every_row: bool = False
    ) -> list[int]:
        """Feed each sequence its pending tokens from its start position; return each one's last row."""
        if sum(map(len, pending)) > _BATCH_TOKENS:
            raise ValueError(f"a llama.cpp batch holds {_BATCH_TOKENS} tokens")
        batch, row, last_rows = self.batch, 0, []
        for sequence, (tokens, start) in enumerate(zip(pending, starts, strict=True)):
            for position, token in enumerate(tokens, start):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, every_row
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return last_rows


def _sampler(top_k: int | None, seed: int) -> Any:
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    if top_k is None:
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_greedy())
    else:
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_k(top_k))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(seed))
    return chain


def _logprob(logits: Logits, token: int) -> float:
    below = logits - logits.max()
    return float(below[token] - np.log(np.exp(below).sum()))
