"""The socket, and uvicorn on it."""

import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from gpt2_engine.server.limits import Limits

KEEP_ALIVE_SECONDS = 75  # longer than clients and balancers keep an idle connection, so they close it first


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's would raise the signal again at the end, and so make an orderly stop a failure."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a further Ctrl-C does not wait


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot find the address {host!r}: {error}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def bind(family: socket.AddressFamily, address: Any, limits: Limits) -> socket.socket:
    """Takes the port. Connections are refused until `run`."""
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its unsent bytes. This ends the wait for a client that reads none.
        milliseconds = min(2000 * limits.max_stall_seconds, 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OSError(
            f"cannot listen on {address[0]}, port {address[1]}: {error.strerror}; change --host or --port"
        ) from None
    return listener


def run(app: ASGIApp, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests under way."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        access_log=False,  # a query string may hold a prompt
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn's own come too late for the announcement
        signal.signal(number, server.handle_exit)
    listener.listen(config.backlog)
    host, port, *_ = listener.getsockname()
    announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])
