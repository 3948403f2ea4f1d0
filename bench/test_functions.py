"""`causal_attention` and `gelu_mlp` against torch on CPU tensors, at GPT-2's sizes, packing included."""

import pytest
import torch

from gpt2_kernels.functions import causal_attention, gelu_mlp, plain_attention, plain_mlp


@pytest.mark.parametrize("function", [causal_attention, plain_attention], ids=["ours", "torch"])
@pytest.mark.parametrize("batch, time", [(1, 1024), (8, 128)])
def test_causal_attention(benchmark, function, batch, time):
    benchmark.group = f"causal_attention {batch}x{time}"
    inputs = torch.randn(3, batch, 12, time, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(benchmark(function, *inputs), plain_attention(*inputs), atol=2e-5, rtol=0)


@pytest.mark.parametrize("function", [gelu_mlp, plain_mlp], ids=["ours", "torch"])
@pytest.mark.parametrize("rows", [1, 48, 1024])
def test_gelu_mlp(benchmark, function, rows):
    benchmark.group = f"gelu_mlp {rows} rows"
    torch.manual_seed(0)
    layers = torch.nn.Linear(768, 3072), torch.nn.Linear(3072, 768)
    inputs = torch.randn(rows, 768), *(tensor.detach() for layer in layers for tensor in layer.parameters())
    torch.testing.assert_close(benchmark(function, *inputs), plain_mlp(*inputs), atol=2e-5, rtol=0)
