"""The public functions on the C++ kernels, in fp32. gpt2_kernels.functions has checked the arguments."""

import os
import threading
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt2_kernels import _cpu
from gpt2_kernels.machine import instruction_set, usable_cores

MAX_HEAD_SIZE = _cpu.MAX_HEAD_SIZE
ROWS_TO_REPAY_PACKING = 48  # for fewer, torch's products are done before the weights would be packed


class _Workshop:
    """A runner and its memory, kept between calls: starting threads and touching new pages are slow."""

    def __init__(self, isa: str, width: int, inner: int, heads: int, threads: int) -> None:
        self.isa = isa
        self.runner = _cpu.Runner(isa, width, inner, heads, 1, min(threads, usable_cores()))
        self.lock = threading.Lock()
        self._memory = np.empty(0, np.uint8)

    def memory(self, size: int) -> NDArray[np.uint8]:
        if len(self._memory) < size:
            self._memory = _cpu.allocate(size)
        return self._memory[:size]


_workshop = lru_cache(maxsize=4)(_Workshop)
os.register_at_fork(after_in_child=_workshop.cache_clear)  # a lock may be held by a thread that is gone


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().numpy()


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, heads, time, size = q.shape
    shop = _workshop(instruction_set(), heads * size, 1, heads, torch.get_num_threads())
    # A call takes as many whole sequences as fit, or one piece of a longer one.
    group, piece = max(_cpu.MAX_ROWS // time, 1), min(time, _cpu.MAX_ROWS)
    each = -(-time // _cpu.BLOCK_SIZE)
    blocks = np.arange(min(group, batch) * each, dtype=np.int32)
    parts = [_floats(tensor).transpose(0, 2, 1, 3) for tensor in (q, k, v)]
    out = np.empty((batch, time, heads, size), np.float32)
    with shop.lock:
        cache = shop.memory(len(blocks) * shop.runner.block_bytes(1, False)).reshape(len(blocks), -1)
        for first in range(0, batch, group):
            for start in range(0, time, piece):
                cut = slice(first, first + group), slice(start, start + piece)
                sequences, count = out[cut].shape[:2]
                qkv = np.empty((sequences, count, 3, heads, size), np.float32)
                np.stack([part[cut] for part in parts], axis=2, out=qkv)
                spans = np.array([(count, start, 0, at * each) for at in range(sequences)], _cpu.SPAN)
                rows = qkv.reshape(sequences * count, -1)
                attended = shop.runner.attention(cache, False, spans, blocks, rows, size**-0.5)
                out[cut] = attended.reshape(out[cut].shape)
    return torch.from_numpy(out.transpose(0, 2, 1, 3)).to(q.dtype)


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    inner, width = w1.shape
    # The runner wants heads of a size that it supports, though the MLP has none.
    heads = next(n for n in range(1, width + 1) if width % n == 0 and width // n <= MAX_HEAD_SIZE)
    shop = _workshop(instruction_set(), width, inner, heads, torch.get_num_threads())
    sizes = [_cpu.matrix_bytes(shop.isa, _cpu.Format.f32, *weight.shape[::-1]) for weight in (w1, w2)]
    with shop.lock:
        memory = shop.memory(sum(sizes))
        expand = _pack(shop.isa, w1, b1, memory[: sizes[0]])
        contract = _pack(shop.isa, w2, b2, memory[sizes[0] :])
        rows = np.ascontiguousarray(_floats(x).reshape(-1, width))
        out = shop.runner.mlp(expand, _cpu.Activation.gelu_tanh, contract, rows)
    return torch.from_numpy(out.reshape(x.shape)).to(x.dtype)


def _pack(isa: str, weight: Tensor, bias: Tensor, memory: NDArray[np.uint8]) -> _cpu.Dense:
    """Packs on every call, since a write through `.data` or NumPy leaves no sign that a copy is stale."""
    columns, depth = weight.shape
    matrix = _cpu.Matrix(isa, _cpu.Format.f32, depth, columns, memory)
    matrix.write(0, _floats(weight).T)
    gain, shift = np.ones(depth, np.float32), np.zeros(depth, np.float32)
    return _cpu.Dense(matrix, gain, shift, np.ascontiguousarray(_floats(bias)))
