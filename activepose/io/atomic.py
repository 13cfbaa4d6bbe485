"""Atomic creation of files and directories: a reader never sees partly written output."""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from activepose.errors import JobError, UserError
from activepose.io.lock import lock_directory

PARTIAL_SUFFIX = ".partial"  # Marks a file or directory that is still being written.
_BACKUP_SUFFIX = ".old"
_STAGING_NAME = "new"
_JOURNAL_FILENAME = ".journal.json"  # Lists the staged entries while they are moved into an existing directory.
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # No space, over quota, over the file size limit.


class DiskFullError(JobError):
    """A write failed for lack of space."""


@contextmanager
def report_disk_full(path: Path | str, hint: str = "Free some space") -> Iterator[None]:
    """Report a lack of space inside the block as an error about `path`. Other errors propagate unchanged.

    Args:
        path: The output as the user named it. If blocks are nested, the outermost is reported.
        hint: The remedy, which the message follows with the advice to run the command again.

    Raises:
        DiskFullError: The disk or the quota is full, or a file size limit was reached.
    """
    try:
        yield
    except (OSError, DiskFullError) as error:
        if isinstance(error, OSError) and error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise DiskFullError(f"{path}: the disk is full. {hint}, then run the same command again.") from None


def write_atomic(path: Path, data: bytes | memoryview) -> None:
    """Write `data` to a temporary file beside `path`, flush it to disk, and rename it to `path`.

    A file that is replaced does not become more accessible to the group or to other users.

    Raises:
        DiskFullError: The disk is full. An existing file at `path` is unchanged.
        OSError: The write failed for another reason. An existing file is unchanged too.
    """
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    mode = path.stat().st_mode & 0o666 | 0o600 if path.exists() else 0o666
    try:
        with report_disk_full(path):
            with open(partial_path, "wb", opener=partial(os.open, mode=mode)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomic(
    output_directory: Path, *, check_replaceable: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Provide a staging directory whose contents become `output_directory` when the block succeeds.

    If the block or the final rename fails, `output_directory` keeps its earlier contents. An existing empty directory
    is filled in place, since it may be a mount point or the working directory. What a killed call left behind is
    removed first.

    Args:
        output_directory: The destination. It must be new or empty, unless `check_replaceable` is given.
        check_replaceable: Permits replacing a non-empty directory. It receives `output_directory`, which may not
            exist, and raises if the contents must be kept. It is called before the block, and again just before the
            swap (not when filling in place, which replaces nothing).

    Yields:
        The empty staging directory. Its parent is a temporary directory that may hold the caller's intermediate files.

    Raises:
        UserError: `output_directory` is a file, is not empty, is being written, or cannot be written.
        DiskFullError: The disk is full.
    """
    try:
        with report_disk_full(output_directory):
            yield from _stage_directory(output_directory, check_replaceable)
    except OSError as error:
        raise UserError(f"{output_directory}: cannot be written: {error.strerror}. Choose another directory.") from None


def clean_up_killed_writes(output_directory: Path) -> None:
    """Undo every `create_directory_atomic` of `output_directory` whose process was killed before it had finished.

    Raises:
        UserError: A running process is writing `output_directory`.
    """
    target = output_directory.resolve()
    name_pattern = rf"\.{re.escape(target.name)}\.\w+{re.escape(PARTIAL_SUFFIX)}"
    for temporary_directory in [path for parent in (target.parent, target) for path in parent.glob(".*/")]:
        if not re.fullmatch(name_pattern, temporary_directory.name) or temporary_directory.is_symlink():
            continue
        with lock_directory(temporary_directory, reported_path=output_directory):
            staging_directory = temporary_directory / _STAGING_NAME
            backup = temporary_directory.with_suffix(_BACKUP_SUFFIX)
            if not staging_directory.exists():  # The swap was complete.
                shutil.rmtree(backup, ignore_errors=True)
            elif backup.exists() and not target.exists():
                backup.rename(target)
            elif any(staging_directory.iterdir()):
                _roll_back_move(staging_directory, target)
        shutil.rmtree(temporary_directory)


def _stage_directory(output_directory: Path, check_replaceable: Callable[[Path], None] | None) -> Iterator[Path]:
    clean_up_killed_writes(output_directory)
    if check_replaceable is not None:
        check_replaceable(output_directory)
    target = output_directory.resolve()
    is_empty_directory = target.is_dir() and not any(target.iterdir())
    may_replace = check_replaceable is not None and target.is_dir()
    if target.exists() and not (is_empty_directory or may_replace):
        raise UserError(f"{output_directory} exists and is not an empty directory. Choose a new or empty one.")

    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(
            suffix=PARTIAL_SUFFIX, prefix=f".{target.name}.", dir=target if is_empty_directory else target.parent
        ) as temporary_name,
        lock_directory(Path(temporary_name), reported_path=output_directory),
    ):
        temporary_directory = Path(temporary_name)
        staging_directory = temporary_directory / _STAGING_NAME
        staging_directory.mkdir()
        yield staging_directory

        if is_empty_directory:
            _move_entries(staging_directory, target)
            return
        if check_replaceable is not None:
            check_replaceable(output_directory)
        if check_replaceable is not None and target.is_dir():
            # The backup is outside the temporary directory, so that it survives even a failed rollback.
            _replace_directory(staging_directory, target, temporary_directory.with_suffix(_BACKUP_SUFFIX))
        else:
            staging_directory.rename(target)


def _move_entries(source: Path, target: Path) -> None:
    """Move every entry of `source` into `target` without overwriting any. On failure, move them all back."""
    names = sorted(path.name for path in source.iterdir())
    write_atomic(source.with_name(_JOURNAL_FILENAME), json.dumps(names).encode())
    try:
        for name in names:
            if (target / name).exists(follow_symlinks=False):
                raise FileExistsError(errno.EEXIST, f"another process created {name} in it")
            (source / name).rename(target / name)
    except BaseException:
        _roll_back_move(source, target)
        raise


def _roll_back_move(source: Path, target: Path) -> None:
    """Return to `source` the entries that an interrupted `_move_entries` has moved, if one was started."""
    journal_path = source.with_name(_JOURNAL_FILENAME)
    if not journal_path.exists():
        return
    missing_names = set(json.loads(journal_path.read_bytes())) - {path.name for path in source.iterdir()}
    for path in list(target.iterdir()):
        if path.name in missing_names:
            path.rename(source / path.name)
    journal_path.unlink()


def _replace_directory(source: Path, target: Path, backup: Path) -> None:
    """Rename `source` to `target`, keeping the old `target` at `backup` until that has succeeded."""
    try:
        target.rename(backup)
        source.rename(target)
    except BaseException:
        if backup.exists() and not target.exists():
            backup.rename(target)
        raise
    shutil.rmtree(backup, ignore_errors=True)
