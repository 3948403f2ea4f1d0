"""The fused kernels as functions on torch tensors: Triton for CUDA tensors, C++ for CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpt2_kernels import on_cpu

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`scaled_dot_product_attention(q, k, v, is_causal=True)`, without ever storing the scores.

    q, k, v and the result are [batch, heads, time, head size].
    """
    kernels = _kernels_for(q=q, k=k, v=v)
    if q.ndim != 4 or not q.shape == k.shape == v.shape:
        raise ValueError(
            f"q, k and v are {_shapes(q, k, v)}; give all three one shape, [batch, heads, time, head size]"
        )
    if q.shape[3] > kernels.MAX_HEAD_SIZE:
        raise ValueError(
            f"head size {q.shape[3]} is over the {kernels.MAX_HEAD_SIZE} that {q.device.type} supports; "
            "use torch's scaled_dot_product_attention"
        )
    return _apply(kernels.causal_attention, plain_attention, q, k, v)


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`linear(gelu(linear(x, w1, b1), approximate="tanh"), w2, b2)`.

    x and the result are [..., width]. As in `nn.Linear`, w1 is [inner, width] and w2 is [width, inner].
    """
    kernels = _kernels_for(x=x, w1=w1, b1=b1, w2=w2, b2=b2)
    width, inner = b2.numel(), b1.numel()
    shapes = x.shape[-1:], w1.shape, b1.shape, w2.shape, b2.shape
    if shapes != ((width,), (inner, width), (inner,), (width, inner), (width,)):
        raise ValueError(
            f"x, w1, b1, w2 and b2 are {_shapes(x, w1, b1, w2, b2)}; give [..., width], [inner, width], "
            "[inner], [width, inner] and [width] (transpose the weights of a transformers Conv1D)"
        )
    if kernels is on_cpu and x.numel() < on_cpu.ROWS_TO_REPAY_PACKING * width:
        return plain_mlp(x, w1, b1, w2, b2)
    return _apply(kernels.gelu_mlp, plain_mlp, x, w1, b1, w2, b2)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def plain_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return functional.linear(functional.gelu(functional.linear(x, w1, b1), approximate="tanh"), w2, b2)


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)


def _kernels_for(**tensors: Tensor) -> Any:
    """The module that serves these tensors, which must agree in device and type."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}; convert it to float32, float16 or bfloat16")
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but {first_name} is {first.dtype} on "
                f"{first.device}; pass {name}.to({first_name})"
            )
    if first.device.type == "cpu":
        return on_cpu
    if first.device.type != "cuda":
        raise ValueError(
            f"{first_name} is on {first.device}, which has no kernels; move it to 'cpu' or 'cuda'"
        )
    from gpt2_kernels import on_gpu

    return on_gpu


def _apply(fused: Callable[..., Tensor], plain: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    if not all(tensor.numel() for tensor in tensors):
        return plain(*tensors)
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return fused(*tensors)
    result: Tensor = _Recomputed.apply(fused, plain, *tensors)  # type: ignore[no-untyped-call]
    return result


class _Recomputed(torch.autograd.Function):
    """The kernels only go forward. Gradients come from running torch's own operations again."""

    @staticmethod
    def forward(
        ctx: Any, fused: Callable[..., Tensor], plain: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*tensors)
        return fused(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pull_back = torch.func.vjp(ctx.plain, *ctx.saved_tensors)[1]
        return None, None, *pull_back(*gradients)
