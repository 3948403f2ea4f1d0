"""`causal_attention` and `gelu_mlp` against torch in float64: the C++ kernels first, then Triton's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpt2_kernels
from gpt2_kernels import _cpu, causal_attention, gelu_mlp, on_gpu
from gpt2_kernels.functions import plain_attention, plain_mlp

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
every_type = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def attention_inputs(batch, heads, time, size):
    """Views of one projection, as a model has them."""
    qkv = torch.randn(batch, time, 3, heads, size, generator=torch.Generator().manual_seed(time))
    return qkv.permute(2, 0, 3, 1, 4).unbind()


def mlp_inputs(rows, width, inner):
    torch.manual_seed(width)
    w1, w2 = torch.randn(inner, width) / width**0.5, torch.randn(inner, width).T / inner**0.5
    return torch.randn(*rows, width), w1, torch.randn(inner), w2, torch.randn(2 * width)[::2]


def check(fused, plain, inputs, dtype=torch.float32, device="cpu"):
    inputs = [tensor.to(device, dtype) for tensor in inputs]
    actual, expected = fused(*inputs), plain(*(tensor.double() for tensor in inputs))
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@every_type
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1),
        (3, 5, 37, 24),
        (2, 2, _cpu.MAX_ROWS + 70, 16),
        (7, 1, _cpu.MAX_ROWS // 3, 64),
        (0, 2, 3, 8),
    ],
)
def test_attention_on_the_cpu(shape, dtype):
    check(causal_attention, plain_attention, attention_inputs(*shape), dtype)


@every_type
@pytest.mark.parametrize(
    "shape",
    [
        ((), 1, 1),
        ((50,), 1, 1),
        ((2, 25), 70, 100),
        ((60,), 144, 48),
        ((_cpu.MAX_ROWS + 3,), 521, 9),
        ((0,), 4, 8),
    ],
)
def test_mlp_on_the_cpu(shape, dtype):
    check(gelu_mlp, plain_mlp, mlp_inputs(*shape), dtype)


def test_a_call_leaves_nothing_to_the_next():
    causal_attention(*[torch.full((2, 2, 50, 8), torch.nan)] * 3)
    check(causal_attention, plain_attention, attention_inputs(3, 2, 5, 8))
    inputs = mlp_inputs((50,), 8, 20)
    gelu_mlp(*inputs)
    inputs[1].data.mul_(2)
    check(gelu_mlp, plain_mlp, inputs)


def test_threads_may_call_at_once():
    def one(time):
        check(causal_attention, plain_attention, attention_inputs(2, 2, time, 16))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(one, range(100, 124)))


@pytest.mark.parametrize(
    "fused, plain, inputs",
    [
        (causal_attention, plain_attention, attention_inputs(2, 2, 9, 8)),
        (gelu_mlp, plain_mlp, mlp_inputs((50,), 8, 20)),
    ],
)
def test_gradients_are_torchs(fused, plain, inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    actual, expected = (torch.autograd.grad(f(*leaves).square().sum(), leaves) for f in (fused, plain))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_bad_arguments_are_named():
    q = torch.zeros(1, 2, 3, 4)
    x, w1, b1, w2, b2 = mlp_inputs((2,), 4, 6)
    for error, message, call in [
        (ValueError, r"\[1, 2, 2, 4\].*one shape", lambda: causal_attention(q, q[:, :, :2], q)),
        (ValueError, r"v is torch.float16.*v.to\(q\)", lambda: causal_attention(q, q, q.half())),
        (ValueError, "head size 513", lambda: causal_attention(*[torch.zeros(1, 1, 1, 513)] * 3)),
        (ValueError, "q is on meta", lambda: causal_attention(*[q.to("meta")] * 3)),
        (TypeError, "q is torch.float64", lambda: causal_attention(*[q.double()] * 3)),
        (TypeError, "b1 must be a torch tensor", lambda: gelu_mlp(x, w1, None, w2, b2)),
        (ValueError, "transpose", lambda: gelu_mlp(x, w1.T, b1, w2.T, b2)),
        (AttributeError, "no attribute 'attention'", lambda: gpt2_kernels.attention),
    ]:
        with pytest.raises(error, match=message):
            call()


@every_type
def test_triton(device, dtype):
    if device.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("needs an NVIDIA GPU: Triton interprets bf16 products wrongly")
    functions = gpt2_kernels if device.type == "cuda" else on_gpu
    q, k, v = attention_inputs(2, 2, 70, 24)
    for inputs in (
        (q, k, v),
        (q[:1].mT.contiguous().mT, k[:1], v[:1].clone()),
        attention_inputs(1, 1, 1, 128),
    ):
        check(functions.causal_attention, plain_attention, inputs, dtype, device)
    for shape in (((), 1, 1), ((3,), 70, 100), ((2, 9), 70, 100)):
        check(functions.gelu_mlp, plain_mlp, mlp_inputs(*shape), dtype, device)
