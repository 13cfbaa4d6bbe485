"""The thresholds of selection within one view."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SingleViewConfig:
    """Selection of detections, correspondence predictions and pose hypotheses in one view.

    Attributes:
        confident_detection_score: A detection above this score gets a crop, however many there are.
        extra_detection_count: How many detections beyond the scene's instance count get a crop.
        min_extra_score_ratio: Those need this fraction of the lowest score within the instance count, or are deferred.
        deferred_detection_count: How many further detections are kept for the fallback search.
        fallback_upscale_factor: The image scale at which the fallback search runs the detector again.
        min_presence_probability: Predictions at or below this probability are dropped.
        min_relative_confidence: Predictions beyond the instance count need this fraction of the best confidence.
        first_crop_threshold_factor: Scales the last two thresholds for the first crop, which is not yet centered.
        max_center_offset: A first crop is kept, instead of predicted again, if the predicted center is within this
            many diameters of its center.
        max_log_scale_error: Its log scale must also be within this of the predicted one.
        min_recentered_confidence: A first crop with a lower confidence is kept too, wherever it is.
        duplicate_distance: Predictions whose center rays are nearer than this, in diameters, are duplicates.
        min_hypothesis_score: Pose hypotheses at or below this consistency score are dropped.
        min_coarse_score: A grid rotation at or below this consistency score is not fitted.
        max_threshold_ratio: No threshold on a consistency score exceeds this fraction of the best score, so that an
            undertrained network, all of whose scores are low, still gives its best poses.
    """

    confident_detection_score: float = 0.4
    extra_detection_count: int = 2
    min_extra_score_ratio: float = 0.2
    deferred_detection_count: int = 14
    fallback_upscale_factor: float = 1.3
    min_presence_probability: float = 0.1
    min_relative_confidence: float = 0.7
    first_crop_threshold_factor: float = 0.85
    max_center_offset: float = 0.03
    max_log_scale_error: float = 0.05
    min_recentered_confidence: float = 0.1
    duplicate_distance: float = 0.12
    min_hypothesis_score: float = 0.08
    min_coarse_score: float = 0.04
    max_threshold_ratio: float = 0.4

    def relax_threshold(self, threshold: float, best_score: float) -> float:
        """Return a `threshold` on consistency scores, lowered to at most `max_threshold_ratio` times `best_score`."""
        return min(threshold, self.max_threshold_ratio * best_score)
