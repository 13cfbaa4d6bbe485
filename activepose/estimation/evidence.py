"""What the score and the covariance of an estimate were computed from."""

from collections.abc import Mapping
from dataclasses import dataclass

from activepose.geometry.poses import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class PoseEvidence:
    """The input of a `ConfidenceCalibration`. Vectors are in the axes of the frame in which the part is static.

    Attributes:
        features: By name, measures of how well the pose fits the images. Each is 0 for a typical pose.
        diameter: The part's diameter in meters.
        rays: (views, 3) vectors from the camera of each inlier view to the part's center, in meters.
        view_weights: (views,) share of each view in the fit. They sum to 1.
        twist_basis: (6, d) twists that the scene leaves free.
        base_covariance: (6, 6) covariance that the fit and the scene's stated errors imply.
    """

    features: Mapping[str, float]
    diameter: float
    rays: Array
    view_weights: Array
    twist_basis: Array
    base_covariance: Array
