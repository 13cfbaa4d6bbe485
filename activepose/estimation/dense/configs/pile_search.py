"""The thresholds of the depth search in a pile."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PileSearchConfig:
    """The search for the instances of a crowded part in a view that has depth. A logit is a `ViewConsistency.logit`.

    Attributes:
        min_explaining_logit: A pose with this logit explains its inlier pixels.
        min_unexplained_area: A prediction is searched only if the unexplained part of its visible mask is this
            fraction of its amodal mask.
        max_center_offset: A pose that is farther from its crop's center, in diameters, is scored in a new crop.
        min_recentered_logit: That needs this logit in the first crop.
        min_certain_logit: The new crop is searched too, unless the pose has this logit in it.
        min_proposal_score: A detection is a proposal from this score, after it is multiplied by the unexplained
            fraction of its neighborhood.
        proposal_distance: The minimum distance between two proposals, in diameters.
        max_failure_count: The search of proposals stops after this many in a row that explain nothing.
    """

    min_explaining_logit: float = 1.5
    min_unexplained_area: float = 0.4
    max_center_offset: float = 0.1
    min_recentered_logit: float = -3.0
    min_certain_logit: float = 4.0
    min_proposal_score: float = 0.03
    proposal_distance: float = 0.15
    max_failure_count: int = 5
