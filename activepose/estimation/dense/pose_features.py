"""The named features of a refined hypothesis, from which its score and covariance are calibrated.

Stored calibrations refer to features by name, so a feature whose definition changes needs a new name. Each is centered
and scaled to have about zero mean and unit variance on renders, and is left out where it cannot be measured.
"""

import math
from collections.abc import Sequence

import numpy as np

from activepose.estimation.dense.hypothesis import DEFAULT_EDGE_INLIER_FRACTION, MultiViewHypothesis
from activepose.estimation.evidence import PoseEvidence
from activepose.geometry.poses import Array, invert_pose

_MAX_OUTLIER_VIEW_COUNT = 4
_MAX_VIEWPOINT_COUNT = 4  # Calibration fuses no more, and the benefit of more is not extrapolated.
_MAX_FEATURE_MAGNITUDE = 4.0


def compute_pose_features(hypothesis: MultiViewHypothesis, is_surplus: bool = False) -> dict[str, float]:
    """Measure how well a hypothesis fits its inlier views.

    Args:
        hypothesis: A solved hypothesis.
        is_surplus: Whether better instances have already reached the scene's `count`.

    Returns:
        The features by name. `bias` is 1. With depth in any inlier view, features with the prefix `rgbd_` replace
        those of the images, so that a calibration that was fitted without depth has no effect on them.
    """
    features = _average_depth_features(hypothesis) if hypothesis.depth_views else _compute_color_features(hypothesis)
    viewpoint_count = sum(hypothesis.view_weights.values())
    outlier_view_count = max(0, hypothesis.candidate_view_count - len(hypothesis.inlier_views))
    features |= {
        "viewpoint_count": math.log(min(viewpoint_count, _MAX_VIEWPOINT_COUNT)) / 0.5,
        "outlier_view_count": min(outlier_view_count, _MAX_OUTLIER_VIEW_COUNT) / 2,
        "surplus": float(is_surplus),
    }
    return {name: min(_MAX_FEATURE_MAGNITUDE, max(-_MAX_FEATURE_MAGNITUDE, value)) for name, value in features.items()}


def collect_pose_evidence(
    hypothesis: MultiViewHypothesis, features: dict[str, float], checked_covariance: Array | None
) -> PoseEvidence:
    """Combine a hypothesis's features with the geometry of its views.

    Args:
        hypothesis: A solved hypothesis.
        features: Its result of `compute_pose_features`.
        checked_covariance: (6, 6) covariance from the model check, or None if that did not run.

    Returns:
        The evidence, which holds no image.
    """
    solution = hypothesis.solution
    camera_positions = [invert_pose(solution.get_camera_from_body(view))[:3, 3] for view in hypothesis.inlier_views]
    covariance = solution.covariance if checked_covariance is None else checked_covariance
    return PoseEvidence(
        features=features,
        diameter=solution.diameter,
        rays=(solution.center - np.array(camera_positions)) @ solution.frame_from_body[:3, :3].T,
        view_weights=_compute_view_weights(hypothesis),
        twist_basis=solution.twist_basis,
        base_covariance=hypothesis.object_model.add_symmetry_variance(covariance, solution.frame_from_body),
    )


def _compute_color_features(hypothesis: MultiViewHypothesis) -> dict[str, float]:
    consistencies = list(hypothesis.inlier_views.values())
    predictions = [consistency.prediction for consistency in consistencies]
    view_weights = _compute_view_weights(hypothesis)

    def average_views(values: Sequence[float]) -> float:
        return float(view_weights @ values)

    match_probability = average_views([consistency.match_probability for consistency in consistencies])
    mask_iou = average_views([consistency.mask_iou for consistency in consistencies])
    edge_fraction = average_views(
        [hypothesis.edge_inlier_fractions.get(view, DEFAULT_EDGE_INLIER_FRACTION) for view in hypothesis.inlier_views]
    )
    presence = average_views([prediction.presence_probability for prediction in predictions])
    visible_fraction = average_views(
        [item.visible_probabilities.sum() / (item.amodal_probabilities.sum() + 1e-6) for item in predictions]
    )
    features = {
        "bias": 1.0,
        "match_probability": (math.log(match_probability + 0.05) + 0.8) / 0.5,
        "mask_iou": (-math.log(1.02 - mask_iou) - 1.5) / 0.4,
        "edge_inlier_fraction": (edge_fraction - 0.5) / 0.18,
        "presence": math.log(presence + 0.01) / 0.5,
        "visible_fraction": (min(1.0, visible_fraction) - 0.8) / 0.2,
        "second_pass": float(hypothesis.is_second_pass),
    }
    if agreements := hypothesis.photometric_agreements:
        agreement = average_views([agreements.get(view, 0.0) for view in hypothesis.inlier_views])
        features["photometric_agreement"] = (agreement - 0.4) / 0.12
    if hypothesis.merit_margin is not None:
        features |= {"photometric_search": 1.0, "merit_margin": (hypothesis.merit_margin - 0.1) / 0.08}
    return features


def _average_depth_features(hypothesis: MultiViewHypothesis) -> dict[str, float]:
    all_weights = dict(zip(hypothesis.inlier_views, _compute_view_weights(hypothesis).tolist(), strict=True))
    weights = np.array([all_weights[view] for view in hypothesis.depth_views])
    features = [hypothesis.inlier_views[view].depth_features for view in hypothesis.depth_views]
    means = weights @ [list(view_features.values()) for view_features in features] / weights.sum()
    return dict(zip(features[0], means.tolist(), strict=True))


def _compute_view_weights(hypothesis: MultiViewHypothesis) -> Array:
    """Return (views,) weights that sum to 1. They favor clear views, so that an occluded one costs little."""
    weights = np.array(
        [
            hypothesis.view_weights[view] * (consistency.score**2 + 1e-9)
            for view, consistency in hypothesis.inlier_views.items()
        ]
    )
    return weights / weights.sum()
