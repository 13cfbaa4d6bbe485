"""The features of a pose in one RGB-D view, and the weights that rank poses by them."""

import math
from collections.abc import Mapping

from activepose.estimation.dense.depth.comparison import DepthComparison

# They are also the default weights of the calibrated score. docs/depth.md gives the method.
RANKING_WEIGHTS = {
    "rgbd_bias": -0.7,
    "rgbd_exact_fit": 2.0,
    "rgbd_boundary_fraction": 0.85,
    "rgbd_color_agreement": 0.75,
    "rgbd_color_correlation": 1.0,
    "rgbd_edge_length": 0.95,
    "rgbd_explained_fraction": 0.5,
    "rgbd_inlier_fraction": 0.2,
    "rgbd_match_probability": 0.85,
    "rgbd_presence": 0.1,
    "rgbd_residual_fraction": -0.4,
    "rgbd_violation_fraction": -0.55,
}


def compute_depth_features(
    comparison: DepthComparison, match_probability: float, presence_probability: float
) -> dict[str, float]:
    """Center and scale the measures of one view, so that a barely acceptable pose has about 0 in each.

    Args:
        comparison: The pose against the measured depth.
        match_probability: The pose's `ViewConsistency.match_probability`.
        presence_probability: That of the prediction.

    Returns:
        The features by name. `rgbd_bias` is 1.
    """
    residual_fraction = 1 - comparison.inlier_fraction / (1.001 - comparison.occluded_fraction)
    features = {
        "rgbd_bias": 1.0,
        "rgbd_inlier_fraction": math.log((comparison.inlier_fraction + 0.02) / 0.7) / 0.25,
        "rgbd_residual_fraction": math.log((residual_fraction + 0.05) / 0.25) / 0.4,
        "rgbd_violation_fraction": math.log((comparison.violation_fraction + 0.01) / 0.04) / 0.7,
        "rgbd_explained_fraction": (comparison.explained_fraction - 0.6) / 0.15,
        "rgbd_boundary_fraction": (comparison.boundary_fraction - 0.7) / 0.15,
        "rgbd_match_probability": math.log((match_probability + 0.02) / 0.15) / 0.7,
        "rgbd_edge_length": (comparison.supported_edge_count - 20) / 15,
        "rgbd_presence": math.log((presence_probability + 0.05) / 0.7) / 0.5,
    }
    # Depth alone decides only if all three hold: a flat face fits the table exactly too, but has no boundary there.
    features["rgbd_exact_fit"] = (
        min(1.5, max(0.0, -features["rgbd_residual_fraction"] - 1.3))
        * min(1.0, max(0.0, -features["rgbd_violation_fraction"] - 1.0))
        * min(1.0, max(0.0, features["rgbd_boundary_fraction"] - 0.5))
    )
    if (colors := comparison.color_support) is not None:
        features["rgbd_color_agreement"] = (colors.agreement - 0.4) / 0.2
        features["rgbd_color_correlation"] = colors.contrast * (colors.correlation - 0.4) / 0.2
    return features


def compute_ranking_logit(features: Mapping[str, float]) -> float:
    """Return the log odds that an unrefined pose with these `features` is correct."""
    return sum(RANKING_WEIGHTS.get(name, 0.0) * value for name, value in features.items())
