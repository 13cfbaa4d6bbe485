"""Classification of the instances that remain after duplicate suppression."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import cv2
import numpy as np

from activepose.estimation.dense.confidence import DEFAULT_CALIBRATION, compute_max_position_sigma
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.dense.hypothesis import (
    DEFAULT_EDGE_INLIER_FRACTION,
    MultiViewHypothesis,
    evaluate_inlier_views,
)
from activepose.estimation.dense.pose_features import compute_pose_features
from activepose.estimation.dense.refinement import measure_agreements
from activepose.estimation.estimate import Verdict
from activepose.geometry.poses import Array, Pose
from activepose.optimization.pose_solver import PoseSolution

_TOLERANCE_SIGMAS = 2
_ALTERNATIVE_FIT_COUNT = 2
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_KERNEL_2X2 = np.ones((2, 2), np.uint8)


@dataclass(frozen=True, eq=False)
class RefinedInstance:
    """The evidence on which one instance is classified.

    Attributes:
        hypothesis: The best hypothesis for the instance, before refinement.
        competitors: The unrefined hypotheses that it suppressed. They may be of other parts.
        refined: `hypothesis` after refinement.
    """

    hypothesis: MultiViewHypothesis
    competitors: Sequence[MultiViewHypothesis]
    refined: MultiViewHypothesis


def classify_estimate(
    instance: RefinedInstance, config: VerdictConfig, is_surplus: bool = False
) -> tuple[Verdict, dict[str, float]]:
    """Decide whether the images support an instance's pose, and no other.

    Args:
        instance: The refined hypothesis and its competitors.
        config: The thresholds.
        is_surplus: Whether the scene's `count` has already been reached by better instances.

    Returns:
        The verdict before the model check and `apply_calibration`, and the features that it is based on.
    """
    features = compute_pose_features(instance.refined, is_surplus)
    if config.calibration.compute_support_logit(features) < config.min_present_logit:
        return "unsupported", features
    return ("ambiguous" if _is_ambiguous(instance, config) else "accepted"), features


def find_distractors(hypotheses: Sequence[MultiViewHypothesis], config: VerdictConfig) -> list[MultiViewHypothesis]:
    """Where the images support more instances than the scene's `count`, find those that only resemble the part.

    Args:
        hypotheses: Refined hypotheses of any parts.
        config: The thresholds.

    Returns:
        For each part, at most its excess of hypotheses, which fit the image edges far worse than its best one.
    """
    supported = [
        hypothesis
        for hypothesis in hypotheses
        if config.calibration.compute_support_logit(compute_pose_features(hypothesis)) >= config.min_present_logit
    ]
    distractors = []
    for object_model in dict.fromkeys(hypothesis.object_model for hypothesis in supported):
        fractions = {
            hypothesis: max(hypothesis.edge_inlier_fractions.values(), default=DEFAULT_EDGE_INLIER_FRACTION)
            for hypothesis in supported
            if hypothesis.object_model is object_model
        }
        min_fraction = config.min_surplus_edge_ratio * max(fractions.values())
        excess = sorted(fractions, key=lambda hypothesis: -fractions[hypothesis])[object_model.max_instance_count :]
        distractors += [hypothesis for hypothesis in excess if fractions[hypothesis] < min_fraction]
    return distractors


def is_within_tolerance(covariance: Array, tolerance: float) -> bool:
    """Return whether two standard deviations of the position, along its worst axis, are at most `tolerance` meters."""
    return _TOLERANCE_SIGMAS * compute_max_position_sigma(covariance) <= tolerance


def needs_second_pass(hypothesis: MultiViewHypothesis, config: VerdictConfig) -> bool:
    """Return whether a second pass could change a refined hypothesis's verdict, or change its pose substantially."""
    min_logit, max_logit = config.second_pass_logit_range
    return min_logit < compute_default_logit(hypothesis) < max_logit


def has_visible_depth_difference(
    hypothesis: MultiViewHypothesis, alternative_poses: Mapping[int, Pose], min_depth_difference: float
) -> bool:
    """Test whether any view shows geometry in which a hypothesis and an alternative differ.

    Args:
        hypothesis: A refined hypothesis.
        alternative_poses: The alternative's `camera_from_body` in some inlier views. It may include a reflection.
        min_depth_difference: Smaller differences are ignored. In diameters.

    Returns:
        Whether the rendered depths differ in a region that is inside the image and not occluded.
    """
    object_model = hypothesis.object_model
    tolerance = min_depth_difference * object_model.diameter
    for view, alternative_pose in alternative_poses.items():
        prediction = hypothesis.inlier_views[view].prediction
        camera = prediction.camera
        depth_a, depth_b = (
            object_model.renderer.render_points(camera, pose)[..., 3].copy()
            for pose in (hypothesis.solution.get_camera_from_body(view), alternative_pose)
        )
        # Erosion and dilation discount the differences that a translation of one pixel would explain.
        is_different = np.zeros(depth_a.shape, bool)
        for depth, reference_depth in ((depth_a, depth_b), (depth_b, depth_a)):
            is_different |= depth < cv2.erode(reference_depth, _KERNEL_3X3) - tolerance
            is_different |= depth > cv2.dilate(reference_depth, _KERNEL_3X3) + tolerance
        visible_mask, amodal_mask = prediction.mask_logits > 0
        is_observable = prediction.pyramid.contains_points(camera.unproject_pixels()) & (visible_mask | ~amodal_mask)
        # Isolated pixels come from faces that are seen edge-on.
        if cv2.erode((is_different & is_observable).view(np.uint8), _KERNEL_2X2).any():
            return True
    return False


def _is_ambiguous(instance: RefinedInstance, config: VerdictConfig) -> bool:
    # Competitors are not refined, so they are compared with the unrefined hypothesis.
    hypothesis = instance.hypothesis
    refined = instance.refined
    object_model = hypothesis.object_model
    margin = config.ambiguity_margin * math.sqrt(sum(hypothesis.view_weights.values()))
    if hypothesis.is_contested or any(
        competitor.logit > hypothesis.logit - margin or competitor.consistency_score > hypothesis.consistency_score
        for competitor in instance.competitors
        if competitor.object_model is not object_model
        or object_model.compute_pose_distance(competitor.solution.frame_from_body, refined.solution.frame_from_body)
        >= config.min_competitor_distance
    ):
        return True

    near_symmetries = object_model.select_near_symmetries(refined.solution.twist_basis)
    if refined.merit_margin is not None:  # The photometric search found it, because the network was uncertain.
        return any(_has_similar_colors(refined, transform, config) for transform in near_symmetries)
    for near_symmetry in near_symmetries:
        if _compute_alternative_logit(refined, near_symmetry) > refined.logit - margin:
            return True
        poses = {view: refined.solution.get_camera_from_body(view) @ near_symmetry for view in refined.inlier_views}
        # If no view shows the geometry in which the two poses differ, the network's choice is arbitrary.
        if not (
            object_model.uses_mesh_colors or has_visible_depth_difference(refined, poses, config.min_depth_difference)
        ):
            return True
    return False


def _apply_near_symmetry(solution: PoseSolution, near_symmetry: Pose) -> PoseSolution:
    return replace(solution, frame_from_body=solution.frame_from_body @ near_symmetry)


def _compute_alternative_logit(hypothesis: MultiViewHypothesis, near_symmetry: Pose) -> float:
    """Return the best `logit` of the pose after a (4, 4) `near_symmetry`, as it is and fitted to the measured depth.

    A near-symmetry is a compromise over the whole surface, and depth detects that offset on the visible part.
    """
    solution = _apply_near_symmetry(hypothesis.solution, near_symmetry)
    logits = []
    for round_index in range(_ALTERNATIVE_FIT_COUNT + 1):
        consistencies = evaluate_inlier_views(hypothesis.object_model, solution, hypothesis.inlier_views)
        logits.append(replace(hypothesis, inlier_views=consistencies).logit)
        depths = {view: item.depth for view, item in consistencies.items() if item.depth is not None}
        if not depths or round_index == _ALTERNATIVE_FIT_COUNT:
            break
        solution = solution.solve_pose(
            {view: [depth.make_residuals()] for view, depth in depths.items()}, max_iterations=3
        )
        if not solution.is_in_front_of_cameras(consistencies):
            break
    return max(logits)


def _has_similar_colors(hypothesis: MultiViewHypothesis, near_symmetry: Pose, config: VerdictConfig) -> bool:
    """Return whether the images' colors agree about as well with the pose after a (4, 4) `near_symmetry`."""
    alternative = replace(hypothesis, solution=_apply_near_symmetry(hypothesis.solution, near_symmetry))
    lead = fmean(measure_agreements(hypothesis).values()) - fmean(measure_agreements(alternative).values())
    return lead < config.min_agreement_lead


def compute_default_logit(hypothesis: MultiViewHypothesis) -> float:
    """Return the support logit that steers the search. A model's own would change the estimates it was fitted to."""
    return DEFAULT_CALIBRATION.compute_support_logit(compute_pose_features(hypothesis))
