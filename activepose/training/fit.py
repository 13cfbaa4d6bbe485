"""Train and export a model on one device, from a typed config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from activepose.errors import UserError
from activepose.training.backbones import DEFAULT_BACKBONE
from activepose.training.batch_scaling import DEFAULT_BATCH_SIZE
from activepose.training.callbacks import (
    DEFAULT_CHECKPOINT_SECONDS,
    LAST_CHECKPOINT_PATH,
    TrainingProgressCallback,
    create_callbacks,
)
from activepose.training.checkpoints import read_network_name
from activepose.training.data_module import PoseDataModule
from activepose.training.disk_full import report_library_disk_full
from activepose.training.module import PoseModule
from activepose.training.slurm import create_standalone_environment
from activepose.training.trainer_setup import (
    configure_allocator,
    propagate_keyboard_interrupt,
    read_trainer_defaults,
    select_fastest_precision,
    select_validation_interval,
    suppress_lightning_warnings,
)


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """The settings of `fit`. Training ends at `max_steps` or `max_seconds`, or without either after 10 epochs.

    Attributes:
        dataset_directories: Datasets of one scene. Repeating a directory increases its weight.
        run_directory: Receives the logs and the checkpoint.
        model_directory: The model directory to write. None selects `model` in `run_directory`.
        overwrite: Whether a model from another run in `model_directory` is replaced without a backup.
        network: As `model.network`. None selects that of the checkpoint when resuming, and otherwise `dense`.
        backbone: The timm model name.
        weights: Whether to download pretrained weights, or a file from `fetch_weights`.
        start_from: The directory of a dense model to fine-tune.
        learning_rate: The peak learning rate. None selects the network's default, scaled to a selected batch size.
        batch_size: Images in a step. None selects the size for the network and the hardware.
        max_steps: The limit on optimizer steps.
        max_seconds: The limit on training time, including that before an interruption.
        max_validation_batches: The limit on batches in each validation. 0 disables validation, and None is no limit.
        resume: Whether to continue from the checkpoint in `run_directory`.
        seed: Seeds the initial weights, the order of the examples and the augmentation.
        progress: With `max_seconds`, replaces Lightning's progress bar. See `TrainingProgressCallback`.
    """

    dataset_directories: Sequence[Path]
    run_directory: Path
    model_directory: Path | None = None
    overwrite: bool = False
    network: str | None = None
    backbone: str = DEFAULT_BACKBONE
    weights: bool | Path = True
    start_from: Path | None = None
    learning_rate: float | None = None
    batch_size: int | None = DEFAULT_BATCH_SIZE
    max_steps: int | None = None
    max_seconds: float | None = None
    max_validation_batches: int | None = None
    resume: bool = False
    seed: int = 0
    progress: Callable[[float, float, str], None] | None = None


def fit(config: FitConfig) -> pl.Trainer:
    """Train a network and export it, with the trainer defaults of `activepose train`.

    Args:
        config: The settings.

    Returns:
        The trainer after the run.

    Raises:
        UserError: A setting or a dataset is invalid, `resume` is set and there is no checkpoint, or it is not set and
            there is one.
        JobError: The disk is full. The last complete checkpoint is kept.
    """
    checkpoint_path = config.run_directory / LAST_CHECKPOINT_PATH
    if config.resume and not checkpoint_path.is_file():
        raise UserError(f"resume is set, but {checkpoint_path} does not exist.")
    if not config.resume and checkpoint_path.exists():
        raise UserError(f"{checkpoint_path} is from an earlier run. Set resume, or choose another run_directory.")
    stored_network = read_network_name(checkpoint_path) if config.resume else None
    network = config.network or stored_network
    configure_allocator()
    pl.seed_everything(config.seed, workers=True)
    module = PoseModule(
        network=network,
        backbone=config.backbone,
        weights=config.weights if isinstance(config.weights, bool) else str(config.weights),
        learning_rate=config.learning_rate,
        start_from=None if config.start_from is None else str(config.start_from),
    )
    directories = [str(directory) for directory in config.dataset_directories]
    data_module = PoseDataModule(directories, network=network, batch_size=config.batch_size)
    with suppress_lightning_warnings(), propagate_keyboard_interrupt(), report_library_disk_full(config.run_directory):
        trainer = _create_trainer(config)
        trainer.fit(module, datamodule=data_module, ckpt_path=checkpoint_path if config.resume else None)
    return trainer


def _create_trainer(config: FitConfig) -> pl.Trainer:
    options: dict[str, Any] = read_trainer_defaults() | {
        "default_root_dir": config.run_directory,
        "devices": 1,
        "plugins": [create_standalone_environment()],
        "precision": select_fastest_precision("auto"),
        "limit_val_batches": config.max_validation_batches,
        "check_val_every_n_epoch": select_validation_interval(),
        "callbacks": create_callbacks(
            config.run_directory, config.model_directory, DEFAULT_CHECKPOINT_SECONDS, config.overwrite
        ),
    }
    if config.max_steps is not None:
        options |= {"max_steps": config.max_steps, "max_epochs": -1}
    if config.max_seconds is not None:
        options |= {"max_time": timedelta(seconds=config.max_seconds), "max_epochs": -1}
        if config.progress is not None:
            options["enable_progress_bar"] = False
            options["callbacks"].append(TrainingProgressCallback(config.progress))
    return pl.Trainer(**options)
