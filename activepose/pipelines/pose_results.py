"""The results of `estimate_dataset`, and their JSON form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from activepose.estimation.estimate import Estimate, EstimateResult
from activepose.estimation.model import Model
from activepose.evaluation.rejections import format_verdict
from activepose.geometry.poses import Array, Pose
from activepose.scenes.observed import Observed


def serialize_array(array: Array | None) -> list[Any] | None:
    """Convert an optional array to nested lists for JSON."""
    return None if array is None else array.tolist()


def serialize_estimate(estimate: Estimate) -> dict[str, Any]:
    """Serialize the fields of an estimate that do not depend on a frame.

    Args:
        estimate: An estimate, accepted or not.

    Returns:
        The JSON keys that every pose result shares: `part`, `verdict`, `cause` and `score`.
    """
    return {"part": estimate.part, "verdict": estimate.verdict, "cause": estimate.cause, "score": estimate.score}


def format_rejection(estimate: Estimate) -> str:
    """Describe a rejected estimate in one line, with its part, its verdict and any likely cause."""
    return f"rejected: {estimate.part} is {format_verdict(estimate.verdict, estimate.cause)}"


@dataclass(frozen=True, eq=False)
class InstancePose(EstimateResult):
    """An estimate, expressed in the views of its group. Poses are (4, 4), in meters.

    Attributes:
        estimate: The model's estimate, from which every property is derived.
        part_id: The part's id in the scene, which is its BOP object id.
        observed_views: The reported poses of each image of the group, including those that were not fused.
    """

    part_id: int
    observed_views: tuple[Observed, ...]

    @property
    def covariance(self) -> Array | None:
        """The (6, 6) covariance of `frame_from_part`, as in `Estimate`."""
        return self.estimate.covariance

    @property
    def frame_from_part(self) -> Pose:
        """The pose in the frame in which the part is stationary."""
        return self.estimate.frame_from_part

    @property
    def relative_to(self) -> str:
        """The name of the reference frame."""
        return self.estimate.reference

    @property
    def reference_from_part(self) -> Pose:
        """The pose in the reference frame, in the group's first view."""
        return self.estimate.reference_from_part(self.observed_views[0])

    @property
    def world_from_part(self) -> Pose:
        """The pose in the world frame, in the group's first view."""
        return self.estimate.world_from_part(self.observed_views[0])

    @property
    def camera_from_part(self) -> list[Pose]:
        """The pose in the camera frame of each of `observed_views`."""
        return [self.estimate.camera_from_part(observed) for observed in self.observed_views]

    def to_json(self) -> dict[str, Any]:
        """Return this instance's entry in the output of `estimate --json`."""
        return {
            "part": self.part,  # Listed here so that the id follows the name in the output.
            "part_id": self.part_id,
            **serialize_estimate(self.estimate),
            "covariance": serialize_array(self.covariance),
            "frame_from_part": self.frame_from_part.tolist(),
            "relative_to": self.relative_to,
            **_serialize_view_poses(self),
        }


@dataclass(frozen=True, eq=False)
class GroupPose:
    """The estimates for one group of views.

    `part_id` and the three poses are those of `best_instance`. The poses are None if no instance was accepted.

    Attributes:
        group: The group's index in the data.
        views: The transform names of the images that were fused.
        seconds: The time spent on prediction and fusion.
        images: The BOP scene id and image id of each image of the group.
        instances: Every instance, accepted or not, the best first.
        default_part_id: The value of `part_id` if no instance was accepted.
    """

    group: int
    views: list[str]
    seconds: float
    images: list[tuple[int, int]]
    instances: list[InstancePose]
    default_part_id: int

    @property
    def accepted_instances(self) -> list[InstancePose]:
        return [instance for instance in self.instances if instance.estimate.accepted]

    @property
    def best_instance(self) -> InstancePose | None:
        """The best accepted instance."""
        return next(iter(self.accepted_instances), None)

    @property
    def part_id(self) -> int:
        return self.best_instance.part_id if self.best_instance else self.default_part_id

    @property
    def reference_from_part(self) -> Pose | None:
        return self.best_instance.reference_from_part if self.best_instance else None

    @property
    def world_from_part(self) -> Pose | None:
        return self.best_instance.world_from_part if self.best_instance else None

    @property
    def camera_from_part(self) -> list[Pose] | None:
        return self.best_instance.camera_from_part if self.best_instance else None

    def to_json(self) -> dict[str, Any]:
        """Return this group's entry in the output of `estimate --json`."""
        return {
            "group": self.group,
            "part_id": self.part_id,
            "views": self.views,
            "seconds": self.seconds,
            "images": self.images,
            "instances": [instance.to_json() for instance in self.instances],
            **_serialize_view_poses(self),
        }


def serialize_results(model: Model, group_poses: Sequence[GroupPose]) -> dict[str, Any]:
    """Build the output of `estimate --json`.

    Args:
        model: The model that gave the results. It may be closed.
        group_poses: The result of each group.

    Returns:
        The JSON document.
    """
    references = (instance.relative_to for group_pose in group_poses for instance in group_pose.instances)
    return {
        "model": model.name,
        "part": ", ".join(model.scene.parts),
        "relative_to": next(references, model.scene.spec.relative_to),
        "groups": [group_pose.to_json() for group_pose in group_poses],
    }


def _serialize_view_poses(result: InstancePose | GroupPose) -> dict[str, Any]:
    camera_poses = result.camera_from_part
    return {
        "reference_from_part": serialize_array(result.reference_from_part),
        "world_from_part": serialize_array(result.world_from_part),
        "camera_from_part": None if camera_poses is None else [pose.tolist() for pose in camera_poses],
    }
