"""The checks on a connection and on a request body as it arrives: its size, its time and its completeness."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from activepose.pipelines.server import limits
from activepose.pipelines.server.responses import RequestError

_MAX_FORM_TAIL_BYTES = 4096  # The closing boundary and any text after it.


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection on which no complete request header arrives. uvicorn would keep it open indefinitely."""

    _header_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        self._header_timer = self.loop.call_later(limits.HEADER_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class BodyLimitMiddleware:
    """Limits the size and upload time of each body, and the total size of all bodies.

    The total is counted in bytes received, not in requests, so that stalled uploads do not exclude other clients.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = asyncio.get_running_loop().time() + limits.BODY_TIMEOUT_SECONDS
        declared_bytes = int(Headers(scope=scope).get("content-length", 0))  # The HTTP parser has validated it.
        received_bytes = 0
        is_body_complete = False

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, is_body_complete
            if is_body_complete:
                return await receive()
            _check_body_size(declared_bytes)
            message = await _receive_before(deadline, receive)
            is_body_complete = not message.get("more_body")
            chunk_bytes = len(message.get("body", b""))
            received_bytes += chunk_bytes
            self._buffered_bytes += chunk_bytes
            _check_body_size(received_bytes)
            if self._buffered_bytes > limits.MAX_BUFFERED_BYTES:
                raise RequestError.from_overload(
                    f"other requests hold {limits.MAX_BUFFERED_BYTES // 10**6} MB of uploads"
                )
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._buffered_bytes -= received_bytes


class TruncatedFormMiddleware:
    """Refuses a multipart form with no closing boundary. The form parser would silently drop its last field."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, options = parse_options_header(Headers(scope=scope).get("content-type"))
        boundary = options.get(b"boundary")
        tail = b""

        async def receive_and_check() -> Message:
            nonlocal tail
            message = await receive()
            if boundary and message["type"] == "http.request":
                tail = (tail + message["body"][-_MAX_FORM_TAIL_BYTES:])[-_MAX_FORM_TAIL_BYTES:]
                if not message.get("more_body") and b"--%b--" % boundary not in tail:
                    raise RequestError(HTTPStatus.BAD_REQUEST, "body", "ends before the form's closing boundary.")
            return message

        await self._app(scope, receive_and_check, send)


class BodyDrainMiddleware:
    """Discards the rest of a refused body after the response is sent, and before the connection may close.

    Closing with unread data resets the connection, so a client that is still sending would never see the response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_body_complete = False

        async def receive_and_track() -> Message:
            nonlocal is_body_complete
            message = await receive()
            is_body_complete = not message.get("more_body")
            return message

        async def send_and_drain(message: Message) -> None:
            if is_body_complete or message["type"] != "http.response.body" or message.get("more_body"):
                await send(message)
                return
            await send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.DRAIN_TIMEOUT_SECONDS):
                    while not is_body_complete:
                        await receive_and_track()
            await send({"type": "http.response.body"})

        await self._app(scope, receive_and_track, send_and_drain)


def _check_body_size(byte_count: int) -> None:
    if byte_count > limits.MAX_BODY_BYTES:
        message = (
            f"is over {limits.MAX_BODY_BYTES // 10**6} MB, the limit for image, depth and all other fields together."
        )
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, "body", message)


async def _receive_before(deadline: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout_at(deadline):
            return await receive()
    except TimeoutError:
        message = f"did not arrive within {limits.BODY_TIMEOUT_SECONDS:g} s."
        raise RequestError(HTTPStatus.REQUEST_TIMEOUT, "body", message, {"Connection": "close"}) from None
