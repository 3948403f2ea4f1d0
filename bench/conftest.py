import pytest

from gpt2_engine import Engine
from gpt2_engine.workloads import TEXT, workloads


@pytest.fixture(scope="module", params=["fp32", "half", "int8"])
def engine(request):
    with Engine.from_pretrained("gpt2", precision=request.param, prefix_cache=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def loads(engine):
    return workloads(engine.vocabulary.ids(TEXT), engine.config.n_positions)
