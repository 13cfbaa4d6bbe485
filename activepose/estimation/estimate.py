"""The result of every estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from activepose.errors import UserError
from activepose.estimation.evidence import PoseEvidence
from activepose.geometry.poses import Array, Pose, invert_pose
from activepose.optimization.pose_solver import ExtrinsicCorrections
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA, TABLE

type Verdict = Literal["accepted", "ambiguous", "imprecise", "inconsistent", "unsupported"]
type Cause = Literal["seating", "hand_eye", "focal_length", "part_size", "mirror_image", "motion", "fixture"]

CAUSE_DESCRIPTIONS: dict[Cause, str] = {
    "seating": "the part is not on the table or in the grasp as the scene states",
    "hand_eye": "the camera is not at its calibrated pose",
    "focal_length": "the focal length differs from the intrinsics",
    "part_size": "the part's size differs from its mesh",
    "mirror_image": "the part is the mirror image of its mesh",
    "motion": "the views disagree: the part moved between them, or a reported pose is wrong",
    "fixture": "a fixture is not at its reported pose",
}


@dataclass(frozen=True, eq=False)
class Estimate:
    """The pose of one instance of a part. The methods express it in other frames, as of one view.

    Attributes:
        part: The part's name in the scene.
        reference: The name of the frame that `reference_from_part` uses.
        frame_from_part: The pose in the frame in which the part is static: the table's or its holder's.
        verdict: Whether a robot may act on the pose, and if not, why.
        score: From 0 to 1. For the dense method, the probability that the pose is correct to 0.2 diameters, unless
            the verdict is `ambiguous` or `inconsistent`.
        covariance: (6, 6) covariance of the center's position in meters and then a rotation vector in radians, in
            the axes of the static frame. None if the method provides none.
        corrections: The estimated errors of the reported poses.
        inlier_views: The indices of the views that a dense estimate was fitted to.
        cause: The likeliest cause of the verdict `inconsistent`, a key of `CAUSE_DESCRIPTIONS`. Otherwise None.
        support: The probability that the part is there at about this pose, however uncertain its position is.
        evidence: What a dense estimate's score and covariance were computed from.
    """

    part: str
    reference: str
    frame_from_part: Pose
    verdict: Verdict = "accepted"
    score: float = 1.0
    covariance: Array | None = None
    corrections: ExtrinsicCorrections = field(default_factory=ExtrinsicCorrections)
    inlier_views: tuple[int, ...] = ()
    cause: Cause | None = None
    support: float = 1.0
    evidence: PoseEvidence | None = field(default=None, repr=False)

    @property
    def accepted(self) -> bool:
        """Whether a robot may act on the pose."""
        return self.verdict == "accepted"

    def world_from_part(self, observed: Observed) -> Pose:
        """Return the part's pose in the world frame, in the view whose reported poses are `observed`."""
        return self.corrections.get_world_pose(observed, self.part) @ self.frame_from_part

    def reference_from_part(self, observed: Observed) -> Pose:
        """Return the part's pose in the `reference` frame, in the view whose reported poses are `observed`."""
        return invert_pose(self.corrections.get_world_pose(observed, self.reference)) @ self.world_from_part(observed)

    def camera_from_part(self, observed: Observed) -> Pose:
        """Return the part's pose in the camera frame, in the view whose reported poses are `observed`."""
        return invert_pose(self.corrections.get_world_pose(observed, CAMERA)) @ self.world_from_part(observed)


def check_reference_frame(frame_name: str, views: Sequence[Observed]) -> None:
    """Check that poses can be expressed relative to a frame.

    Args:
        frame_name: The name of the reference frame.
        views: The reported poses of each view.

    Raises:
        UserError: A view has no reported pose for `frame_name`.
    """
    for view in views:
        if frame_name not in (CAMERA, TABLE, *view.world_from_frame):
            raise UserError(
                f'Poses are relative to {frame_name}, but the image "{view.transform}" has no reported pose for it. '
                f'Report one, or pass relative_to="{TABLE}" or "{CAMERA}".'
            )


@dataclass(frozen=True, eq=False)
class EstimateResult:
    """The base class of results that express an estimate in other frames.

    Attributes:
        estimate: The model's estimate.
    """

    estimate: Estimate

    @property
    def part(self) -> str:
        """The part's name."""
        return self.estimate.part

    @property
    def verdict(self) -> Verdict:
        """The value "accepted", or the reason for rejection."""
        return self.estimate.verdict

    @property
    def cause(self) -> Cause | None:
        """The likeliest fault, if the verdict is "inconsistent"."""
        return self.estimate.cause

    @property
    def score(self) -> float:
        """The ranking score, from 0 to 1."""
        return self.estimate.score
