"""The public functions on the Triton kernels. gpt2_kernels.functions has checked the arguments."""

import torch
from torch import Tensor

from gpt2_kernels.gpu.attention import MAX_HEAD_SIZE as MAX_HEAD_SIZE
from gpt2_kernels.gpu.attention import attend
from gpt2_kernels.gpu.launch import Launcher
from gpt2_kernels.gpu.linear import Layer, linear

LAUNCH = Launcher(overlap=False)  # the caller's last kernel may still be writing the weights


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.stride(3) != 1:
        q = q.contiguous()
    if k.stride(3) != 1 or k.stride() != v.stride():
        k, v = k.contiguous(), v.contiguous()
    out = q.new_empty(q.shape)
    with torch.cuda.device_of(q):
        attend(LAUNCH, q, k, v, out, q.shape[3] ** -0.5)
    return out


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    rows = x.reshape(-1, len(b2)).contiguous()
    expanded, out = x.new_empty(len(rows), len(b1)), x.new_empty(x.shape)
    with torch.cuda.device_of(x):
        linear(LAUNCH, rows, Layer(w1.contiguous(), b1.contiguous()), expanded, "gelu_tanh")
        linear(LAUNCH, expanded, Layer(w2.contiguous(), b2.contiguous()), out.view(rows.shape))
    return out
