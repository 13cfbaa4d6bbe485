"""The thresholds of association across views."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MatchingConfig:
    """Association of predictions across views.

    Attributes:
        min_inlier_score: A view is an inlier above this consistency score. It is tried from half of it.
        explained_score_ratio: A prediction starts no hypothesis if an existing one scores more than this fraction of
            its confidence.
        min_competitor_score_ratio: A single-view hypothesis is skipped below this fraction of an existing
            hypothesis's score for the same prediction.
        gate_distance: The maximum distance from the expected center's ray to a matching prediction, in diameters.
        max_mahalanobis_squared: The gate on the extrinsic errors. With several views it grows by 6 for each.
        incremental_view_count: Until a hypothesis has this many inlier views, each new one triggers a solve.
        fallback_view_count: The number of views that the fallback search covers.
        max_new_prediction_count: The maximum number of predictions that one search adds to a view.
    """

    min_inlier_score: float = 0.12
    explained_score_ratio: float = 0.75
    min_competitor_score_ratio: float = 0.3
    gate_distance: float = 0.45
    max_mahalanobis_squared: float = 30.0
    incremental_view_count: int = 5
    fallback_view_count: int = 5
    max_new_prediction_count: int = 3
