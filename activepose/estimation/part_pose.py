"""The result of `Model.estimate_poses`."""

from collections.abc import Sequence
from dataclasses import dataclass

from activepose.errors import UserError
from activepose.estimation.estimate import EstimateResult
from activepose.estimation.tracking.track import Track, TrackStatus
from activepose.geometry.poses import Array, Pose
from activepose.redaction import quote_value
from activepose.scenes.observed import Observed
from activepose.scenes.pose_formats import METERS_PER_UNIT, POSE_FORMATS, PoseFormat


def get_pose_format(notation: str) -> PoseFormat:
    """Look up a notation such as "kuka", ignoring case. Raise `UserError` if it is unknown."""
    pose_format = POSE_FORMATS.get(str(notation).lower())
    if pose_format is None:
        raise UserError(
            f"notation must be one of {', '.join(POSE_FORMATS)}, got {quote_value(notation)}.", parameters=["notation"]
        )
    return pose_format


@dataclass(frozen=True, eq=False, repr=False)
class PartPose(EstimateResult):
    """The pose of one instance of a part, which is that of its mesh file's frame. Poses are (4, 4), in meters.

    Attributes:
        estimate: The model's estimate, from which every property is derived.
        observed_views: The camera and its pose in each image.
        track: The state that the next frame continues from, when this pose is passed as `previous`.
    """

    observed_views: tuple[Observed, ...]
    track: Track

    def __repr__(self) -> str:
        position = ", ".join(f"{value:z.4f}" for value in self.world_from_part[:3, 3])
        return f"PartPose(part={self.part!r}, verdict={self.verdict!r}, score={self.score:.2f}, position=({position}))"

    @property
    def accepted(self) -> bool:
        """Whether a robot may act on the pose."""
        return self.estimate.accepted

    @property
    def tracking_status(self) -> TrackStatus:
        """Whether a search `detected` the pose, it was `tracked` from `previous`, or it is a `lost` track's last."""
        return self.track.status

    @property
    def track_id(self) -> int | None:
        """The instance's identity while it is tracked. None for a detection that is too uncertain to be tracked."""
        return self.track.track_id

    @property
    def camera_from_part(self) -> Pose:
        """The pose in the first image's camera frame: x right, y down, z forward."""
        return self.estimate.camera_from_part(self.observed_views[0])

    @property
    def camera_from_part_by_view(self) -> list[Pose]:
        """The pose in the camera frame of each image."""
        return [self.estimate.camera_from_part(observed) for observed in self.observed_views]

    @property
    def world_from_part(self) -> Pose:
        """The pose in the frame of `camera_pose`. Without one, it equals `camera_from_part`."""
        return self.estimate.world_from_part(self.observed_views[0])

    @property
    def covariance(self) -> Array | None:
        """The (6, 6) covariance in the axes of the world frame, as in `Estimate`."""
        return self.estimate.covariance

    def to_values(self, notation: str, unit: str | None = None) -> tuple[float, ...]:
        """Convert `world_from_part` to a robot maker's numbers.

        Args:
            notation: A notation's name, such as "ur", "kuka", "fanuc", "abb" or "quat-xyzw".
            unit: The length unit, "m" or "mm". The default is the maker's, or meters for a neutral notation.

        Returns:
            The values, in the notation's order.

        Raises:
            UserError: If `notation` or `unit` is unknown.
        """
        if unit not in (None, *METERS_PER_UNIT):
            raise UserError(f'unit must be "m" or "mm", got {quote_value(unit)}.', parameters=["unit"])
        pose_format = get_pose_format(notation)
        return pose_format.values(self.world_from_part, unit or pose_format.unit or "m")

    def to_text(self, notation: str) -> str:
        """Format `world_from_part` in the syntax of a robot maker's programs. See `to_values`."""
        return get_pose_format(notation).text(self.world_from_part)


def extract_tracks(previous: PartPose | Sequence[PartPose]) -> list[Track]:
    """Return the tracks of the argument `previous` of `Model.estimate_poses`, or raise `UserError` for another type."""
    poses = previous if isinstance(previous, list | tuple) else [previous]
    tracks = []
    for pose in poses:
        if not isinstance(pose, PartPose):
            raise UserError(
                f"previous must be a result of estimate_poses or a list of them, got {type(pose).__name__}. A matrix "
                "lacks the verdict that tracking continues from.",
                parameters=["previous"],
            )
        tracks.append(pose.track)
    return tracks
