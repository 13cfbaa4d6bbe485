"""`serve`: open the socket and the model, and run the HTTP server."""

import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from activepose.arguments import validate_arguments
from activepose.errors import UserError
from activepose.estimation.model import Model
from activepose.estimation.onnx_session import CPU_DEVICE
from activepose.pipelines.server.access import AccessPolicy
from activepose.pipelines.server.application import create_application
from activepose.pipelines.server.limits import DEFAULT_QUEUE_LENGTH
from activepose.pipelines.server.transport import HeaderTimeoutProtocol
from activepose.pipelines.server.worker import ModelWorker

_MAX_PORT = 65535
_SHUTDOWN_TIMEOUT_SECONDS = 5

logger = logging.getLogger(__name__)


@validate_arguments
def serve(
    model: Path | str,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    queue_length: int = DEFAULT_QUEUE_LENGTH,
    device: str = CPU_DEVICE,
) -> None:
    """Answer HTTP requests for poses until the process receives SIGINT or SIGTERM.

    Args:
        model: A dense model's directory.
        host: The address to listen on.
        port: The TCP port, or 0 for any free one. The URL is logged.
        token: The bearer token that requests need. It is required unless `host` is a loopback address.
        allowed_hosts: Additional DNS names that the `Host` header may have. They require `token`.
        queue_length: How many requests may wait while one is processed. Further ones get the status 503.
        device: Where the model's networks run, as in `Model`.

    Raises:
        UserError: An argument or the model is invalid, a required token is missing, or the address is unavailable.
    """
    if not 0 <= port <= _MAX_PORT:
        raise UserError(f"port must be from 0 to {_MAX_PORT}, got {port}.", parameters=["port"])
    if queue_length < 0:
        raise UserError(f"queue_length must be at least 0, got {queue_length}.", parameters=["queue_length"])
    family, address = _resolve_host(host)
    policy = AccessPolicy.from_address(host, address, token, allowed_hosts)
    with (
        _open_listener(family, address, port) as listener,
        Model(model, device=device) as loaded_model,
        ModelWorker(loaded_model, queue_length) as worker,
    ):
        server = create_http_server(worker, policy)
        url_host = f"[{address}]" if family == socket.AF_INET6 else address
        logger.info(
            "Serving %s at http://%s:%d. Ctrl-C stops it.", loaded_model.name, url_host, listener.getsockname()[1]
        )
        server.run([listener])


def create_http_server(worker: ModelWorker, policy: AccessPolicy) -> uvicorn.Server:
    """Configure uvicorn for the application of `create_application`, which has the same arguments."""
    config = uvicorn.Config(
        create_application(worker, policy),
        http=HeaderTimeoutProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # A client could put its token in a URL.
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _resolve_host(host: str) -> tuple[socket.AddressFamily, str]:
    """Return the one address that is both checked and bound. IPv4 has priority."""
    try:
        candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise UserError(
            "host is not an IP address or a known name. Give one such as 127.0.0.1, with no scheme or port.",
            parameters=["host"],
        ) from None
    family, *_, socket_address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
    return family, str(socket_address[0])


def _open_listener(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        message = f"cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}. Choose another."
        raise UserError(message, parameters=["host", "port"]) from None
    # Connections inherit this. Without it, each response on a reused connection waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
