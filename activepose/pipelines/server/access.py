"""Access control: the `Host` and `Origin` headers, the token, and the response headers that restrict browsers."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from activepose.errors import UserError
from activepose.pipelines.server.client import TOKEN_VARIABLE
from activepose.pipelines.server.responses import RequestError

MIN_TOKEN_LENGTH = 16
_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::[0-9]+)?")
_TOKEN_HINT = (
    f"Set {TOKEN_VARIABLE}, or give a token file. To create one: "
    "(umask 077; python3 -c 'import secrets; print(secrets.token_urlsafe())' > token.txt)"
)
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class AccessPolicy:
    """Which requests a server accepts.

    Attributes:
        is_loopback: Whether the server listens on a loopback address.
        host_names: The lowercase DNS names that `Host` may have. Checking them defeats DNS rebinding.
        token: The bearer token that requests need, or None.
    """

    is_loopback: bool
    host_names: frozenset[str]
    token: str | None = field(repr=False)

    @classmethod
    def from_address(cls, host: str, address: str, token: str | None, allowed_hosts: Sequence[str]) -> Self:
        """Build the policy of a server.

        Args:
            host: The name or address to listen on, as the user gave it.
            address: The IP address that `host` resolves to.
            token: The bearer token, or None.
            allowed_hosts: Additional DNS names of the server.

        Returns:
            The policy.

        Raises:
            UserError: Other machines could reach the server and `token` is None, or an argument is invalid.
        """
        is_loopback = ipaddress.ip_address(address).is_loopback
        if token is None and not is_loopback:
            raise UserError(
                f"{host} is not a loopback address, so a token is required. {_TOKEN_HINT}", parameters=["host"]
            )
        if token is None and allowed_hosts:
            raise UserError(f"other host names require a token. {_TOKEN_HINT}", parameters=["allowed_hosts"])
        if token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
            raise UserError(
                f"The token must have at least {MIN_TOKEN_LENGTH} characters, all printable ASCII and none a space. "
                f"{_TOKEN_HINT}"
            )
        if any(not name or _parse_host_name(name) != name.lower() for name in allowed_hosts):
            raise UserError(
                "allowed_hosts must be DNS names such as cell-pc.local, with no scheme, port or wildcard.",
                parameters=["allowed_hosts"],
            )
        names = ["localhost", host, *allowed_hosts, *([] if is_loopback else [socket.gethostname()])]
        return cls(is_loopback=is_loopback, host_names=frozenset(map(str.lower, names)), token=token)

    def check_source(self, headers: Headers) -> None:
        """Check that a request is addressed to this server, and was not sent by another site's page.

        Raises:
            RequestError: `Host` or `Origin` is not this server's.
        """
        host = headers.get("host", "").lower()
        if not self._is_own_host(_parse_host_name(host)):
            message = "is not a name of this server. Use its IP address, or start it with --allowed-host NAME."
            raise RequestError(HTTPStatus.FORBIDDEN, "Host", message)
        if any(origin.lower() not in (f"http://{host}", f"https://{host}") for origin in headers.getlist("origin")):
            raise RequestError(
                HTTPStatus.FORBIDDEN, "Origin", "differs from Host. Only the server's own page may call it."
            )

    def check_token(self, headers: Headers) -> None:
        """Check a request's bearer token, if the policy has one.

        Raises:
            RequestError: The token is missing or wrong.
        """
        if self.token is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), self.token.encode())):
            message = 'the token is missing or wrong. Send the header "Authorization: Bearer TOKEN".'
            raise RequestError(HTTPStatus.UNAUTHORIZED, "Authorization", message, {"WWW-Authenticate": "Bearer"})

    def _is_own_host(self, name: str) -> bool:
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_loopback or name in self.host_names
        except ValueError:
            return name in self.host_names


class AccessMiddleware:
    """Applies a policy before any of a request's body is parsed.

    Args:
        app: The inner application.
        policy: The policy.
        public_paths: The paths that need no token.
    """

    def __init__(self, app: ASGIApp, policy: AccessPolicy, public_paths: Collection[str]) -> None:
        self._app = app
        self._policy = policy
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        app = self._app
        try:
            self._policy.check_source(headers)
            if scope["path"] not in self._public_paths:
                self._policy.check_token(headers)
        except RequestError as error:
            app = error.to_response()
        await app(scope, receive, send_with_headers)


def _parse_host_name(host: str) -> str:
    """Return the lowercase name or address in a `Host` header. It is empty if the header is malformed."""
    match = _HOST_PATTERN.fullmatch(host.lower())
    return (match["ipv6"] or match["name"]) if match else ""
