"""The callbacks that write a run's outputs: the checkpoint, prediction images and the model directory."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import cv2
import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint, Timer
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from activepose.geometry.poses import Array
from activepose.io.atomic import clean_up_killed_writes
from activepose.training.checkpoints import AtomicCheckpointIO
from activepose.training.export import export_model
from activepose.training.model_replacement import EXPORT_LOG_PATH, check_model_directory_replaceable

LAST_CHECKPOINT_PATH = Path("checkpoints", "last.ckpt")  # Relative to the run directory.
DEFAULT_CHECKPOINT_SECONDS = 60.0
_DRAWN_EXAMPLE_COUNT = 8


def create_callbacks(
    run_directory: Path, model_directory: Path | None, checkpoint_seconds: float, overwrite: bool
) -> list[pl.Callback]:
    """Create the callbacks of every run.

    Args:
        run_directory: The trainer's `default_root_dir`.
        model_directory: Where to export the model. None selects `model` in `run_directory`.
        checkpoint_seconds: The interval between checkpoints.
        overwrite: Whether a model from another run is replaced without a backup.

    Returns:
        The callbacks.
    """
    return [
        _LastCheckpoint(run_directory, checkpoint_seconds),
        PredictionImageCallback(),
        ModelExportCallback(model_directory or run_directory / "model", run_directory, overwrite),
    ]


class ModelExportCallback(pl.Callback):
    """Write the model directory when training ends."""

    def __init__(self, model_directory: Path, run_directory: Path, overwrite: bool) -> None:
        self._model_directory = model_directory
        self._run_directory = run_directory
        self._overwrite = overwrite

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.is_global_zero:
            clean_up_killed_writes(self._model_directory)
        trainer.strategy.barrier()
        check_model_directory_replaceable(self._model_directory)  # Fail before training, not after it.

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        own_checkpoint_path = (self._run_directory / LAST_CHECKPOINT_PATH).resolve()
        is_resuming = trainer.ckpt_path is not None and Path(trainer.ckpt_path).resolve() == own_checkpoint_path
        if trainer.is_global_zero and not is_resuming:
            (self._run_directory / EXPORT_LOG_PATH).unlink(missing_ok=True)  # It lists an earlier run's models.

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            export_model(pl_module, trainer.datamodule, self._model_directory, self._run_directory, self._overwrite)


class PredictionImageCallback(pl.Callback):
    """Log the network's drawing of the first validation batch, to TensorBoard or as a JPEG file."""

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx > 0 or not trainer.is_global_zero or trainer.logger is None or trainer.sanity_checking:
            return
        image = pl_module.net.draw_predictions(_get_first_examples(batch), _get_first_examples(outputs))
        if isinstance(trainer.logger, TensorBoardLogger):
            trainer.logger.experiment.add_image("predictions", image, trainer.global_step, dataformats="HWC")
        else:
            log_directory = Path(trainer.logger.log_dir or trainer.default_root_dir)
            log_directory.mkdir(parents=True, exist_ok=True)
            _, encoded = cv2.imencode(".jpg", image[..., ::-1])
            (log_directory / f"predictions-{trainer.global_step:07d}.jpg").write_bytes(encoded.tobytes())


class TrainingProgressCallback(pl.Callback):
    """Report the progress of a run with a time limit, which Lightning's count of epochs does not show.

    Args:
        progress: Called after each step with the elapsed seconds, the time limit, and the step and its loss as text.
    """

    def __init__(self, progress: Callable[[float, float, str], None]) -> None:
        self._progress = progress

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        timer = next(callback for callback in trainer.callbacks if isinstance(callback, Timer))
        elapsed_seconds = timer.time_elapsed()
        loss = trainer.progress_bar_metrics.get("train/loss")
        state = f"step {trainer.global_step:,}" + ("" if loss is None else f", loss {loss:.2f}")
        self._progress(elapsed_seconds, elapsed_seconds + (timer.time_remaining() or 0.0), state)


class _LastCheckpoint(ModelCheckpoint):
    """Overwrite one checkpoint periodically, and when the run ends or is interrupted.

    Lightning uses the class name as the key of this callback's state in a checkpoint, so it must not change.
    """

    def __init__(self, run_directory: Path, interval_seconds: float) -> None:
        self._path = run_directory / LAST_CHECKPOINT_PATH
        self._is_training = False
        super().__init__(
            dirpath=self._path.parent,
            filename=self._path.stem,
            train_time_interval=timedelta(seconds=interval_seconds),
            enable_version_counter=False,
        )

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # A user's own plugin is kept.
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._is_training = True

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)
        self._is_training = False

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        # Before training starts, a resumed state may be only partly restored. With several ranks, saving is a
        # collective operation, which the other ranks might never join.
        if self._is_training and trainer.global_step and trainer.world_size == 1:
            self.on_train_end(trainer, pl_module)


def _get_first_examples(tensors: dict[str, Tensor]) -> dict[str, Array]:
    return {name: value[:_DRAWN_EXAMPLE_COUNT].cpu().numpy() for name, value in tensors.items()}
