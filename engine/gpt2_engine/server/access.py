"""Who may call the server."""

import hmac
import ipaddress
import re
from collections.abc import Iterable, Mapping

from gpt2_engine.server.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::\d+)?")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(text: str) -> bool:
    address = _address(text)
    return address is not None and address.is_loopback


def _host_name(authority: str) -> str:
    found = _AUTHORITY.fullmatch(authority)
    return (found["bracketed"] or found["plain"]) if found else authority


class Access:
    """With a key, whoever has it. Without one, anything but a web page from another site.

    `hosts` are further names to accept in Host and Origin, or "*". With `loopback_only` and no key, a
    request must arrive at a loopback address: that is for where someone else opens the socket.
    """

    def __init__(
        self, api_key: str | None = None, hosts: Iterable[str] = (), loopback_only: bool = False
    ) -> None:
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise ValueError("the API key must be printable ASCII, with no spaces, and not empty")
        self._key = api_key
        self._hosts = {_host_name(host.lower()) for host in ([hosts] if isinstance(hosts, str) else hosts)}
        self._loopback_only = loopback_only

    def check(self, headers: Mapping[str, str], arrived_at: str) -> None:
        if self._key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                token.strip().encode(), self._key.encode()
            ):
                message = "send this server's API key as 'Authorization: Bearer KEY'"
                raise ApiError(message, code="invalid_api_key", status=401)
            return
        local = is_loopback(arrived_at)
        if self._loopback_only and not local:
            raise ApiError("this server has no API key, so it serves only its own machine", status=403)
        host = headers.get("host", "localhost").lower()
        name = _host_name(host)
        # A page can point its own name at loopback (DNS rebinding), but cannot change the Host it sends.
        if local and not (name.rpartition(".")[2] == "localhost" or _address(name)):
            self._require_listed("Host", name)
        # A page can also post to any address, but the browser then says where the page is from.
        if (origin := headers.get("origin")) and (site := origin.lower().rpartition("://")[2]) != host:
            self._require_listed("Origin", _host_name(site))

    def _require_listed(self, header: str, name: str) -> None:
        if not self._hosts & {name, "*"}:
            raise ApiError(
                f"a server with no API key refuses the {header} {name[:100]!r}; "
                "set a key, or list the name with --allow-host or Access(hosts=...)",
                code="host_not_allowed",
                status=403,
            )
