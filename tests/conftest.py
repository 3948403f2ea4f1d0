import pytest
from hypothesis import HealthCheck, settings

from gpt2_engine import Engine
from gpt2_engine.workloads import TEXT
from models import load_hf, tiny_hf

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def gpt2():
    with Engine.from_pretrained("gpt2", device="cpu") as engine:
        yield engine


@pytest.fixture(scope="session")
def hf_gpt2():
    return load_hf("gpt2")


@pytest.fixture(scope="session")
def prose(gpt2):
    """More than two windows of English, as ids."""
    return gpt2.tokenizer.encode(TEXT).ids


@pytest.fixture(scope="session")
def hf_tiny():
    return tiny_hf()


@pytest.fixture(scope="session")
def tiny(hf_tiny):
    with Engine.from_module(hf_tiny, device="cpu") as engine:
        yield engine
