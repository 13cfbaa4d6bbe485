"""`learn`: generate a dataset, train, export and test a model within a wall-time budget."""

import shutil
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from activepose.arguments import validate_arguments
from activepose.errors import UserError
from activepose.estimation.metadata import MethodName
from activepose.estimation.methods import ESTIMATOR_CLASSES
from activepose.generator.planning import make_generation_config, make_job
from activepose.generator.run import generate
from activepose.io.atomic import clean_up_killed_writes, write_atomic
from activepose.io.lock import lock_directory
from activepose.pipelines.confidence import calibrate_confidence
from activepose.pipelines.learn_budget import (
    estimate_blender_image_count,
    measure_raster_image_count,
    select_crop_factor,
)
from activepose.pipelines.progress import open_progress_bar, open_time_progress_bar
from activepose.rendering.blender.environment import install_blender
from activepose.scenes.loading import load_scene
from activepose.scenes.scene import Scene

type RendererChoice = Literal["raster", "blender", "mixed"]

MIN_MINUTES = 1.0
MAX_MINUTES = 7 * 24 * 60.0
_BLENDER_TIME_FRACTIONS: dict[RendererChoice, float] = {"raster": 0.0, "mixed": 0.2, "blender": 0.4}
_MAX_CROPPED_PARTS = 2  # More parts do not increase the number of crops for each image.
_VALIDATION_BATCH_COUNT = 4
_RESERVED_SECONDS = 26.0  # For starting Python and Lightning, the last validation, and the export.
_TESTING_TIME_FRACTION = 0.04
_TESTING_SECONDS_RANGE = (8.0, 600.0)
_CALIBRATION_FIT_SECONDS = 2.0

# Entries of the work directory.
_PLAN_FILENAME = "plan.json"
_RASTER_DIRECTORY_NAME = "data"
_BLENDER_DIRECTORY_NAME = "blender"


@dataclass(frozen=True)
class _MethodSettings:
    network: str
    raster_time_fraction: float
    crops_per_part: float  # For each image.


_METHOD_SETTINGS: dict[MethodName, _MethodSettings] = {
    "dense": _MethodSettings(network="dense", raster_time_fraction=0.12, crops_per_part=1.5),
    "itdr": _MethodSettings(network="glimpse", raster_time_fraction=0.1, crops_per_part=0.0),
}


class _Plan(BaseModel):
    """`plan.json`. It is fixed when a run starts, so that a resumed run has the same data and schedule."""

    minutes: float
    seed: int
    images: int  # From the rasterizer.
    method: MethodName = "itdr"
    renderer: RendererChoice = "raster"
    blender_images: int = 0
    crop_factor: int = 1  # Multiplies the rasterized images' crops, with extra views if it is over 1.
    training_seconds: float | None = None


@validate_arguments
def learn(
    scene: Scene | Path | str,
    out: Path | str,
    *,
    method: MethodName = "dense",
    minutes: float = 20.0,
    renderer: RendererChoice = "raster",
    seed: int = 0,
    weights: Path | None = None,
    work: Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Train a model on rendered images. After an interruption, the same call resumes.

    It ends with `calibrate_confidence`. Its progress and that report go to standard error.

    Args:
        scene: A scene, a scene file, or the name of a built-in scene.
        out: The model directory to write.
        method: The estimation method.
        minutes: The wall time for rendering, training, export and testing together.
        renderer: The source of the images. `mixed` uses both the rasterizer and Blender.
        seed: Seeds the images and the training.
        weights: A file from `fetch_weights`. By default the backbone's weights are downloaded.
        work: A directory that keeps the images, logs and checkpoint. By default they go next to `out`, and are deleted
            when the run succeeds.
        overwrite: Whether to replace a model in `out` that is not from the run in the work directory.

    Returns:
        The absolute path of `out`.

    Raises:
        UserError: An argument is invalid, `out` has other files or a different model, or the work directory has other
            files or a run with other arguments.
        JobError: The disk is full, or a worker process failed. The same call resumes.
    """
    from activepose.training.disk_full import report_library_disk_full

    min_testing_seconds, max_testing_seconds = _TESTING_SECONDS_RANGE
    testing_seconds = min(max_testing_seconds, max(min_testing_seconds, 60 * minutes * _TESTING_TIME_FRACTION))
    deadline = time.monotonic() + 60 * minutes - _RESERVED_SECONDS - testing_seconds - _CALIBRATION_FIT_SECONDS
    _validate_arguments(method, minutes, renderer)
    scene = scene if isinstance(scene, Scene) else load_scene(scene)
    model_directory = Path(out).resolve()
    work_directory = Path(work or model_directory.with_name(f"{model_directory.name}.learning"))
    _check_model_directory(model_directory, work_directory, overwrite)
    _check_work_directory(work_directory, model_directory)
    if renderer != "raster":
        install_blender()
    image_size = ESTIMATOR_CLASSES[method].compute_training_image_size(scene)
    crops_per_image = _METHOD_SETTINGS[method].crops_per_part * min(_MAX_CROPPED_PARTS, len(scene.parts))
    _check_weights(weights)

    raster_seconds = 0.0 if renderer == "blender" else 60 * minutes * _METHOD_SETTINGS[method].raster_time_fraction
    crop_factor = select_crop_factor(scene)
    raster_config = make_generation_config(
        scene, "raster", image_size, seed, close_ups=crop_factor * crops_per_image, extra_views=crop_factor > 1
    )
    raster_image_count = measure_raster_image_count(raster_seconds, make_job(scene, raster_config))
    blender_seconds = 60 * minutes * _BLENDER_TIME_FRACTIONS[renderer]
    requested_plan = _Plan(
        minutes=minutes,
        seed=seed,
        images=0 if renderer == "blender" else raster_image_count,
        method=method,
        renderer=renderer,
        crop_factor=crop_factor,
        blender_images=estimate_blender_image_count(blender_seconds, image_size, crops_per_image),
    )
    with report_library_disk_full(work_directory):
        work_directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(work_directory):
            plan = _load_or_store_plan(requested_plan, work_directory)
            _generate_datasets(plan, scene, image_size, crops_per_image, work_directory)
            _train_model(plan, deadline, weights, work_directory, model_directory, overwrite)
            report = calibrate_confidence(model_directory, minutes=testing_seconds / 60, seed=seed)
    if work is None:
        shutil.rmtree(work_directory)
    print(report.table, report.summary, sep="\n", file=sys.stderr)
    return model_directory


def _validate_arguments(method: MethodName, minutes: float, renderer: RendererChoice) -> None:
    if not MIN_MINUTES <= minutes <= MAX_MINUTES:
        raise UserError(
            f"minutes must be between {MIN_MINUTES:g} and {MAX_MINUTES:g}, got {minutes:g}.", parameters=["minutes"]
        )
    for name, value, choices in (("method", method, _METHOD_SETTINGS), ("renderer", renderer, _BLENDER_TIME_FRACTIONS)):
        if value not in choices:
            raise UserError(f"{name} must be one of {', '.join(choices)}, got {value!r}.", parameters=[name])


def _check_model_directory(model_directory: Path, work_directory: Path, overwrite: bool) -> None:
    from activepose.training.model_replacement import check_model_directory_replaceable, contains_different_model

    clean_up_killed_writes(model_directory)
    check_model_directory_replaceable(model_directory)
    if not overwrite and contains_different_model(model_directory, work_directory):
        raise UserError(
            f"{model_directory} already contains a model. Choose a new directory, or set overwrite to replace it.",
            parameters=["out", "overwrite"],
        )


def _check_weights(weights: Path | None) -> None:
    """Fail before rendering if the backbone's weights cannot be loaded."""
    from activepose.training.backbones import DEFAULT_BACKBONE, create_backbone

    create_backbone(DEFAULT_BACKBONE, True if weights is None else str(weights))


def _check_work_directory(work_directory: Path, model_directory: Path) -> None:
    has_other_files = not (work_directory / _PLAN_FILENAME).exists() and any(work_directory.glob("[!.]*"))
    if has_other_files or work_directory.resolve().is_relative_to(model_directory):
        raise UserError(
            f"{work_directory} cannot be the work directory. Set work to a new directory outside {model_directory}.",
            parameters=["work"],
        )


def _load_or_store_plan(requested_plan: _Plan, work_directory: Path) -> _Plan:
    """Return the plan of an interrupted run with the same arguments, or store `requested_plan` if there is no run."""
    plan_path = work_directory / _PLAN_FILENAME
    if not plan_path.exists():
        write_atomic(plan_path, requested_plan.model_dump_json().encode())
        return requested_plan
    plan = _Plan.model_validate_json(plan_path.read_bytes())
    argument_names = {"method", "minutes", "renderer", "seed"}
    if plan.model_dump(include=argument_names) != requested_plan.model_dump(include=argument_names):
        raise UserError(
            f"{work_directory} contains a run with --method {plan.method} --minutes {plan.minutes:g} "
            f"--renderer {plan.renderer} --seed {plan.seed}. Use those values to resume it, or delete that directory."
        )
    return plan


def _generate_datasets(
    plan: _Plan, scene: Scene, image_size: tuple[int, int], crops_per_image: float, work_directory: Path
) -> None:
    with open_progress_bar("images") as progress:
        generate_images = partial(generate, scene, size=image_size, close_ups=crops_per_image, progress=progress)
        if plan.images:
            generate_images(
                plan.images,
                work_directory / _RASTER_DIRECTORY_NAME,
                renderer="raster",
                seed=plan.seed,
                close_ups=plan.crop_factor * crops_per_image,
                extra_views=plan.crop_factor > 1,
            )
        if plan.blender_images:
            blender_directory = work_directory / _BLENDER_DIRECTORY_NAME
            generate_images(plan.blender_images, blender_directory, renderer="blender", seed=plan.seed + 1)


def _train_model(
    plan: _Plan, deadline: float, weights: Path | None, work_directory: Path, model_directory: Path, overwrite: bool
) -> None:
    """Train until `deadline`, in `time.monotonic` seconds. A resumed run keeps the duration in its plan."""
    from activepose.training.callbacks import LAST_CHECKPOINT_PATH
    from activepose.training.fit import FitConfig, fit

    is_resuming = (work_directory / LAST_CHECKPOINT_PATH).exists()
    if not is_resuming:
        plan.training_seconds = max(1.0, deadline - time.monotonic())
        write_atomic(work_directory / _PLAN_FILENAME, plan.model_dump_json().encode())
    directories = [work_directory / _RASTER_DIRECTORY_NAME, work_directory / _BLENDER_DIRECTORY_NAME]
    config = FitConfig(
        dataset_directories=[directory for directory in directories if directory.exists()],
        run_directory=work_directory,
        model_directory=model_directory,
        overwrite=overwrite,
        network=_METHOD_SETTINGS[plan.method].network,
        weights=weights or True,
        batch_size=None,
        max_seconds=int(plan.training_seconds or 1),
        max_validation_batches=_VALIDATION_BATCH_COUNT,
        resume=is_resuming,
        seed=plan.seed,
    )
    with open_time_progress_bar("training") as progress:
        fit(replace(config, progress=progress))
