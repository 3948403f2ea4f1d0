"""What plain torch can do on a GPU: a static cache, with the step and the choice under torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpt2_engine.workloads import Workload


class Compiled:
    """Runs the modules of a transformers GPT-2. Decoding overwrites the prompts' right padding."""

    def __init__(self, model: Any, compiler: str = "inductor") -> None:
        self._model = model
        mode = "reduce-overhead" if compiler == "inductor" else None
        torch.compiler.reset()  # or earlier models would count against the limit on recompiling
        self._compiled = torch.compile(self._step, backend=compiler, mode=mode, fullgraph=True, dynamic=False)
        self._caches: dict[tuple[int, int], list[Tensor]] = {}

    @torch.no_grad()
    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        torch.manual_seed(seed)
        device, longest = self._model.device, max(map(len, workload.prompts))
        ids = torch.tensor(
            [prompt + [0] * (longest - len(prompt)) for prompt in workload.prompts], device=device
        )
        lengths = torch.tensor([[len(prompt)] for prompt in workload.prompts], device=device)
        cache = self._cache(len(ids), -(-(longest + workload.new_tokens) // 16) * 16)
        # Each shape takes a long compile, so prefill gets one only where it is all that is measured.
        prefill = self._compiled if workload.new_tokens == 1 else self._step
        torch.compiler.cudagraph_mark_step_begin()
        tokens = [prefill(ids, lengths - 1, cache, workload.top_k, True).clone()]
        for step in range(workload.new_tokens - 1):
            torch.compiler.cudagraph_mark_step_begin()
            tokens.append(self._compiled(tokens[-1], lengths + step, cache, workload.top_k, False).clone())
        return torch.cat(tokens, 1).tolist()

    def _cache(self, batch: int, length: int) -> list[Tensor]:
        """Keys, then values, for each layer. They hold what the workload needs, not the whole window."""
        if (batch, length) not in self._caches:
            config, like = self._model.config, self._model.lm_head.weight
            shape = batch, config.n_head, length, config.n_embd // config.n_head
            self._caches[batch, length] = [like.new_zeros(shape) for _ in range(2 * config.n_layer)]
            for tensor in self._caches[batch, length]:
                torch._dynamo.mark_static_address(tensor)  # or writing to it would rule out CUDA graphs
        return self._caches[batch, length]

    def _step(
        self, ids: Tensor, last: Tensor, cache: list[Tensor], top_k: int | None, prefill: bool
    ) -> Tensor:
        """ids are [batch, time]; `last` is [batch, 1], the position whose successor is chosen."""
        body, batch = self._model.transformer, torch.arange(len(ids), device=ids.device)[:, None]
        slots = torch.arange(cache[0].shape[2], device=ids.device)
        positions = slots[None, : ids.shape[1]] if prefill else last
        x = body.wte(ids) + body.wpe(positions)
        for block, keys, values in zip(body.h, cache[::2], cache[1::2], strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).unflatten(2, (3, keys.shape[1], -1)).unbind(2)
            keys[batch, :, positions], values[batch, :, positions] = k, v
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            if prefill:
                attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                attended = functional.scaled_dot_product_attention(
                    q, keys, values, (slots <= last)[:, None, None]
                )
            x = x + block.attn.c_proj(attended.transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        logits: Tensor = self._model.lm_head(body.ln_f(x[batch, last] if prefill else x))[:, 0].float()
        if not top_k:
            return logits.argmax(1, keepdim=True)
        best, tokens = logits.topk(top_k)
        return tokens.gather(1, (best - torch.empty_like(best).exponential_().log()).argmax(1, keepdim=True))
