"""GPT-2 as a chain of Triton kernels. All its memory is allocated once, so that a graph can replay it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpt2_engine.backends.folding import Folding, mean_column
from gpt2_engine.weights import Dense, Floats, Weights
from gpt2_kernels.gpu.attention import Decoder, Paging, attend
from gpt2_kernels.gpu.launch import Launcher, ceil_div
from gpt2_kernels.gpu.linear import Layer, linear
from gpt2_kernels.gpu.rows import embed, standardise

MAX_ROWS = 4096
HEAD_ROWS = 512  # of logits at once: 103 MB with GPT-2's vocabulary


class Model:
    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device, launch: Launcher) -> None:
        config = self.config = weights.config
        self.launch = launch
        self._dtype, self._device = dtype, device
        self._body = [self._fold(dense, Folding(dense)) for dense in weights.body]
        folding = Folding(weights.head, centre=mean_column(weights.head.matrix))
        assert folding.level is not None
        self._head = self._fold(weights.head, folding)._replace(eps=None)
        self._level = self._upload(folding.level)
        self._gain, self._shift = self._upload(weights.head.gain), self._upload(weights.head.shift)
        self._tables = self._upload(weights.embeddings.whole().T), self._upload(weights.positions)
        self.weight_bytes = sum(layer.weight.nbytes for layer in (*self._body, self._head))

        zeros = partial(torch.zeros, device=device)
        self.residual = zeros(MAX_ROWS, config.n_embd, dtype=torch.float32)
        self._narrow = zeros(3, MAX_ROWS, config.n_embd, dtype=dtype)  # standardised, queries, attended
        self._expanded = zeros(MAX_ROWS, config.n_inner, dtype=dtype)
        self._places = zeros(MAX_ROWS, dtype=torch.int64)
        self._levels = zeros(HEAD_ROWS, dtype=torch.float32)
        aligned = 16 * ceil_div(config.vocab_size, 16)
        self._logits = zeros(HEAD_ROWS, aligned, dtype=torch.float32)[:, : config.vocab_size]
        self._decoder = Decoder(config.n_head, config.head_size, device)

    def forward(self, paging: Paging, cache: Tensor) -> Tensor:
        """Leaves the last layer's output in `residual`. Without tiles, each row is its own sequence.

        The cache is [layers, places, 2, width].
        """
        launch, config, count = self.launch, self.config, len(paging.rows)
        x, expanded = self.residual[:count], self._expanded[:count]
        scratch, queries, attended = self._narrow[:, :count]
        embed(launch, paging.rows, paging.blocks, self._tables, x, self._places)
        for number, pages in enumerate(cache):
            qkv, attention_out, expand, contract = self._body[4 * number : 4 * number + 4]
            linear(launch, x, qkv, queries, "qkv", self._places, pages, scratch)
            scale = config.attention_scale(number)
            if len(paging.tiles):
                q, k, v, out = map(self._by_head, (queries, pages[:, 0], pages[:, 1], attended))
                attend(launch, q, k, v, out, scale, paging)
            else:
                self._decoder(launch, queries, pages, attended, scale, paging)
            linear(launch, attended, attention_out, x, "residual")
            linear(launch, x, expand, expanded, config.activation, scratch=scratch)
            linear(launch, expanded, contract, x, "residual")
        return x

    def logits(self, x: Tensor) -> Tensor:
        """For at most HEAD_ROWS rows of the residual stream. The next call overwrites them."""
        scratch, logits = self._narrow[0, : len(x)], self._logits[: len(x)]
        standardise(self.launch, x, scratch, self.config.eps, self._level, self._levels)
        linear(self.launch, scratch, self._head, logits, "level", self._levels)
        return logits

    def hidden_states(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        standardise(self.launch, x, out, self.config.eps)
        return torch.addcmul(self._shift, out, self._gain)

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.view(1, len(rows), self.config.n_head, -1).transpose(1, 2)

    def _upload(self, array: Floats) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device=self._device)

    def _fold(self, dense: Dense, folding: Folding) -> Layer:
        matrix = dense.matrix
        weight = torch.empty(matrix.columns, matrix.depth, dtype=self._dtype, device=self._device)
        biases = []
        for first, count in matrix.bands():
            band, bias = folding.columns(first, matrix.read(first, count))
            weight[first : first + count] = torch.from_numpy(band).to(self._device).T
            biases.append(bias)
        return Layer(
            weight, self._upload(np.concatenate(biases)), self.config.eps if dense.normalised else None
        )
