"""The routes."""

import asyncio
import math
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from gpt2_engine.engine import Engine
from gpt2_engine.server.access import Access
from gpt2_engine.server.completions import Completer
from gpt2_engine.server.errors import ApiError
from gpt2_engine.server.limits import STREAM_INTERVAL, Limits, Queue
from gpt2_engine.server.metrics import Metrics
from gpt2_engine.server.orders import make_order
from gpt2_engine.server.protocol import CompletionBody, DetokenizeBody, TokenizeBody, documented
from gpt2_engine.server.spelling import Spelling
from gpt2_engine.server.transport import PLACE, Gate, Reply, error_response, read

T = TypeVar("T")
MOST_INLINE_BYTES = 2048  # a longer body takes over a millisecond to tokenise, so a thread does it
TOKENIZER_BYTES = 150  # about what tokenising takes for each byte of text


def create_app(
    engine: Engine,
    *,
    name: str | None = None,
    access: Access | None = None,
    limits: Limits | None = None,
    stream_interval: float = STREAM_INTERVAL,
) -> FastAPI:
    """An ASGI app to run, or to mount in another. The engine stays the caller's, to use and to close."""
    if not 0 <= stream_interval < math.inf:
        raise ValueError(f"stream_interval must be 0 or more seconds, not {stream_interval}")
    name, limits = name or engine.name, limits or Limits()
    vocabulary, window = engine.vocabulary, engine.config.n_positions
    tokenizer = vocabulary.need_tokenizer("the server")
    spelling, queue = Spelling(tokenizer, vocabulary.size), Queue(limits)
    metrics = Metrics(engine, queue)
    completer = Completer(engine, name, spelling, metrics, stream_interval)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "gpt2-engine",
        "max_model_len": window,
    }

    # The interactive pages would load scripts from another site.
    app = FastAPI(title="gpt2-engine", version=version("gpt2-engine"), docs_url=None, redoc_url=None)
    app.add_middleware(Gate, access=access or Access(), queue=queue, metrics=metrics)
    app.add_exception_handler(ApiError, _report)
    app.add_exception_handler(HTTPException, _report)

    @app.post("/v1/completions", openapi_extra=documented(CompletionBody))
    async def complete(request: Request) -> Response:
        """Continues or scores prompts, as OpenAI's completions API does."""
        body = await read(request, CompletionBody, limits)
        order = await _sparing_streams(request, lambda: make_order(body, engine, spelling, limits))
        request.scope[PLACE].claim(order.bytes)
        return Reply(completer.events(order) if body.stream else completer.whole(order), body.stream, limits)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        if model != name:
            raise ApiError(f"this server has only the model {name!r}", "model", "model_not_found", 404)
        return _json(card)

    @app.post("/tokenize", openapi_extra=documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        """The ids of a text of any length. No special token is added."""
        body = await read(request, TokenizeBody, limits)
        place = request.scope[PLACE]
        place.claim(TOKENIZER_BYTES * place.bytes)

        def encode() -> Any:  # only the tokenizer's batch calls release the GIL, which every step needs
            return tokenizer.encode_batch([body.prompt], add_special_tokens=False)[0].ids

        ids = await _sparing_streams(request, encode)
        return _json({"tokens": ids, "count": len(ids), "max_model_len": window})

    @app.post("/detokenize", openapi_extra=documented(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = await read(request, DetokenizeBody, limits)
        limits.check("max_request_tokens", len(body.tokens), "the number of tokens", "tokens")

        def decode() -> Any:
            ids = vocabulary.checked(body.tokens, "tokens")
            return tokenizer.decode_batch([ids], skip_special_tokens=False)[0]

        return _json({"prompt": await _sparing_streams(request, decode, "tokens")})

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> Response:
        """With this, lm-eval uses the server's tokenizer and needs none of its own."""
        ids = {"eos_token": min(vocabulary.end_tokens, default=None), "bos_token": engine.config.bos_token_id}
        return _json({role: spelling.name(token) for role, token in ids.items()})

    @app.get("/health")
    async def health() -> Response:
        """200 if the engine's loop answers."""
        try:
            await ping(engine)
        except RuntimeError as error:
            raise ApiError(str(error), status=503) from None
        return _json({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def report_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def ping(engine: Engine) -> None:
    """An empty call: it returns after the present step, and raises RuntimeError if the loop has ended."""
    await anext(engine.client.arun(()), None)


async def _sparing_streams(request: Request, work: Callable[[], T], param: str | None = None) -> T:
    """Does work that grows with the body, and reports the engine's complaints about it as the client's."""
    try:
        return work() if request.scope[PLACE].bytes <= MOST_INLINE_BYTES else await asyncio.to_thread(work)
    except ValueError as error:
        raise ApiError(str(error), param) from None


def _json(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    assert isinstance(error, HTTPException)
    advice = "; GPT-2 is no chat model, so use /v1/completions" if "/chat/" in request.scope["path"] else ""
    response = error_response(ApiError(error.detail + advice, status=error.status_code))
    response.headers.update(error.headers or {})
    return response
