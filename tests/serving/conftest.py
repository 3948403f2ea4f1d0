import pytest
from live_server import in_process

from gpt2_engine import Engine
from gpt2_engine.server import create_app
from models import tiny_hf


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory, gpt2):
    """A quick model with GPT-2's tokenizer and window."""
    folder = tmp_path_factory.mktemp("small")
    sizes = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 24, "n_layer": 2}
    tiny_hf(**sizes, bos_token_id=50256, eos_token_id=50256).save_pretrained(folder)
    gpt2.tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def small(small_folder):
    with Engine.from_pretrained(small_folder, device="cpu", threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(small):
    with in_process(create_app(small, name="org/small")) as client:
        yield client
