import pytest
import torch

pytest.importorskip("triton")

from gpt2_kernels.gpu.launch import INTERPRETED, Launcher


@pytest.fixture(scope="session", params=["interpreter" if INTERPRETED else "cuda"])
def device(request):
    """Where the Triton kernels run. The same tests serve a GPU and the interpreter."""
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU; test_gpu_interpreted.py runs what it can without one")
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def gpu(device):
    if INTERPRETED:
        pytest.skip("needs an NVIDIA GPU: too large for the interpreter")
    return device


@pytest.fixture
def launch():
    return Launcher()


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(device, dtype)
