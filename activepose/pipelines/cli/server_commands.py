"""The command that needs the `serve` extra."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from activepose.errors import UserError
from activepose.pipelines.cli.model_commands import DeviceOption
from activepose.pipelines.server.limits import DEFAULT_QUEUE_LENGTH

app = typer.Typer()


@app.command("serve")
def run_serve(
    model: Annotated[Path, Argument(description="A model directory.")],
    host: Annotated[str, Option(description="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(description="The TCP port, or 0 for any free one.")] = 8000,
    token_path: Annotated[
        Path | None,
        Option("--token-file", metavar="FILE", description="Holds the token. The default is $ACTIVEPOSE_TOKEN."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        Option("--allowed-host", metavar="NAME", description="Another DNS name of this server. May be repeated."),
    ] = None,
    queue_length: Annotated[
        int, Option(description='How many requests may wait. Further ones are answered "busy".')
    ] = DEFAULT_QUEUE_LENGTH,
    device: DeviceOption = "cpu",
) -> None:
    """Keep a model loaded, and estimate poses for HTTP clients and for a web page."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise UserError(
            f"The server requires the serve extra. Run: {sys.executable} -m pip install 'activepose[serve]'"
        )
    from activepose.pipelines.server.run import serve

    serve(
        model,
        host=host,
        port=port,
        token=_read_token(token_path),
        allowed_hosts=allowed_hosts or (),
        queue_length=queue_length,
        device=device,
    )


def _read_token(token_path: Path | None) -> str | None:
    """No option takes the token itself, since other users can read a command line."""
    from activepose.io.documents import read_text
    from activepose.pipelines.server.client import TOKEN_VARIABLE

    if token_path is not None:
        return read_text(token_path).strip()
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None
