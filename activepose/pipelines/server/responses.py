"""JSON responses, and the one form that every error takes."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import HTTPException
from fastapi.responses import JSONResponse

_MAX_DETAIL_CHARACTERS = 2000


class AsciiJSONResponse(JSONResponse):
    """JSON as `estimate --json` prints it. Escapes also keep a lone surrogate in a user's text from failing."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


class RequestError(HTTPException):
    """A request that the server refuses.

    Args:
        status: The HTTP status.
        field: The form field or header at fault, or None if the request itself is valid.
        message: The cause and the remedy, without the field's name.
        headers: Additional response headers.
    """

    def __init__(self, status: int, field: str | None, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, message if field is None else f"{field}: {message}", headers)
        self.field = field

    @classmethod
    def from_invalid_field(cls, field: str, message: str) -> RequestError:
        """Build the 422 error for a form field with invalid content."""
        return cls(HTTPStatus.UNPROCESSABLE_CONTENT, field, message)

    @classmethod
    def from_overload(cls, cause: str) -> RequestError:
        """Build the 503 error for a request that may succeed later."""
        return cls(HTTPStatus.SERVICE_UNAVAILABLE, None, f"busy: {cause}. Retry later.", {"Retry-After": "1"})

    def to_response(self) -> AsciiJSONResponse:
        """Build the response, whose body has the keys `field` and `detail`."""
        content = {"field": self.field, "detail": self.detail[:_MAX_DETAIL_CHARACTERS]}
        return AsciiJSONResponse(content, self.status_code, self.headers)
