"""The backends, and the choice among them. Each is imported only when it is chosen."""

from gpt2_engine.backends.seam import Backend, Precision
from gpt2_engine.weights import Weights


def create_backend(
    weights: Weights, device: str, kernels: str, precision: Precision, threads: int, cache_memory: int | None
) -> Backend:
    if device in ("auto", "cpu") and kernels == "auto":
        from gpt2_engine.backends.cpu import CpuBackend

        return CpuBackend(weights, precision, threads, cache_memory)

    import torch

    from gpt2_engine.backends.plain import TorchBackend

    try:
        place = torch.empty(0, device="cpu" if device == "auto" else device).device
    except Exception as error:  # torch has a different error for each kind of device
        raise ValueError(
            f"device={device!r} is not available ({str(error).splitlines()[0]}); use 'cpu'"
        ) from None
    if precision != "fp32":
        raise ValueError(f"the torch backend has no precision {precision!r}; use 'fp32'")
    return TorchBackend(weights, place, cache_memory)
