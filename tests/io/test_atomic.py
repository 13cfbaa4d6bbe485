"""Atomic creation and replacement of files and directories."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from activepose.errors import JobError, UserError
from activepose.io.atomic import create_directory_atomic, write_atomic


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
    }


def check_only_model_files(directory):
    if any(path.suffix != ".onnx" for path in directory.glob("*")):
        raise UserError("not a model")


def fail_rename(monkeypatch, source_name, error):
    rename = Path.rename

    def rename_or_raise(source, destination):
        if source.name == source_name:
            raise error
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_or_raise)


@pytest.fixture
def model_directory(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "old.onnx").write_text("old")
    return directory


ORIGINAL_TREE = {"model": None, "model/old.onnx": "old"}
DISK_FULL_ERROR = OSError(errno.ENOSPC, "No space left on device")


def test_replaced_private_file_stays_private(tmp_path):
    path = tmp_path / "cell.yaml"
    path.touch(0o600)
    write_atomic(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_failed_write_keeps_existing_file(tmp_path, model_directory, monkeypatch):
    def raise_disk_full(descriptor):
        raise DISK_FULL_ERROR

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(JobError, match=r"old\.onnx: the disk is full"):
        write_atomic(model_directory / "old.onnx", b"new")
    assert read_tree(tmp_path) == ORIGINAL_TREE


@pytest.mark.parametrize("check", [None, check_only_model_files])
def test_new_directory_appears_only_after_block(tmp_path, check):
    with create_directory_atomic(tmp_path / "model", check_replaceable=check) as staging_directory:
        (staging_directory / "new.onnx").write_text("new")
        (staging_directory.parent / "intermediate").write_text("temporary")
        assert not (tmp_path / "model").exists()
    assert read_tree(tmp_path) == {"model": None, "model/new.onnx": "new"}


@pytest.mark.parametrize("check", [None, check_only_model_files])
def test_empty_directory_is_filled_in_place(tmp_path, check):
    inode = tmp_path.stat().st_ino
    with create_directory_atomic(tmp_path, check_replaceable=check) as staging_directory:
        (staging_directory / "new.onnx").write_text("new")
    assert read_tree(tmp_path) == {"new.onnx": "new"}
    assert tmp_path.stat().st_ino == inode


def test_filling_in_place_does_not_overwrite_concurrent_file(tmp_path):
    with pytest.raises(UserError, match="another process created b"), create_directory_atomic(tmp_path) as staging:
        (staging / "a").write_text("staged")
        (staging / "b").write_text("staged")
        (tmp_path / "b").write_text("concurrent")
    assert read_tree(tmp_path) == {"b": "concurrent"}


@pytest.mark.parametrize(("name", "check"), [("model", None), ("model/old.onnx", check_only_model_files)])
def test_existing_output_is_rejected_before_block(tmp_path, model_directory, name, check):
    with (
        pytest.raises(UserError, match="not an empty directory"),
        create_directory_atomic(tmp_path / name, check_replaceable=check),
    ):
        pytest.fail("the block ran")
    assert read_tree(tmp_path) == ORIGINAL_TREE


def test_replaceable_directory_is_replaced(tmp_path, model_directory):
    with create_directory_atomic(model_directory, check_replaceable=check_only_model_files) as staging_directory:
        (staging_directory / "new.onnx").write_text("new")
        assert read_tree(model_directory) == {"old.onnx": "old"}
    assert read_tree(tmp_path) == {"model": None, "model/new.onnx": "new"}


def test_replaceability_is_checked_before_block(model_directory):
    (model_directory / "notes.txt").write_text("keep")
    with (
        pytest.raises(UserError, match="not a model"),
        create_directory_atomic(model_directory, check_replaceable=check_only_model_files),
    ):
        pytest.fail("the block ran")


def test_replaceability_is_checked_again_before_swap(tmp_path, model_directory):
    with (
        pytest.raises(UserError, match="not a model"),
        create_directory_atomic(model_directory, check_replaceable=check_only_model_files),
    ):
        (model_directory / "notes.txt").write_text("keep")
    assert read_tree(tmp_path) == ORIGINAL_TREE | {"model/notes.txt": "keep"}


def test_failure_in_block_keeps_old_directory(tmp_path, model_directory):
    with (
        pytest.raises(JobError, match="disk is full"),
        create_directory_atomic(model_directory, check_replaceable=check_only_model_files),
    ):
        raise DISK_FULL_ERROR
    assert read_tree(tmp_path) == ORIGINAL_TREE


@pytest.mark.parametrize(
    ("error", "expected_type"), [(DISK_FULL_ERROR, JobError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_failed_swap_restores_old_directory(tmp_path, model_directory, monkeypatch, error, expected_type):
    fail_rename(monkeypatch, "new", error)
    with (
        pytest.raises(expected_type),
        create_directory_atomic(model_directory, check_replaceable=check_only_model_files),
    ):
        pass
    assert read_tree(tmp_path) == ORIGINAL_TREE


def test_disk_full_error_names_output_instead_of_staging_directory(tmp_path, monkeypatch):
    fail_rename(monkeypatch, "new", DISK_FULL_ERROR)
    with pytest.raises(JobError) as raised, create_directory_atomic(tmp_path / "model"):
        pass
    assert str(raised.value).startswith(f"{tmp_path / 'model'}: the disk is full")


KILLED_WRITER_SCRIPT = """
import os, signal, sys
from pathlib import Path
from activepose.io.atomic import create_directory_atomic

rename = Path.rename
def rename_or_kill(source, destination):
    if source.name == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(source, destination)
Path.rename = rename_or_kill

with create_directory_atomic(Path(sys.argv[1]), check_replaceable=lambda directory: None) as staging_directory:
    for name in "ab":
        (staging_directory / name).write_text("killed")
"""


def run_killed_writer(output_directory, source_name):
    """Write the files a and b in a process that gets SIGKILL just before it renames `source_name`."""
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, output_directory, source_name], check=False)
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("exists", "source_name"), [(False, "new"), (True, "a"), (True, "b")])
def test_rerun_after_sigkill_succeeds_and_leaves_only_its_output(tmp_path, exists, source_name):
    if exists:
        (tmp_path / "out").mkdir()
    run_killed_writer(tmp_path / "out", source_name)
    with create_directory_atomic(tmp_path / "out") as staging_directory:
        (staging_directory / "c").write_text("rerun")
    assert read_tree(tmp_path) == {"out": None, "out/c": "rerun"}


def test_old_directory_is_restored_after_sigkill_during_swap(tmp_path, model_directory):
    run_killed_writer(model_directory, "new")
    with pytest.raises(UserError, match="not an empty directory"), create_directory_atomic(model_directory):
        pass
    assert read_tree(tmp_path) == ORIGINAL_TREE


def test_staging_directory_of_running_writer_is_kept(tmp_path):
    with create_directory_atomic(tmp_path) as staging_directory:
        (staging_directory / "a").write_text("first")
        with pytest.raises(UserError, match="being written by another job"), create_directory_atomic(tmp_path):
            pass
    assert read_tree(tmp_path) == {"a": "first"}
