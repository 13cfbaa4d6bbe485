"""The thresholds of duplicate suppression and classification."""

from dataclasses import dataclass

from activepose.estimation.dense.confidence import DEFAULT_CALIBRATION, ConfidenceCalibration


@dataclass(frozen=True, kw_only=True)
class VerdictConfig:
    """Duplicate suppression and classification. A logit is the log odds that the images support a pose.

    Attributes:
        calibration: The model's score and covariance.
        min_surplus_edge_ratio: An instance beyond the scene's `count` needs this ratio to the highest edge inlier
            fraction of any.
        min_listed_logit: Hypotheses at or below this logit before refinement are not reported.
        min_present_logit: From this logit, an instance counts toward the scene's `count` and gets the model check.
        min_accepted_logit: Estimates below this logit are unsupported.
        second_pass_logit_range: A refined hypothesis strictly within this range gets a second pass.
        ambiguity_margin: The logit by which one view must prefer a pose to a competitor. Errors are correlated, so n
            views need sqrt(n) times this.
        min_competitor_distance: A competitor of the same part that is nearer to the refined pose, by
            `ObjectModel.compute_pose_distance`, is a coarse version of it.
        min_agreement_lead: The photometric agreement by which a searched pose must lead each of its near-symmetries.
        min_depth_difference: Two poses look different where their depths differ by more than this, in diameters.
        duplicate_center_distance: Hypotheses of one part with nearer centers, in diameters, are one instance.
        min_crowded_view_count: Without depth, a pose in a pile is ambiguous with fewer inlier views than this, unless
            every view is one.
        default_tolerance: The tolerance of a scene that states none, in diameters.
    """

    calibration: ConfidenceCalibration = DEFAULT_CALIBRATION
    min_surplus_edge_ratio: float = 0.65
    min_listed_logit: float = -0.5
    min_present_logit: float = 0.0
    min_accepted_logit: float = 2.2
    second_pass_logit_range: tuple[float, float] = (-4.0, 5.0)
    ambiguity_margin: float = 1.0
    min_competitor_distance: float = 0.25
    min_agreement_lead: float = 0.05
    min_depth_difference: float = 0.03
    duplicate_center_distance: float = 0.1
    min_crowded_view_count: int = 3
    default_tolerance: float = 0.2
