"""An OpenAI-compatible server. The command line imports this package, so FastAPI loads only on first use."""

from typing import TYPE_CHECKING, Any

from gpt2_engine.server.access import Access
from gpt2_engine.server.limits import Limits

if TYPE_CHECKING:
    from gpt2_engine.server.app import create_app

__all__ = ["Access", "Limits", "create_app"]


def __getattr__(name: str) -> Any:
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpt2_engine.server.app import create_app

    return create_app
