"""Lets requests in, reads their bodies and writes their replies, for clients that may stall or leave."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import TypeVar

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpt2_engine.server.access import Access
from gpt2_engine.server.errors import ApiError
from gpt2_engine.server.limits import Limits, Place, Queue
from gpt2_engine.server.metrics import Metrics
from gpt2_engine.server.protocol import Body

logger = logging.getLogger("gpt2_engine.server")

B = TypeVar("B", bound=Body)
PLACE = "gpt2_engine.place"  # the key in a POST's scope
CLIENT_LEFT = 499  # nobody receives it, but metrics and outer middleware need a status
SEND_BYTES = 1 << 16  # a client that takes less than this in max_stall_seconds has stopped reading


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


class Gate:
    """ASGI middleware: checks access and room in the queue before a body is read, and counts the outcome."""

    def __init__(self, app: ASGIApp, access: Access, queue: Queue, metrics: Metrics) -> None:
        self._app, self._access, self._queue, self._metrics = app, access, queue, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        outer_route = scope.get("route")

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's pattern, never the client's path: labels must be few.
                route = "other" if scope.get("route") is outer_route else scope["route"].path
                self._metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        with ExitStack() as stack:
            try:
                if scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
                    self._access.check(Headers(scope=scope), (scope.get("server") or ("",))[0])
                    if scope["method"] == "POST":
                        scope[PLACE] = stack.enter_context(self._queue.enter())
            except ApiError as error:
                return await error_response(error)(scope, receive, counting)
            await self._app(scope, receive, counting)


async def read(request: Request, kind: type[B], limits: Limits) -> B:
    """The body as JSON, whatever its Content-Type. Unlike FastAPI's reading, it keeps nothing else."""
    place: Place = request.scope[PLACE]
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        limits.check("max_body_bytes", int(declared), "the size of the body", status=413)
    data = bytearray()
    try:
        async with asyncio.timeout(limits.max_stall_seconds) as deadline:
            async for piece in request.stream():
                if (len(data) + len(piece)) // SEND_BYTES > len(data) // SEND_BYTES:
                    deadline.reschedule(asyncio.get_running_loop().time() + limits.max_stall_seconds)
                data += piece
                limits.check("max_body_bytes", len(data), "the size of the body so far", status=413)
                place.claim(len(piece))
        return kind.model_validate_json(data)
    except TimeoutError:
        raise ApiError(f"the body stalled for {limits.max_stall_seconds} seconds", status=408) from None
    except ClientDisconnect:
        raise ApiError("the client left", status=CLIENT_LEFT) from None
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        param = str(first["loc"][0]) if where else None
        raise ApiError(f"{where or 'the body'}: {first['msg']}", param) from None


class Reply(Response):
    """Sends what a generator yields, and closes the generator if the client leaves or stops reading.

    A stream's headers go at once. Any other reply is one piece, and its headers wait for it.
    """

    def __init__(self, pieces: AsyncGenerator[bytes, None], stream: bool, limits: Limits) -> None:
        self._pieces, self._stream, self._patience = pieces, stream, limits.max_stall_seconds
        self._started = False
        self.status_code, self.background = 200, None
        self.media_type = "text/event-stream" if stream else "application/json"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"} if stream else None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send_all(send))
        tasks = sending, asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not sending.cancelled():
            sending.result()
        elif not self._started:
            raise ApiError("the client left", status=CLIENT_LEFT)

    async def _send_all(self, send: Send) -> None:
        async def start() -> None:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

        try:
            async with aclosing(self._pieces) as pieces:
                if self._stream:
                    await start()
                async for piece in pieces:
                    if not self._started:
                        self.headers["content-length"] = str(len(piece))
                        await start()
                    for at in range(0, len(piece), SEND_BYTES):
                        await self._send_part(send, piece[at : at + SEND_BYTES], more=True)
            await self._send_part(send, b"", more=False)
        except TimeoutError:
            logger.warning("dropped a client that read nothing for %d seconds", self._patience)
        except OSError:  # how some ASGI servers report a disconnection
            pass

    async def _send_part(self, send: Send, data: bytes, more: bool) -> None:
        async with asyncio.timeout(self._patience):
            await send({"type": "http.response.body", "body": data, "more_body": more})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
