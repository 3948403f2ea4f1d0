"""The kernels behind gpt2-engine: `_cpu` is the C++ extension, and `gpu` holds the Triton kernels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpt2_kernels.functions import causal_attention, gelu_mlp

__all__ = ["causal_attention", "gelu_mlp"]


def __getattr__(name: str) -> Any:
    """The functions load on first use, because they import torch and the engine's CPU path must not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpt2_kernels import functions

    return getattr(functions, name)
