"""The thresholds of the photometric search, for parts with a texture or vertex colors."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PhotometricConfig:
    """The search for a pose by render-and-compare. A merit is in units of the photometric agreement.

    Attributes:
        min_confident_score: An instance is not searched if one of its hypotheses has this consistency score.
        extra_detection_count: How many detections are searched beyond the instances that a part still lacks.
        min_detection_score: A detection is searched only from this score, unless it is the best of an expected part.
        min_detection_score_ratio: It also needs this fraction of the score of the part's best detection.
        min_fallback_score: A hypothesis away from all detections is searched from this consistency score.
        rotation_count: The number of grid rotations from which the search of one detection starts.
        search_diameter_pixels: The object's diameter during the exhaustive search of position, scale and roll.
        rounds: For each round of successive halving, the object's diameter in pixels, and the number of poses that
            are kept and then updated by one step.
        restart_count: How many times the search restarts from rotations of its best pose.
        max_restart_agreement: A pose with a higher agreement gets no restart.
        restart_merit_margin: Nor does one that trails the part's expected instances by more than this.
        min_restart_detection_score: Nor does a detection with a lower score, which is seldom the part.
        fit_diameters_pixels: The object's diameter in each step of the fit to all views.
        min_inlier_ratio: A view is an inlier if it has this fraction of the best view's agreement.
        network_merit_weight: The merit per unit of log consistency score, in a crop that is centered on the pose.
        max_mask_iou: Two poses whose silhouettes overlap more than this explain the same object.
        min_merit_margin: A pose is ambiguous unless its merit exceeds that of every distinct pose by this.
    """

    min_confident_score: float = 0.5
    extra_detection_count: int = 2
    min_detection_score: float = 0.1
    min_detection_score_ratio: float = 0.2
    min_fallback_score: float = 0.2
    rotation_count: int = 6
    search_diameter_pixels: int = 40
    rounds: tuple[tuple[int, int], ...] = ((48, 10), (64, 5), (64, 3), (96, 3), (96, 2))
    restart_count: int = 2
    max_restart_agreement: float = 0.55
    restart_merit_margin: float = 0.05
    min_restart_detection_score: float = 0.15
    fit_diameters_pixels: tuple[int, ...] = (64, 96, 128)
    min_inlier_ratio: float = 0.55
    network_merit_weight: float = 0.04
    max_mask_iou: float = 0.5
    min_merit_margin: float = 0.03
