"""Search the subsets of the views, and recommend the smallest that meets a tolerance.

The groups are split into a selection half, on which a subset is chosen, and a held-out half, on which it is scored.
The output files call them "choosing" and "scoring".
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from activepose.errors import UserError
from activepose.evaluation.metrics import ANGLE_COLUMN, POSITION_COLUMN
from activepose.evaluation.scoring import SubsetErrors, SubsetScorer, ViewSubset
from activepose.evaluation.statistics import ConfidenceInterval, compute_mean_intervals, compute_percentile
from activepose.geometry.poses import Array

MAX_EXHAUSTIVE_VIEWS = 8  # Eight views have 255 subsets.
MAX_GREEDY_VIEWS = 16  # Bounds the cost of the greedy search, whose every step tries all remaining views.
MIN_RELIABLE_GROUP_COUNT = 20  # With fewer groups, the 95th percentile is the maximum.
_TOLERANCE_PERCENTILE = 0.95


class ToleranceJson(TypedDict):
    """`tolerance` in results.json."""

    position_mm: float
    angle_rad: float | None


class HalfSummary(TypedDict):
    """A subset's result on one half of the groups. A percentile is None if rejections make it infinite."""

    groups: int
    failed: int
    p95_position_mm: float | None
    p95_angle_rad: float | None
    accepted_p95_position_mm: float | None  # Of the accepted poses alone. None if there are none.
    accepted_p95_angle_rad: float | None
    within_tolerance: ConfidenceInterval | None
    meets: bool


class RejectionLimit(TypedDict):
    """A subset that has too many rejections to meet the tolerance, on the selection half."""

    views: list[str]
    groups: int
    failed: int
    accepted_meet: bool  # Whether its accepted poses alone meet the tolerance.


class Recommendation(TypedDict):
    """`recommendation` in results.json."""

    views: list[str] | None  # None if no subset meets the tolerance on the selection half.
    closest: list[str] | None  # The best subset in that case, to which the summaries then refer.
    confirmed: bool  # Whether `views` meets the tolerance on the held-out half too.
    limited_by_rejections: RejectionLimit | None  # None unless rejections are why `views` is None.
    choosing: HalfSummary
    scoring: HalfSummary


class _SubsetCost(NamedTuple):
    """A sort key, lower being better. The later fields rank subsets whose percentile is infinite."""

    tolerance_ratio: float
    failure_rate: float
    mean_position_mm: float


@dataclass(frozen=True)
class Tolerance:
    """Upper bounds on the 95th percentiles of the errors.

    Attributes:
        position_mm: The bound on the position error.
        angle_rad: The bound on the angle error, or None for no bound.

    Raises:
        UserError: If a bound is not finite and positive. It names the parameter of `evaluate`.
    """

    position_mm: float
    angle_rad: float | None = None

    def __post_init__(self) -> None:
        for parameter, value in (("tolerance_mm", self.position_mm), ("tolerance_rad", self.angle_rad)):
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{parameter} must be a finite number above 0, got {value:g}.", parameters=[parameter])

    def to_json(self) -> ToleranceJson:
        return ToleranceJson(position_mm=self.position_mm, angle_rad=self.angle_rad)

    def normalize_errors(self, subset_errors: SubsetErrors) -> Array:
        """Return the (evaluated groups, 2) position and angle errors divided by their bounds. A failure is infinite."""
        errors = subset_errors.errors[subset_errors.evaluated][:, [POSITION_COLUMN, ANGLE_COLUMN]]
        ratios = errors / (self.position_mm, self.angle_rad or math.inf)
        return np.where(np.isnan(ratios), np.inf, ratios)

    def compute_tolerance_ratio(self, subset_errors: SubsetErrors) -> float:
        """Return the larger 95th percentile of the two normalized errors. The tolerance is met at 1 or less."""
        if not subset_errors.evaluated.any():
            return math.inf
        columns = self.normalize_errors(subset_errors).T
        return max(compute_percentile(column, _TOLERANCE_PERCENTILE) for column in columns)


def create_selection_mask(group_count: int) -> Array:
    """Return the (groups,) bool mask of the selection half. Groups alternate, so drift affects both halves equally."""
    return np.arange(group_count) % 2 == 0


def score_subsets(
    scorer: SubsetScorer, view_names: Sequence[str], tolerance: Tolerance
) -> dict[ViewSubset, SubsetErrors]:
    """Evaluate every subset of the views or, above `MAX_EXHAUSTIVE_VIEWS`, those of a greedy forward selection.

    Args:
        scorer: The model and groups to evaluate.
        view_names: The transform names, in the scene's order.
        tolerance: The objective of the greedy search.

    Returns:
        The errors of each subset that occurs in some group, the smallest subsets first. A greedy search also
        includes each single view and the set of all views.
    """
    subsets: list[ViewSubset] = []
    if len(view_names) <= MAX_EXHAUSTIVE_VIEWS:
        for view_count in range(1, len(view_names) + 1):
            subsets += itertools.combinations(view_names, view_count)
    else:
        subsets += [(name,) for name in view_names]
        subsets += _select_greedy_subsets(scorer, view_names, tolerance)
        subsets.append(tuple(view_names))
    errors_by_subset = scorer.evaluate_subsets(subsets)
    return {subset: errors for subset, errors in errors_by_subset.items() if errors.evaluated.any()}


def select_recommended_subset(errors_by_subset: dict[ViewSubset, SubsetErrors], tolerance: Tolerance) -> Recommendation:
    """Choose the smallest subset that meets `tolerance` on the selection half, and score it on the held-out half.

    Args:
        errors_by_subset: The result of `score_subsets`.
        tolerance: The bounds to meet.

    Returns:
        The recommendation. If no subset meets the tolerance, it describes the closest one.
    """
    group_count = len(next(iter(errors_by_subset.values())).evaluated)
    selection_mask = create_selection_mask(group_count)
    selection_errors = _drop_rare_subsets(
        {subset: errors.select_groups(selection_mask) for subset, errors in errors_by_subset.items()}
    )
    costs = {subset: _compute_subset_cost(errors, tolerance) for subset, errors in selection_errors.items()}
    passing_subsets = [subset for subset, cost in costs.items() if cost.tolerance_ratio <= 1]
    if passing_subsets:
        best_subset = min(passing_subsets, key=lambda subset: (len(subset), costs[subset]))
    else:
        best_subset = min(costs, key=costs.__getitem__)
    held_out_summary = _summarize_half(errors_by_subset[best_subset].select_groups(~selection_mask), tolerance)
    return Recommendation(
        views=list(best_subset) if passing_subsets else None,
        closest=None if passing_subsets else list(best_subset),
        confirmed=bool(passing_subsets) and held_out_summary["meets"],
        limited_by_rejections=None if passing_subsets else _find_rejection_limit(selection_errors, costs, tolerance),
        choosing=_summarize_half(selection_errors[best_subset], tolerance),
        scoring=held_out_summary,
    )


def _find_rejection_limit(
    errors_by_subset: dict[ViewSubset, SubsetErrors], costs: dict[ViewSubset, _SubsetCost], tolerance: Tolerance
) -> RejectionLimit | None:
    """Given that no subset meets `tolerance`, find the one that best shows rejections to be the cause, if they are.

    They are if some subset's accepted poses meet it, or if every subset has too many to meet any tolerance.
    """
    accurate_subsets = [
        subset
        for subset, errors in errors_by_subset.items()
        if tolerance.compute_tolerance_ratio(errors.select_groups(errors.accepted)) <= 1
    ]
    if not accurate_subsets and any(cost.tolerance_ratio < math.inf for cost in costs.values()):
        return None
    subset = min(accurate_subsets or costs, key=lambda subset: (costs[subset].failure_rate, costs[subset]))
    errors = errors_by_subset[subset]
    if not errors.failed.any():  # The selection half has no group.
        return None
    return RejectionLimit(
        views=list(subset),
        groups=int(errors.evaluated.sum()),
        failed=int(errors.failed.sum()),
        accepted_meet=bool(accurate_subsets),
    )


def _select_greedy_subsets(scorer: SubsetScorer, view_names: Sequence[str], tolerance: Tolerance) -> list[ViewSubset]:
    """Return nested subsets, each adding the view with the lowest cost on the selection half."""
    selection_mask = create_selection_mask(len(scorer.groups))
    subsets = []
    current_subset: ViewSubset = ()
    while len(current_subset) < min(MAX_GREEDY_VIEWS, len(view_names) - 1):
        candidates = [
            tuple(name for name in view_names if name == added_name or name in current_subset)
            for added_name in view_names
            if added_name not in current_subset
        ]
        candidate_errors = _drop_rare_subsets(scorer.evaluate_subsets(candidates, selection_mask))
        costs = {subset: _compute_subset_cost(errors, tolerance) for subset, errors in candidate_errors.items()}
        current_subset = min(costs, key=costs.__getitem__)
        subsets.append(current_subset)
    return subsets


def _drop_rare_subsets(errors_by_subset: dict[ViewSubset, SubsetErrors]) -> dict[ViewSubset, SubsetErrors]:
    """Drop subsets that few groups have, as when groups differ in length. Such a subset could win by chance."""
    max_group_count = max(errors.evaluated.sum() for errors in errors_by_subset.values())
    min_group_count = min(MIN_RELIABLE_GROUP_COUNT, max_group_count)
    return {subset: errors for subset, errors in errors_by_subset.items() if errors.evaluated.sum() >= min_group_count}


def _compute_subset_cost(subset_errors: SubsetErrors, tolerance: Tolerance) -> _SubsetCost:
    if not subset_errors.accepted.any():
        return _SubsetCost(tolerance_ratio=math.inf, failure_rate=1.0, mean_position_mm=math.inf)
    return _SubsetCost(
        tolerance_ratio=tolerance.compute_tolerance_ratio(subset_errors),
        failure_rate=subset_errors.failed[subset_errors.evaluated].mean(),
        mean_position_mm=subset_errors.errors[subset_errors.accepted, POSITION_COLUMN].mean(),
    )


def _summarize_half(subset_errors: SubsetErrors, tolerance: Tolerance) -> HalfSummary:
    errors = np.where(subset_errors.accepted[:, None], subset_errors.errors, np.inf)[subset_errors.evaluated]
    accepted_errors = subset_errors.errors[subset_errors.accepted]
    is_within_tolerance = tolerance.normalize_errors(subset_errors).max(axis=1) <= 1
    return HalfSummary(
        groups=len(errors),
        failed=int(subset_errors.failed.sum()),
        p95_position_mm=_compute_finite_percentile(errors[:, POSITION_COLUMN]),
        p95_angle_rad=_compute_finite_percentile(errors[:, ANGLE_COLUMN]),
        accepted_p95_position_mm=_compute_finite_percentile(accepted_errors[:, POSITION_COLUMN]),
        accepted_p95_angle_rad=_compute_finite_percentile(accepted_errors[:, ANGLE_COLUMN]),
        within_tolerance=compute_mean_intervals(is_within_tolerance[:, None], np.ones(len(errors)))[0],
        meets=tolerance.compute_tolerance_ratio(subset_errors) <= 1,
    )


def _compute_finite_percentile(errors: Array) -> float | None:
    percentile = compute_percentile(errors, _TOLERANCE_PERCENTILE) if len(errors) else math.inf
    return percentile if percentile < math.inf else None
