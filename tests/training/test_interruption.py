"""A full disk, Ctrl-C and SIGKILL during training."""

import errno
import os
import resource
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from activepose.errors import JobError, UserError
from activepose.pipelines.cli import main
from activepose.pipelines.learn import learn
from activepose.training.backbones import fetch_weights
from activepose.training.disk_full import report_library_disk_full
from activepose.training.module import PoseModule

RESUME_ARGUMENTS = ("--ckpt_path=last", "--trainer.max_steps=4")


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "run/checkpoints/last.ckpt"


@pytest.mark.slow
def test_saving_never_writes_into_the_previous_checkpoint(run_fit, checkpoint_path, monkeypatch):
    """A file that is never modified is whole whenever the process is killed."""
    run_fit()
    expected_content = checkpoint_path.read_bytes()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_file_system, checkpoint_path.open("rb") as previous_file:
        monkeypatch.setattr(tempfile, "tempdir", other_file_system)
        run_fit(*RESUME_ARGUMENTS)
        assert previous_file.read() == expected_content
    assert torch.load(checkpoint_path)["global_step"] == 4


@pytest.mark.slow
def test_full_disk_keeps_the_previous_checkpoint(run_fit, checkpoint_path):
    run_fit()
    expected_files = {path: path.read_bytes() for path in checkpoint_path.parent.iterdir()}
    with limit_file_size(checkpoint_path.stat().st_size // 2), pytest.raises(JobError, match="the disk is full"):
        run_fit(*RESUME_ARGUMENTS)
    assert {path: path.read_bytes() for path in checkpoint_path.parent.iterdir()} == expected_files


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_full_disk_in_the_tensorboard_thread_is_a_job_error(run_fit, tmp_path, monkeypatch):
    def redirect_event_file(module, *arguments):
        (event_path,) = tmp_path.rglob("events.out.*")
        module.logger.experiment.flush()
        event_path.unlink()
        event_path.symlink_to("/dev/full")

    monkeypatch.setattr(PoseModule, "on_train_epoch_start", redirect_event_file)
    with pytest.raises(JobError, match="run: the disk is full"):
        run_fit()


@pytest.mark.slow
@pytest.mark.usefixtures("skip_export")
def test_ctrl_c_exits_with_130_and_saves_the_checkpoint(make_arguments, checkpoint_path, tmp_path, monkeypatch):
    monkeypatch.setattr(PoseModule, "on_train_batch_end", Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(sys, "argv", ["activepose", "train", "fit", *make_arguments(tmp_path / "run")])
    interrupt_handler = signal.getsignal(signal.SIGINT)
    termination_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as exit_info:
        main()
    signal.signal(signal.SIGTERM, termination_handler)
    assert exit_info.value.code == 130
    assert signal.getsignal(signal.SIGINT) == interrupt_handler
    assert torch.load(checkpoint_path)["global_step"] == 1


def test_empty_checkpoint_is_rejected(run_fit, checkpoint_path):
    checkpoint_path.parent.mkdir(parents=True)
    checkpoint_path.touch()
    with pytest.raises(UserError, match=r"last\.ckpt is corrupt"):
        run_fit(*RESUME_ARGUMENTS)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("No space left on device (os error 28)")]
)
def test_full_download_cache_is_a_job_error(error, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.create_model", Mock(side_effect=error))
    with pytest.raises(JobError, match="the disk is full"):
        fetch_weights("resnet18.tv_in1k", tmp_path / "weights.safetensors")


def test_full_disk_at_the_start_of_learn_is_a_job_error(tmp_path, monkeypatch):
    monkeypatch.setattr("activepose.pipelines.learn._check_weights", Mock())
    monkeypatch.setattr("activepose.pipelines.learn.measure_raster_image_count", Mock(return_value=40))
    with pytest.raises(JobError, match=r"model\.learning.*: the disk is full"), limit_file_size(0):
        learn("gripper", tmp_path / "model")


def test_other_library_errors_propagate():
    with pytest.raises(RuntimeError, match="out of memory"), report_library_disk_full(Path("run")):
        raise RuntimeError("out of memory")
