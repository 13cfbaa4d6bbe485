"""`adapt`: self-training on real images, with pseudo-labels from multi-view fusion."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.arguments import validate_arguments
from activepose.capture.labeling import Labeler
from activepose.dataset.appending_writer import write_imported_dataset
from activepose.dataset.records import ImageRecord
from activepose.dataset.view_source import BopDirectory, ViewGroup, open_view_source
from activepose.errors import UserError
from activepose.estimation.dense.confidence import read_calibration, write_calibration
from activepose.estimation.dense.config import DenseConfig
from activepose.estimation.dense.contour_correction import ContourResiduals, fit_contour_correction
from activepose.estimation.metadata import ModelMetadata
from activepose.estimation.model import Model
from activepose.evaluation.cross_view_consistency import compute_leave_one_out_errors
from activepose.evaluation.metrics import POSITION_COLUMN, PoseErrorMetrics
from activepose.evaluation.model_opening import open_model
from activepose.evaluation.statistics import ConfidenceInterval, compute_mean_intervals
from activepose.generator.run import generate
from activepose.geometry.poses import Array
from activepose.io.atomic import create_directory_atomic
from activepose.pipelines.progress import open_progress_bar
from activepose.pipelines.pseudo_labeling import PseudoLabeler, copy_view_group, predict_views

_HELD_OUT_INTERVAL = 6  # In groups.
_MAX_HELD_OUT_GROUPS = 40  # Approximately.
_MIN_COMPARED_GROUPS = 3
_RENDERED_IMAGES_PER_STEP = 2
_MIN_RENDERED_IMAGES = 100
_MAX_RENDERED_IMAGES = 100_000
_LEARNING_RATE = 1.5e-3


class AdaptationResult(NamedTuple):
    """The cross-view consistency of the held-out groups, before and after adaptation.

    A view's discrepancy is the distance from its position estimate to that of its group's other views.

    Attributes:
        labeled_image_count: The number of pseudo-labeled training images.
        held_out_group_count: The number of groups that were compared and not trained on.
        uncompared_view_counts: The held-out views without a pose to compare, before and after.
        median_discrepancies_mm: Before and after, over the views in which both models have a pose.
        mean_discrepancy_change: In millimeters, with a 95% interval over groups.
    """

    labeled_image_count: int
    held_out_group_count: int
    uncompared_view_counts: tuple[int, int]
    median_discrepancies_mm: tuple[float, float] | None
    mean_discrepancy_change: ConfidenceInterval | None

    @property
    def summary(self) -> str:
        """One sentence on whether the consistency improved."""
        change = self.mean_discrepancy_change
        if change is None or self.held_out_group_count < _MIN_COMPARED_GROUPS:
            return "There are too few held-out views to say whether they agree better."
        uncompared_before, uncompared_after = self.uncompared_view_counts
        if change["high"] < 0 and uncompared_after <= uncompared_before:
            return "The held-out views now agree better."
        if change["low"] > 0:
            return "The held-out views now agree worse."
        return "The held-out views do not clearly agree better."


@validate_arguments
def adapt(
    model: Model | Path | str,
    data: Path | str,
    out: Path | str,
    *,
    steps: int = 500,
    views: int | None = None,
    sensor: str | None = None,
    no_depth: bool = False,
    seed: int = 0,
    workers: int | None = None,
) -> AdaptationResult:
    """Fine-tune a dense model on unlabeled real images, and fit its contour corrections.

    Args:
        model: The model or its directory. It is not modified.
        data: A captured dataset or a BOP directory. Its ground-truth poses are never read.
        out: The new model directory. It must be new or empty.
        steps: The number of training steps.
        views: The group size for a BOP directory.
        sensor: The sensor of a BOP directory that has several, such as cam1.
        no_depth: Whether to ignore the depth images in `data`.
        seed: Seeds the rendered images and the training.
        workers: The number of rendering processes, as for `generate`.

    Returns:
        The comparison of both models on the held-out groups.

    Raises:
        UserError: An argument is invalid, `data` does not fit the model, or the model accepts no pose in it.
        JobError: The disk is full.
    """
    data_directory = Path(data)
    output_directory = Path(out).resolve()
    with open_model(model) as initial_model:
        _validate_arguments(initial_model, output_directory, steps, seed)
        training_groups, held_out_groups = _split_groups(_read_groups(initial_model, data_directory, views, sensor))
        with create_directory_atomic(output_directory) as staging_directory:
            real_directory = staging_directory.parent / "real"
            with Labeler(initial_model.scene) as labeler:
                pseudo_labeler = PseudoLabeler(initial_model, labeler, no_depth=no_depth)
                records = _label_groups(pseudo_labeler, training_groups, data_directory)
                labeled_image_count = write_imported_dataset(real_directory, initial_model.scene, records)
            initial_discrepancies = _compute_discrepancies(initial_model, held_out_groups, no_depth)
            _fine_tune_model(
                initial_model, real_directory, labeled_image_count, staging_directory, steps, seed, workers
            )
            _store_contour_corrections(staging_directory, pseudo_labeler.contour_residuals)
            # The networks now suit real images, so a new fit to renders would be no better than the initial one.
            write_calibration(read_calibration(initial_model.directory), staging_directory)
    with Model(output_directory) as adapted_model:
        adapted_discrepancies = _compute_discrepancies(adapted_model, held_out_groups, no_depth)
    return _compare_discrepancies(labeled_image_count, initial_discrepancies, adapted_discrepancies)


def _validate_arguments(model: Model, output_directory: Path, steps: int, seed: int) -> None:
    if not (model.capabilities.provides_verdicts and model.capabilities.supports_contour_correction):
        raise UserError(
            f"{model.directory} uses the {model.metadata.method} method, which has no verdicts to select labels by. "
            "Use a dense model."
        )
    if output_directory == model.directory.resolve():
        raise UserError(
            f"{output_directory} is the input model. Choose a new directory: the old model is kept.", parameters=["out"]
        )
    if steps < 1:
        raise UserError(f"steps must be at least 1, got {steps}.", parameters=["steps"])
    if seed < 0:
        raise UserError(f"seed must not be negative, got {seed}.", parameters=["seed"])


def _read_groups(model: Model, data_directory: Path, views: int | None, sensor: str | None) -> list[ViewGroup]:
    """List the groups that have more than one view."""
    source = open_view_source(data_directory, views, sensor=sensor)
    model.check_data(source)
    reference = model.scene.spec.relative_to
    if isinstance(source, BopDirectory):
        if reference in model.scene.fixtures:
            raise UserError(
                f"{data_directory} has no pose of {reference}, the reference frame of {model.directory}. "
                "Use a captured dataset."
            )
    elif views is not None:
        raise UserError(
            f"views applies only to a BOP directory, and {data_directory} already has groups. Omit it.",
            parameters=["views"],
        )
    groups: list[ViewGroup] = [group for group in source.iter_groups() if len(group) > 1]
    if len(groups) < 2:
        raise UserError(
            f"{data_directory} has {len(groups)} multi-view groups. Capture at least 2, and preferably 30 or more."
        )
    return groups


def _split_groups(groups: list[ViewGroup]) -> tuple[list[ViewGroup], list[ViewGroup]]:
    """Split into training groups and evenly spaced held-out groups."""
    first_index = len(groups) // 2 % _HELD_OUT_INTERVAL
    interval = max(_HELD_OUT_INTERVAL, len(groups) // _MAX_HELD_OUT_GROUPS)
    held_out_indices = range(first_index, len(groups), interval)
    training_groups = [group for index, group in enumerate(groups) if index not in held_out_indices]
    return training_groups, [groups[index] for index in held_out_indices]


def _label_groups(
    pseudo_labeler: PseudoLabeler, groups: list[ViewGroup], data_directory: Path
) -> Iterator[list[ImageRecord]]:
    """Yield each pseudo-labeled image as a group of one."""
    image_count = 0
    with open_progress_bar("groups") as progress:
        for group_count, group in enumerate(groups, 1):
            for record in pseudo_labeler.label_group(group):
                image_count += 1
                yield [record]
            progress(group_count, len(groups))
    if image_count == 0:
        raise UserError(
            f"The model accepts no multi-view pose in {data_directory}, so there are no labels. Train it longer first."
        )


def _fine_tune_model(
    model: Model,
    real_directory: Path,
    real_image_count: int,
    staging_directory: Path,
    steps: int,
    seed: int,
    workers: int | None,
) -> None:
    """Train on real and rendered images in about equal numbers. Intermediate files go next to `staging_directory`."""
    from activepose.training.fit import FitConfig, fit

    rendered_directory = staging_directory.parent / "rendered"
    rendered_image_count = min(_MAX_RENDERED_IMAGES, max(_MIN_RENDERED_IMAGES, _RENDERED_IMAGES_PER_STEP * steps))
    # A seed that the model was not trained on, so that the images are new to it.
    rendering_seed = seed + 1 + max((source.seed for source in model.metadata.sources), default=0)
    with open_progress_bar("images") as progress:
        generate(
            model.scene,
            rendered_image_count,
            rendered_directory,
            renderer="raster",
            size=model.metadata.layout.image_size,
            seed=rendering_seed,
            close_ups=1.0,
            workers=workers,
            progress=progress,
        )
    real_repeat_count = max(1, rendered_image_count // real_image_count)
    config = FitConfig(
        dataset_directories=[rendered_directory] + [real_directory] * real_repeat_count,
        run_directory=staging_directory.parent / "run",
        model_directory=staging_directory,
        backbone=model.metadata.backbone,
        start_from=model.directory,
        learning_rate=_LEARNING_RATE,
        max_steps=steps,
        max_validation_batches=0,
        seed=seed,
    )
    fit(config)


def _store_contour_corrections(model_directory: Path, residuals: Mapping[str, list[ContourResiduals]]) -> None:
    """Replace the correction of each measured part. One that fails cross-validation is removed."""
    metadata = ModelMetadata.from_directory(model_directory)
    fitted_corrections = {
        object_config.name: fit_contour_correction(residuals[object_config.name], object_config)
        for object_config in metadata.get_config(DenseConfig, model_directory).bodies
        if object_config.name in residuals
    }
    corrections = {name: value for name, value in (metadata.outlines | fitted_corrections).items() if value}
    metadata.model_copy(update={"outlines": corrections}).write_json(model_directory)


def _compute_discrepancies(model: Model, groups: list[ViewGroup], no_depth: bool) -> list[Array]:
    """Compute each group's (views,) leave-one-out position errors in millimeters, with NaN where there is no pose."""
    metrics = {name: PoseErrorMetrics(part) for name, part in model.scene.parts.items()}
    discrepancies = []
    for group in groups:
        predictions = predict_views(model, copy_view_group(group), no_depth=no_depth)
        errors = compute_leave_one_out_errors(model, predictions, metrics)
        discrepancies.append(np.array(errors)[:, POSITION_COLUMN])
    return discrepancies


def _compare_discrepancies(labeled_image_count: int, before: list[Array], after: list[Array]) -> AdaptationResult:
    changes = [group_after - group_before for group_before, group_after in zip(before, after, strict=True)]
    change_sums = np.array([np.nansum(change) for change in changes])
    change_counts = np.array([np.isfinite(change).sum() for change in changes], float)
    discrepancies = np.array([np.concatenate(before), np.concatenate(after)])
    paired_discrepancies = discrepancies[:, np.isfinite(discrepancies).all(axis=0)]
    medians = tuple(np.median(paired_discrepancies, axis=1).tolist()) if paired_discrepancies.size else None
    return AdaptationResult(
        labeled_image_count=labeled_image_count,
        held_out_group_count=len(before),
        uncompared_view_counts=tuple(np.isnan(discrepancies).sum(axis=1).tolist()),
        median_discrepancies_mm=medians,
        mean_discrepancy_change=compute_mean_intervals(change_sums[:, None], change_counts)[0],
    )
