"""The backends, and the choice among them. Each is imported only when it is chosen."""

import ctypes
import os
import shutil
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpt2_engine.backends.seam import Backend, Precision
from gpt2_engine.weights import Weights

if TYPE_CHECKING:
    import torch


def create_backend(
    weights: Weights, device: str, kernels: str, precision: Precision, threads: int, cache_memory: int | None
) -> Backend:
    if device == "auto":
        device = "cuda" if precision != "int8" and _has_usable_gpu() else "cpu"
    if device == "cpu" and kernels == "auto":
        from gpt2_engine.backends.cpu import CpuBackend

        return CpuBackend(weights, precision, threads, cache_memory)

    import torch

    try:
        place = (probe := torch.zeros(1, device=device)).device
        probe.item()
    except Exception as error:  # torch has a different error for each kind of device
        raise ValueError(
            f"device={device!r} is not available ({str(error).splitlines()[0]}); use 'cpu'"
        ) from None
    obstacle = None if kernels == "torch" else _obstacle_to_triton(place)
    if kernels == "triton" and obstacle:
        raise ValueError(f"backend='triton' cannot run on {place}: {obstacle}; or use backend='auto'")
    if kernels == "triton" or (kernels == "auto" and place.type == "cuda" and not obstacle):
        if precision == "int8":
            raise ValueError(
                "precision='int8' has no GPU kernels; use 'half', or device='cpu' with backend='auto'"
            )
        from gpt2_engine.backends.gpu import TritonBackend

        return TritonBackend(weights, place, precision, cache_memory)

    from gpt2_engine.backends.plain import TorchBackend

    if precision != "fp32":
        reason = f" (it serves {place} because {obstacle})" if place.type == "cuda" and obstacle else ""
        raise ValueError(f"the torch backend has no precision {precision!r}{reason}; use 'fp32'")
    return TorchBackend(weights, place, cache_memory)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _has_usable_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not _has_driver():  # without importing torch
        return False
    import torch

    return torch.cuda.is_available() and not _obstacle_to_triton(torch.device("cuda"))


def _obstacle_to_triton(device: "torch.device") -> str | None:
    import torch

    if not find_spec("triton"):
        return "Triton is not installed"
    from gpt2_kernels.gpu.launch import INTERPRETED

    if device.type == "cpu":
        return None if INTERPRETED else "a CPU needs Triton's interpreter, so start with TRITON_INTERPRET=1"
    if INTERPRETED:
        return "Triton's interpreter is for the CPU, so unset TRITON_INTERPRET"
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"the kernels need compute capability 8.0, and this card has {capability[0]}.{capability[1]}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, so install gcc or set CC"
    return None
