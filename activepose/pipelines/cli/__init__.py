"""The `activepose` command. Each subcommand imports what it calls when it runs, so that `--help` is fast."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from activepose import __version__
from activepose.errors import ActivePoseError, JobError, UserError
from activepose.pipelines.cli import (
    bag_commands,
    calibration_commands,
    cluster_commands,
    conversion_commands,
    data_commands,
    estimate_command,
    model_commands,
    robot_commands,
    scene_commands,
    server_commands,
    training_commands,
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(scene_commands.app)
app.add_typer(data_commands.app)
app.add_typer(conversion_commands.app)
app.add_typer(bag_commands.app)
app.add_typer(training_commands.app)
app.add_typer(model_commands.app)
app.add_typer(estimate_command.app)
app.add_typer(server_commands.app)
app.add_typer(robot_commands.app)
app.add_typer(calibration_commands.app, name="calibrate")
app.add_typer(cluster_commands.app)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a progress bar replaces while it is displayed."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_LOG_HANDLER = _StderrHandler()


def configure_logging() -> None:
    """Send the package's log records of level INFO and above to standard error. Repeated calls have no effect."""
    package_logger = logging.getLogger("activepose")
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(_LOG_HANDLER)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"activepose {__version__}")
        raise typer.Exit


@app.callback()
def _initialize_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, description="Show the version.")
    ] = False,
) -> None:
    """From a CAD file to a pose estimator for a robot cell, with no labeled images."""
    configure_logging()


def main() -> None:
    """Run the command in `sys.argv`. Invalid input exits with status 2, a failed job with 1, and Ctrl-C with 130."""
    # SystemExit unwinds the stack, so that context managers stop their workers.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        _run_command()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except UserError as error:
        _exit_with_error(format_error(error, sys.argv[1:]), exit_status=2)
    except JobError as error:
        _exit_with_error(format_error(error, sys.argv[1:]), exit_status=1)
    except OSError as error:
        if error.filename is None:
            raise
        _exit_with_error(f"{error.filename}: {error.strerror}. Check the path and its permissions.", exit_status=2)


def format_error(error: ActivePoseError, arguments: Sequence[str]) -> str:
    """Prefix an error's message with the flags of the parameters that it names.

    Args:
        error: The error that the command raised.
        arguments: The command line, without the program name.

    Returns:
        The message. A parameter that the command has no flag for adds nothing to it.
    """
    command: Any = typer.main.get_command(app)
    for argument in arguments:
        if argument not in getattr(command, "commands", {}):
            break
        command = command.commands[argument]
    flags = [
        max(option.opts, key=len)
        for option in command.params
        if option.name in error.parameters and option.param_type_name == "option"
    ]
    return f"{', '.join(flags)}: {error}" if flags else str(error)


def _run_command() -> None:
    try:
        try:
            app(prog_name="activepose")
        finally:
            _flush_stdout()
    except OSError as error:
        from activepose.io.atomic import report_disk_full  # Not at the top, so that `--help` does not load filelock.

        with report_disk_full(error.filename or "activepose"):
            raise


def _flush_stdout() -> None:
    """Flush now, since a failure at interpreter shutdown prints the exception and gives status 120."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Discards what is still buffered.
        if not isinstance(error, BrokenPipeError):
            raise


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(exit_status)
