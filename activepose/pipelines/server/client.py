"""A client for `activepose serve`. Copy this file: it needs only the standard library of Python 3.8 or later.

client = PoseClient("http://127.0.0.1:8000")
result = client.estimate_poses("photo.png", "camera.yaml")
poses = [item["camera_from_part"][0] for item in result["groups"][0]["instances"] if item["verdict"] == "accepted"]
"""

from __future__ import annotations

import http.client
import json
import os
import re
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

TOKEN_VARIABLE = "ACTIVEPOSE_TOKEN"


class ServerError(Exception):
    """The server refused a request.

    Attributes:
        status: The HTTP status.
        field: The form field or header at fault, or None.
    """

    def __init__(self, message: str, status: int = 0, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field


class ServerBusyError(ServerError):
    """The server's queue is full. The same request may succeed later."""


class PoseClient:
    """Calls one server, directly: it uses no proxy and follows no redirect. Threads may share it.

    Args:
        url: The server's address.
        token: The server's token. The default is the environment variable ACTIVEPOSE_TOKEN.
        timeout: The limit in seconds on each wait for the server.

    Raises:
        ValueError: `url` is not an HTTP or HTTPS URL, or `token` has a character that no token can have.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", token: str | None = None, timeout: float = 60.0) -> None:
        self._url = urlsplit(url)
        if self._url.scheme not in ("http", "https") or not self._url.hostname or "@" in self._url.netloc:
            raise ValueError("url must have the form http://HOST:PORT.")
        token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not re.fullmatch("[!-~]*", token):  # http.client would quote the token in its error message.
            raise ValueError("token must be printable ASCII with no space.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._timeout = timeout

    def get_health(self) -> dict[str, Any]:
        """Return the model's name and parts, and the server's limits. It raises as `estimate_poses` does."""
        return self._send_request("GET", "/health", None, {})

    def estimate_poses(
        self, image: Any, camera: Any, *, depth: Any = None, poses: Any = None, hand_eye: Any = None, **options: Any
    ) -> dict[str, Any]:
        """Estimate the poses in one image, or in several images of one static scene.

        Each file is a local path, or its content as bytes or another buffer, such as the array of `cv2.imencode`.

        Args:
            image: An image file, or a list of them.
            camera: A camera file, or a dict such as {"width": 640, "height": 480, "K": [fx, 0, cx, ...]}.
            depth: A depth file, or a list with one for each image.
            poses: A pose file with the camera's pose for each image.
            hand_eye: The calibration file of a camera on the flange. `poses` then holds the flange's poses.
            options: Other form fields, such as `depth_scale=0.001` or `support_plane="0 0 1 0"`.

        Returns:
            The JSON of `activepose estimate --json`. It lists rejected poses too, so check each `verdict`.

        Raises:
            ServerBusyError: The queue is full.
            ServerError: The server refused the request.
            OSError: A file is unreadable, the connection failed, or the timeout passed.
        """
        boundary = uuid.uuid4().hex
        parts = [(f'name="{name}"', str(value).encode()) for name, value in options.items() if value is not None]
        files = {"image": image, "camera": camera, "depth": depth, "poses": poses, "hand_eye": hand_eye}
        for name, sources in files.items():
            for source in sources if isinstance(sources, (list, tuple)) else [sources]:
                if source is not None:
                    filename, content = _read_source(source)
                    parts.append((f'name="{name}"; filename="{filename or name}"', content))
        chunks = []
        for disposition, content in parts:
            header = f"--{boundary}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n"
            chunks += [header.encode(errors="replace"), content, b"\r\n"]
        body = b"".join([*chunks, f"--{boundary}--\r\n".encode()])
        return self._send_request(
            "POST", "/estimate", body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        )

    def _send_request(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> dict[str, Any]:
        connection_class = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        with closing(connection_class(self._url.netloc, timeout=self._timeout)) as connection:
            connection.request(method, self._url.path.rstrip("/") + path, body, {**self._headers, **headers})
            response = connection.getresponse()
            content = response.read()
        if response.getheader("Content-Type") != "application/json":
            raise ServerError(f"the response is not JSON: {response.status} {response.reason}", response.status)
        document: dict[str, Any] = json.loads(content)
        if response.status != 200:
            error_class = ServerBusyError if response.status == 503 else ServerError
            raise error_class(document.get("detail", response.reason), response.status, document.get("field"))
        return document


def _read_source(source: Any) -> tuple[str, bytes]:
    """Return a file's name, which may be empty, and its content."""
    if isinstance(source, dict):
        return "camera.json", json.dumps(source, default=lambda array: array.tolist()).encode()
    if isinstance(source, (str, os.PathLike)):
        return re.sub(r'["\\\r\n]', "_", Path(source).name), Path(source).read_bytes()
    return "", bytes(memoryview(source))
