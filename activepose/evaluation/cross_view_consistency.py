"""Evaluation without ground truth: the leave-one-out difference between each view and the rest of its group."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.estimation.observation import read_observation
from activepose.evaluation.metrics import ERROR_COLUMNS, POSITION_COLUMN, PoseErrorMetrics
from activepose.evaluation.rejections import (
    RejectionCount,
    accept_unverified_estimates,
    count_rejections,
    find_rejection,
)
from activepose.evaluation.scoring import SubsetErrors, ViewSubset
from activepose.evaluation.statistics import IntervalsByColumn, compute_error_percentiles, compute_pooled_summary
from activepose.geometry.poses import Array


class ConsistencySummary(TypedDict):
    """Statistics of leave-one-out differences."""

    images: int
    uncompared: int  # Images for which the view or the rest of its group has no accepted pose.
    mean: IntervalsByColumn
    median: IntervalsByColumn
    p95: IntervalsByColumn


class ViewConsistencySummary(ConsistencySummary):
    """The statistics of the images of one transform."""

    view: str


class UnlabeledSubsetResult(TypedDict):
    """The failure count of the groups that have exactly these views. Errors do not exist without ground truth."""

    views: list[str]
    groups: int
    failed: int
    position_mm: None
    angle_rad: None


class ModelConsistencyResult(TypedDict):
    """One model's entry in results.json."""

    title: str
    name: str
    method: str
    subsets: list[UnlabeledSubsetResult]
    rejections: list[RejectionCount]
    agreement: ConsistencySummary
    agreement_by_view: list[ViewConsistencySummary]


class ConsistencyResults(TypedDict):
    """The top level of results.json for unlabeled data."""

    generator: str
    data: str
    part: str
    label: None
    groups: int
    images: int
    models: list[ModelConsistencyResult]


def compute_consistency_result(
    model: Model, dataset: Dataset, title: str, on_image: Callable[[], None], *, no_depth: bool = False
) -> ModelConsistencyResult:
    """Measure a model's cross-view consistency on every group of a dataset.

    Args:
        model: The model to evaluate.
        dataset: The data. Its ground truth is not read.
        title: The model's unique display name.
        on_image: Called once for each processed image.
        no_depth: Whether to ignore the depth images.

    Returns:
        The model's entry in results.json.

    Raises:
        UserError: If the model cannot process one of the images.
    """
    metrics_by_part = {name: PoseErrorMetrics(part) for name, part in model.scene.parts.items()}
    errors_by_view: defaultdict[str, list[Array]] = defaultdict(list)
    failures_by_subset: defaultdict[ViewSubset, list[bool]] = defaultdict(list)
    rejections = []
    for group_index, samples in enumerate(dataset.iter_groups()):
        view_names = tuple(sample.observed.transform for sample in samples)
        try:
            predictions = [model.predict_view(read_observation(sample, no_depth=no_depth)) for sample in samples]
        except UserError as error:
            raise UserError(f"{dataset.source}: group {group_index}: {error}") from None
        estimates = model.fuse_views(predictions)
        if not any(estimate.accepted for estimate in estimates):
            rejections.append(find_rejection(estimates))
        has_accepted_pose = any(estimate.accepted for estimate in accept_unverified_estimates(model, estimates))
        failures_by_subset[view_names].append(not has_accepted_pose)
        view_errors = compute_leave_one_out_errors(model, predictions, metrics_by_part)
        for view_name, view_error in zip(view_names, view_errors, strict=False):
            errors_by_view[view_name].append(view_error)
        for _ in samples:
            on_image()
    return ModelConsistencyResult(
        title=title,
        name=model.name,
        method=model.method,
        subsets=[
            UnlabeledSubsetResult(
                views=list(subset), groups=len(failures), failed=sum(failures), position_mm=None, angle_rad=None
            )
            for subset, failures in failures_by_subset.items()
        ],
        rejections=count_rejections(rejections),
        agreement=_summarize_errors([row for errors in errors_by_view.values() for row in errors]),
        agreement_by_view=[{"view": name, **_summarize_errors(errors)} for name, errors in errors_by_view.items()],
    )


def compute_leave_one_out_errors(
    model: Model, view_predictions: list[Any], metrics_by_part: Mapping[str, PoseErrorMetrics]
) -> list[Array]:
    """Compare the estimates from each view with those fused from the other views of its group.

    Args:
        model: The model that made the predictions.
        view_predictions: The results of `Model.predict_view` for one group.
        metrics_by_part: The metrics by part name.

    Returns:
        For each view, the (5,) `ERROR_COLUMNS`: the mean absolute difference between its accepted estimates and the
        nearest accepted estimates of the other views, or NaN if there is no such pair. The list is empty for a group
        of one view.
    """
    if len(view_predictions) < 2:
        return []
    errors = []
    for view_index, prediction in enumerate(view_predictions):
        other_predictions = view_predictions[:view_index] + view_predictions[view_index + 1 :]
        view_estimates = accept_unverified_estimates(model, model.fuse_views([prediction]))
        reference_estimates = accept_unverified_estimates(model, model.fuse_views(other_predictions))
        errors.append(_compute_mean_nearest_error(view_estimates, reference_estimates, metrics_by_part))
    return errors


def _compute_mean_nearest_error(
    estimates: Sequence[Estimate],
    reference_estimates: Sequence[Estimate],
    metrics_by_part: Mapping[str, PoseErrorMetrics],
) -> Array:
    nearest_errors = []
    for estimate in estimates:
        if not estimate.accepted:
            continue
        candidate_errors = [
            metrics_by_part[estimate.part].compute_pose_error(estimate.frame_from_part, reference.frame_from_part)
            for reference in reference_estimates
            if reference.accepted and reference.part == estimate.part
        ]
        if candidate_errors:
            nearest_errors.append(min(candidate_errors, key=lambda errors: errors[POSITION_COLUMN]))
    return np.abs(nearest_errors).mean(axis=0) if nearest_errors else np.full(len(ERROR_COLUMNS), np.nan)


def _summarize_errors(view_errors: Sequence[Array]) -> ConsistencySummary:
    errors = SubsetErrors(
        evaluated=np.ones(len(view_errors), bool), errors=np.reshape(view_errors, (-1, len(ERROR_COLUMNS)))
    )
    return ConsistencySummary(
        images=len(view_errors),
        uncompared=int(errors.failed.sum()),
        mean=compute_pooled_summary([errors])["mean"],
        median=compute_error_percentiles(errors, 0.5),
        p95=compute_error_percentiles(errors, 0.95),
    )
