"""The last stage: select, greedily by evidence, estimates that neither intersect nor claim the same pixels."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from activepose.estimation.dense.configs.scene_consistency import SceneConsistencyConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.pixel_claims import find_adjacent_pairs, get_pixel_claim
from activepose.estimation.estimate import Estimate
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points

_SELECTED_VERDICTS = ("accepted", "imprecise", "ambiguous")  # The others do not state that the part is at that pose.
_DIRECTIONS = np.array([offset for offset in itertools.product((-1, 0, 1), repeat=3) if any(offset)], float)
_DIRECTIONS /= np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)
_MIN_PENETRATION_DEPTH = 0.002  # In diameters.
_MAX_THICKNESS_FRACTION = 0.25
_MAX_SUPPORT = 1 - 1e-12


def enforce_scene_consistency(
    estimates: Sequence[Estimate], hypotheses: Sequence[MultiViewHypothesis], config: SceneConsistencyConfig
) -> list[Estimate]:
    """Reject each estimate that conflicts with a better one, so that no two accepted estimates conflict.

    Args:
        estimates: The estimates of all parts in one set of views, each with a covariance.
        hypotheses: The refined hypothesis of each estimate.
        config: The thresholds.

    Returns:
        The estimates in the same order. A rejected one is `unsupported`, with a lower score. If its evidence is about
        as good as that of the accepted one that it conflicts with, both are `ambiguous`.
    """
    results = list(estimates)
    order = [index for index, estimate in enumerate(estimates) if estimate.verdict in _SELECTED_VERDICTS]
    order.sort(key=lambda index: (not estimates[index].accepted, -estimates[index].support))
    is_adjacent = find_adjacent_pairs(hypotheses)
    is_selected = np.zeros(len(estimates), bool)
    for index in order:
        estimate = estimates[index]
        conflicts = [
            other
            for other in np.flatnonzero(is_selected & is_adjacent[index]).tolist()
            if share_pixels(hypotheses[index], hypotheses[other], config)
            or _intersect_estimates(estimate, hypotheses[index], estimates[other], hypotheses[other], config)
        ]
        if not conflicts:
            is_selected[index] = True
            continue
        # If at most one side is correct, the posterior follows from the odds of each.
        odds = _compute_odds(estimate)
        opposing_odds = float(np.prod([1 + _compute_odds(estimates[other]) for other in conflicts])) - 1
        is_tied = estimate.accepted and opposing_odds < odds * np.exp(config.min_support_margin)
        support = odds / (1 + odds + opposing_odds)
        score = estimate.score * support / estimate.support
        results[index] = replace(
            estimate, verdict="ambiguous" if is_tied else "unsupported", support=support, score=score
        )
        if is_tied:
            for other in conflicts:
                results[other] = replace(results[other], verdict="ambiguous")
    return results


def share_pixels(first: MultiViewHypothesis, second: MultiViewHypothesis, config: SceneConsistencyConfig) -> bool:
    """Return whether, in any inlier view of both, most pixels of one hypothesis are also the other's."""
    for view in first.inlier_views.keys() & second.inlier_views.keys():
        claim_a = get_pixel_claim(first.inlier_views[view])
        claim_b = get_pixel_claim(second.inlier_views[view])
        if max(claim_a.compute_overlap(claim_b), claim_b.compute_overlap(claim_a)) > config.max_claim_overlap:
            return True
    return False


def _compute_odds(estimate: Estimate) -> float:
    support = min(estimate.support, _MAX_SUPPORT)
    return support / (1 - support)


def _intersect_estimates(
    estimate_a: Estimate,
    hypothesis_a: MultiViewHypothesis,
    estimate_b: Estimate,
    hypothesis_b: MultiViewHypothesis,
    config: SceneConsistencyConfig,
) -> bool:
    """Return whether the solids intersect by more than the errors of their positions can explain."""
    model_a = hypothesis_a.object_model
    model_b = hypothesis_b.object_model
    # Each fit has its own extrinsic errors, so their relative pose is most accurate in a view that both use.
    view = max(hypothesis_a.inlier_views.keys() & hypothesis_b.inlier_views.keys() or hypothesis_a.inlier_views)
    camera_from_a = hypothesis_a.solution.get_camera_from_body(view)
    b_from_a = invert_pose(hypothesis_b.solution.get_camera_from_body(view)) @ camera_from_a
    center_distance = np.linalg.norm(transform_points(b_from_a, model_a.center) - model_b.center)
    if 2 * center_distance > model_a.diameter + model_b.diameter:
        return False
    diameter = min(model_a.diameter, model_b.diameter)
    thickness = min(model_a.solid.mean_thickness, model_b.solid.mean_thickness)
    min_depth = min(config.max_penetration_depth * diameter, _MAX_THICKNESS_FRACTION * thickness)
    min_depth = max(min_depth, _MIN_PENETRATION_DEPTH * diameter)
    points_in_b = transform_points(b_from_a, model_a.solid.surface_samples)
    points_in_a = transform_points(invert_pose(b_from_a), model_b.solid.surface_samples)

    def intersects_after(translation_in_b: Array) -> bool:
        return model_b.solid.contains_any_point(
            points_in_b + translation_in_b, min_depth
        ) or model_a.solid.contains_any_point(points_in_a - translation_in_b @ b_from_a[:3, :3], min_depth)

    if not intersects_after(np.zeros(3)):
        return False
    covariance = _rotate_covariance(estimate_a, b_from_a) + _rotate_covariance(estimate_b, np.eye(4))
    variances, axes = np.linalg.eigh(config.translation_sigmas**2 * covariance)
    semi_axes = axes * np.sqrt(variances.clip(min=0) + (config.min_translation * diameter) ** 2)
    return all(map(intersects_after, _DIRECTIONS @ semi_axes.T))


def _rotate_covariance(estimate: Estimate, target_from_part: Pose) -> Array:
    """Return the (3, 3) covariance of the estimate's position in the axes of a target frame."""
    assert estimate.covariance is not None
    rotation = target_from_part[:3, :3] @ estimate.frame_from_part[:3, :3].T
    return np.asarray(rotation @ estimate.covariance[:3, :3] @ rotation.T)
