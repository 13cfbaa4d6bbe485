"""The routes of the HTTP API and of the page."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from activepose import __version__
from activepose.pipelines.server import limits, schemas
from activepose.pipelines.server.access import AccessMiddleware, AccessPolicy
from activepose.pipelines.server.responses import AsciiJSONResponse, RequestError
from activepose.pipelines.server.transport import BodyDrainMiddleware, BodyLimitMiddleware, TruncatedFormMiddleware
from activepose.pipelines.server.uploads import EstimateForm
from activepose.pipelines.server.worker import ModelWorker

# These say nothing about the model, and need no token: a browser must load the page before it can ask for one.
_PUBLIC_FILES = {
    "/": ("static/index.html", "text/html"),
    "/page.css": ("static/page.css", "text/css"),
    "/page.js": ("static/page.js", "text/javascript"),
    "/client.py": ("client.py", "text/plain"),
}
_REPEATABLE_FIELDS = ("image", "depth")
_FILE_FIELDS = ("image", "camera", "depth", "poses", "hand_eye")
_MAX_PART_COUNT = 4 * limits.MAX_IMAGE_COUNT
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Error, "description": "The request is invalid, unauthorized or over a limit."}
}


def create_application(worker: ModelWorker, policy: AccessPolicy) -> ASGIApp:
    """Build the ASGI application.

    Args:
        worker: Runs the model.
        policy: Decides which requests are accepted.

    Returns:
        The application, which handles only HTTP scopes.
    """
    app = FastAPI(
        title="activepose",
        version=__version__,
        docs_url=None,  # FastAPI's documentation pages load their scripts from the internet.
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        form_limits={"max_files": _MAX_PART_COUNT, "max_fields": _MAX_PART_COUNT},
        # Only for the schema. The middleware checks the token, before the body is read.
        dependencies=[] if policy.token is None else [Depends(HTTPBearer(auto_error=False))],
        responses=_ERROR_RESPONSES,
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, ClientDisconnect, Exception), _create_error_response
        ),
    )

    @app.get("/health", operation_id="get_health")
    async def get_health() -> schemas.Health:
        """Describe the model and the limits."""
        request_limits = schemas.Limits(
            queue_length=worker.queue_length,
            body_bytes=limits.MAX_BODY_BYTES,
            images=limits.MAX_IMAGE_COUNT,
            pixels=limits.MAX_REQUEST_PIXELS,
        )
        return schemas.Health(
            status="ok",
            version=__version__,
            model=worker.model.name,
            parts=list(worker.model.scene.parts),
            pending_requests=worker.pending_count,
            limits=request_limits,
        )

    @app.post(
        "/estimate",
        operation_id="estimate_poses",
        response_model=schemas.EstimateResult,
        responses={503: {"model": schemas.Error, "description": "The server is busy. Retry later."}},
    )
    async def estimate_poses(request: Request, form: Annotated[EstimateForm, File()]) -> Response:
        """Estimate the poses of the model's parts in one image, or in several images of one static scene."""
        await _check_repeated_fields(request)
        result = await worker.estimate_poses(form, request.is_disconnected)
        timing = ", ".join(f"{stage};dur={1000 * seconds:.1f}" for stage, seconds in result.seconds)
        return AsciiJSONResponse(result.results.to_json(), headers={"Server-Timing": timing})

    @app.get(
        "/latest",
        operation_id="get_latest",
        response_model=schemas.Preview,
        responses={204: {"description": "There is no result yet, or its id is known_id."}},
    )
    async def get_latest(known_id: str = "") -> schemas.Preview | Response:
        """Return the overlays, poses and timing of the latest successful request."""
        return await worker.get_preview(known_id) or Response(status_code=HTTPStatus.NO_CONTENT)

    for path, (filename, media_type) in _PUBLIC_FILES.items():
        app.add_route(path, _create_file_endpoint(filename, media_type), include_in_schema=False)
    checked_app = TruncatedFormMiddleware(BodyLimitMiddleware(app))
    return BodyDrainMiddleware(AccessMiddleware(checked_app, policy, _PUBLIC_FILES))


def _create_file_endpoint(filename: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (Path(__file__).parent / filename).read_bytes()

    async def get_file(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return get_file


async def _check_repeated_fields(request: Request) -> None:
    """FastAPI would silently take the last value, for example one camera for the images of two."""
    form = await request.form()
    for name in form:
        if name not in _REPEATABLE_FIELDS and len(form.getlist(name)) > 1:
            raise RequestError.from_invalid_field(name, "is repeated. Give it once, for all images.")


async def _create_error_response(request: Request, error: Exception) -> Response:
    return _convert_error(error).to_response()


def _convert_error(error: Exception) -> RequestError:
    match error:
        case RequestError():
            return error
        case RequestValidationError():
            return _convert_validation_error(error)
        case HTTPException(status_code=HTTPStatus.BAD_REQUEST):
            return RequestError(error.status_code, "body", f"is not a valid multipart form. {error.detail}")
        case HTTPException():
            return RequestError(error.status_code, None, f"{error.detail}. See /openapi.json.", error.headers)
        case ClientDisconnect():
            return RequestError(HTTPStatus.BAD_REQUEST, None, "The client has disconnected.")
    return RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, None, "An internal error occurred. See the server's log.")


def _convert_validation_error(error: RequestValidationError) -> RequestError:
    # An unknown field is reported first, since it is usually the misspelling of a missing one.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    field = str(problem["loc"][:2][-1])
    match problem["type"]:
        case "extra_forbidden":
            message = f"is not a field of the form, which has: {', '.join(EstimateForm.model_fields)}."
        case "missing":
            message = "is missing. Send a multipart form with the files image and camera."
        case "too_long":
            message = f"has over {limits.MAX_IMAGE_COUNT} files, the limit for a request."
        case _ if field in _FILE_FIELDS:
            message = f"must be an uploaded file, not text or a path. With curl, write -F {field}=@FILE."
        case _:
            message = f"{problem['msg']}."
    return RequestError.from_invalid_field(field, message)
