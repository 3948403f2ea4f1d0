"""The seam in plain torch: its readable specification, and the path for devices without kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gpt2_engine.backends.choice import answer
from gpt2_engine.backends.seam import Backend, Output, Span, Want
from gpt2_engine.weights import Dense, Weights
from gpt2_kernels.machine import usable_memory

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu": functional.relu,
}


class Linear:
    def __init__(self, dense: Dense, eps: float, device: torch.device) -> None:
        self.matrix, self.bias, self.gain, self.shift = (
            torch.tensor(array, device=device)
            for array in (dense.matrix.whole(), dense.bias, dense.gain, dense.shift)
        )
        self.eps = eps if dense.normalised else None

    def normalise(self, x: Tensor) -> Tensor:
        return (
            x if self.eps is None else functional.layer_norm(x, x.shape[1:], self.gain, self.shift, self.eps)
        )

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, self.normalise(x), self.matrix)


class TorchBackend(Backend):
    block_size = 32
    max_rows = 512
    max_batch = 64

    def __init__(self, weights: Weights, device: torch.device, cache_memory: int | None) -> None:
        config = self.config = weights.config
        self.description = f"torch on {device}"
        self.device = device
        self.body = [Linear(dense, config.eps, device) for dense in weights.body]
        self.head = Linear(weights.head, config.eps, device)
        tied = weights.embeddings is weights.head.matrix
        self.embeddings = (
            self.head.matrix if tied else torch.tensor(weights.embeddings.whole(), device=device)
        ).T
        self.positions = torch.tensor(weights.positions, device=device)
        self.weight_bytes = sum(linear.matrix.nbytes for linear in (*self.body, self.head))

        block = (config.n_layer, self.block_size, 2, config.n_head, config.head_size)
        self.block_bytes = 4 * torch.Size(block).numel()
        self.block_count = self.count_blocks(cache_memory, usable_memory() // 8)
        self.cache = torch.empty(self.block_count, *block, device=device)

    def copy_block(self, source: int, target: int) -> None:
        self.cache[target] = self.cache[source]

    @torch.no_grad()
    def step(self, spans: Sequence[Span], draft: bool = False) -> list[Output]:
        counts = [len(span.tokens) for span in spans]
        x = torch.cat([self._embed(span) for span in spans])  # [tokens, width]
        for layer in range(self.config.n_layer):
            qkv, attention_out, expand, contract = self.body[4 * layer : 4 * layer + 4]
            parts = zip(spans, qkv(x).split(counts), strict=True)
            x = x + attention_out(torch.cat([self._attend(layer, span, rows) for span, rows in parts]))
            x = x + contract(ACTIVATIONS[self.config.activation](expand(x)))
        return [self._output(span, rows) for span, rows in zip(spans, x.split(counts), strict=True)]

    def _embed(self, span: Span) -> Tensor:
        given = span.embeddings
        x = self.embeddings[span.tokens] if given is None else torch.tensor(given, device=self.device)
        return x + self.positions[list(span.position_ids())]

    def _attend(self, layer: int, span: Span, qkv: Tensor) -> Tensor:
        slots = torch.arange(span.start + len(qkv), device=self.device)
        blocks = torch.tensor(span.blocks, device=self.device)[slots // self.block_size]
        within, new = slots % self.block_size, slice(span.start, None)
        qkv = qkv.unflatten(1, (3, self.config.n_head, -1))  # [new, 3, head, head size]
        self.cache[blocks[new], layer, within[new]] = qkv[:, 1:]
        keys, values = self.cache[blocks, layer, within].unbind(1)  # [slots, head, head size]
        scores = torch.einsum("qhd,khd->hqk", qkv[:, 0], keys) * self.config.attention_scale(layer)
        weights = scores.masked_fill(slots > slots[new, None], -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    def _output(self, span: Span, x: Tensor) -> Output:
        x = x[len(x) - span.wanted :]
        rows = (self.head.normalise(x) if span.want is Want.HIDDEN else self.head(x)).cpu().numpy()
        if span.want is not Want.ANSWERS:
            return Output(rows=rows)
        return Output([answer(logits, query) for logits, query in zip(rows, span.queries, strict=True)])
