"""Decide what an export may replace: never other files, and another run's model only on request or after a backup."""

import hashlib
import logging
from pathlib import Path

from activepose.errors import UserError
from activepose.estimation.dense.confidence import CONFIDENCE_FILENAME
from activepose.estimation.metadata import (
    DETECTOR_FILENAME,
    GEOMETRY_FILENAME,
    NETWORK_FILENAME,
    QUANTIZED_FILENAMES,
    WEIGHTS,
    ModelMetadata,
)
from activepose.io.atomic import create_directory_atomic, write_atomic

# Relative to the run directory. Each line is the SHA-256 digest of a `model.json` that the run has exported.
EXPORT_LOG_PATH = Path("checkpoints", "exports.txt")
_MODEL_ENTRY_NAMES = {
    ModelMetadata.FILENAME,
    NETWORK_FILENAME,
    DETECTOR_FILENAME,
    *QUANTIZED_FILENAMES.values(),
    GEOMETRY_FILENAME,
    CONFIDENCE_FILENAME,
    WEIGHTS,
    "meshes",
}

_logger = logging.getLogger(__name__)


def check_model_directory_replaceable(model_directory: Path) -> None:
    """Check that `model_directory` is new, is empty, or contains only an earlier model.

    Raises:
        UserError: Writing a model there would delete other files.
    """
    if not model_directory.exists():
        return
    if model_directory.is_dir():
        names = {path.name for path in model_directory.iterdir()}
        if not names or (ModelMetadata.FILENAME in names and names <= _MODEL_ENTRY_NAMES):
            return
    raise UserError(f"{model_directory} exists and contains more than a model. Choose a new or empty directory.")


def contains_different_model(model_directory: Path, run_directory: Path) -> bool:
    """Return whether `model_directory` contains a model that the run in `run_directory` did not export."""
    has_model = (model_directory / ModelMetadata.FILENAME).is_file()
    return has_model and _compute_model_digest(model_directory) not in _read_export_log(run_directory)


def record_export(model_directory: Path, run_directory: Path) -> None:
    """Add the model in `model_directory` to the export log of the run in `run_directory`.

    Raises:
        DiskFullError: The disk is full.
    """
    digests = [*_read_export_log(run_directory), _compute_model_digest(model_directory)]
    log_path = run_directory / EXPORT_LOG_PATH
    log_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(log_path, "".join(f"{digest}\n" for digest in digests).encode())


def back_up_model(model_directory: Path) -> None:
    """Copy a model to `NAME.backup-DIGEST` beside its directory, unless that copy exists.

    Raises:
        UserError: The copy cannot be written.
        DiskFullError: The disk is full.
    """
    source = model_directory.resolve()
    backup_directory = source.with_name(f"{source.name}.backup-{_compute_model_digest(source)[:8]}")
    if not (backup_directory / ModelMetadata.FILENAME).exists():
        with create_directory_atomic(backup_directory) as staging_directory:
            # `shutil.copytree` would drop the errno of a full disk.
            source.copy(staging_directory.parent / "copy").rename(staging_directory)
    _logger.warning("The earlier model in %s is kept in %s.", model_directory, backup_directory)


def _compute_model_digest(model_directory: Path) -> str:
    """Identify a model by its metadata, which includes the digests of its graphs and weights."""
    return hashlib.sha256((model_directory / ModelMetadata.FILENAME).read_bytes()).hexdigest()


def _read_export_log(run_directory: Path) -> list[str]:
    log_path = run_directory / EXPORT_LOG_PATH
    return log_path.read_text().split() if log_path.is_file() else []
