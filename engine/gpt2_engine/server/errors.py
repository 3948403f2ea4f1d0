"""Failures, in the shape that OpenAI's clients expect."""

from dataclasses import dataclass
from typing import Any

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


@dataclass(eq=False)
class ApiError(Exception):
    """Clients retry 408, 409, 429 and 5xx, so what cannot succeed later must have another status."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
