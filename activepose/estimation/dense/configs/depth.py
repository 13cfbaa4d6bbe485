"""The schedule of the pose search in measured depth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IcpRound:
    """One round of successive halving.

    Attributes:
        pose_count: The number of poses that enter it.
        point_count: The number of measured points.
        scales: The scale of the robust loss in each ICP step, in diameters.
    """

    pose_count: int
    point_count: int
    scales: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class DepthSearchConfig:
    """The search for the poses that fit the depth in one predicted mask.

    Attributes:
        grid_rotation_count: The number of grid rotations, by the network's score, that are scored against the depth.
        first_round: It starts from the best of those.
        second_round: It continues from the best distinct results.
        restart_round: It starts from rotations and near-symmetries of the best pose. Its `pose_count` is the number
            of results that join the last round.
        last_round: Its best `pose_count` results are rendered and compared pixel by pixel.
        max_score_gap: A pose is not rendered if its template score trails the best by more than this.
        max_logit_gap: A rendered pose is dropped if its `ViewConsistency.logit` trails the best by more than this.
        min_promising_logit: No more poses are rendered if the first two are below this logit.
        max_distance_ratio: A mask is not searched if its depth differs from the predicted one by over this factor.
    """

    grid_rotation_count: int = 1200
    first_round: IcpRound = IcpRound(pose_count=128, point_count=40, scales=(0.15, 0.12, 0.08, 0.06))
    second_round: IcpRound = IcpRound(pose_count=24, point_count=128, scales=(0.08, 0.06, 0.05, 0.04))
    restart_round: IcpRound = IcpRound(pose_count=8, point_count=64, scales=(0.1, 0.08, 0.06))
    last_round: IcpRound = IcpRound(pose_count=6, point_count=192, scales=(0.06, 0.04, 0.03, 0.025))
    max_score_gap: float = 0.3
    max_logit_gap: float = 2.0
    min_promising_logit: float = -4.0
    max_distance_ratio: float = 1.7
