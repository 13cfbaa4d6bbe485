"""The result of pick planning, and its JSON form."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from activepose.estimation.estimate import EstimateResult
from activepose.geometry.poses import Array, Pose

type PickStatus = Literal["pickable", "unpickable", "empty", "unknown"]
type ObstacleKind = Literal["container", "scenery", "other_part", "unexplained_depth"]
type Reason = (
    Literal["rejected", "no_grasp", "low_score", "contradicted", "covered", "tilted", "imprecise", "unobserved"]
    | ObstacleKind
)

STATUS_DESCRIPTIONS: dict[PickStatus, str] = {
    "pickable": "At least one part is pickable.",
    "unpickable": "Something remains, but no part is pickable.",
    "empty": "Depth shows that no part remains.",
    "unknown": "No part was detected, but depth does not show that none remains.",
}
REASON_DESCRIPTIONS: dict[Reason, str] = {
    "rejected": "its pose was not accepted",
    "no_grasp": "cell.grasp_frames has no entry for it",
    "low_score": "its score is below picking.min_score",
    "contradicted": "depth shows free space at its pose",
    "covered": "more of it is covered than picking.max_covered_fraction",
    "tilted": "every approach exceeds picking.max_tilt_deg",
    "imprecise": "the grasp position is less certain than picking.tolerance or approach_tolerance",
    "container": "the container blocks the approach",
    "scenery": "the table, a fixture or the background blocks the approach",
    "other_part": "another part blocks the approach",
    "unexplained_depth": "a measured surface of no known object blocks the approach",
    "unobserved": "no depth image shows that the approach is free",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Pick(EstimateResult):
    """A collision-free grasp of one instance. Poses are (4, 4), and lengths are in meters.

    Attributes:
        estimate: The instance's accepted estimate.
        instance: The index of `estimate` in the planner's input.
        table_from_part: The estimated pose.
        grasp: The name of the grasp frame.
        base_from_grasp: The tool frame at the grasp, in the robot's base frame.
        base_from_approach: The start of the checked straight approach, with the whole gripper above the pile.
        part_from_grasp: The grasp frame after the symmetry and the gripper rotation that were selected.
        covariance: (6, 6) of `base_from_grasp` in the base frame's axes: position, then rotation vector. None if the
            model estimates no covariance.
        opening: The distance between the fingers during the approach, or None if the gripper has no fingers.
        clearance: The gripper's least distance from an obstacle, limited to five times `picking.clearance`.
        covered_fraction: The fraction of the instance's area, seen from above, that lies under something else.
        quality: The sort key, from 0 to 1.
    """

    instance: int
    table_from_part: Pose
    grasp: str
    base_from_grasp: Pose
    base_from_approach: Pose
    part_from_grasp: Pose
    covariance: Array | None
    opening: float | None
    clearance: float
    covered_fraction: float
    quality: float

    def to_json(self) -> dict[str, Any]:
        """Return this pick's entry in JSON output."""
        return {
            "part": self.part,
            "instance": self.instance,
            "grasp": self.grasp,
            "quality": self.quality,
            "score": self.score,
            "clearance": self.clearance,
            "covered_fraction": self.covered_fraction,
            "opening": self.opening,
            "base_from_grasp": self.base_from_grasp.tolist(),
            "base_from_approach": self.base_from_approach.tolist(),
            "part_from_grasp": self.part_from_grasp.tolist(),
            "covariance": None if self.covariance is None else self.covariance.tolist(),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class UnpickablePart(EstimateResult):
    """An instance without a pick.

    Attributes:
        estimate: Its estimate, accepted or not.
        instance: The index of `estimate` in the planner's input.
        table_from_part: The estimated (4, 4) pose, which may be wrong.
        reason: The first test that it fails, or what stops its least obstructed grasp. A key of `REASON_DESCRIPTIONS`.
        unobserved_points: (n, 3) points in the table frame. If a view shows that they are free, it becomes pickable.
    """

    instance: int
    table_from_part: Pose = field(repr=False)
    reason: Reason
    unobserved_points: Array = field(default_factory=lambda: np.empty((0, 3)), repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return this instance's entry in JSON output."""
        return {"part": self.part, "instance": self.instance, "reason": self.reason, "verdict": self.verdict}


@dataclass(frozen=True, eq=False, kw_only=True)
class PickList:
    """The picks of one static scene. They are alternatives: after one is executed, the others are invalid.

    Attributes:
        status: A key of `STATUS_DESCRIPTIONS`.
        picks: By descending quality, at most three for each instance.
        unpickable: Every other instance.
        surface_points: (n, 3) measured points in the table frame.
        unobserved_floor_points: (n, 3) points just above the floor, in the table frame, that no view shows to be free.
    """

    status: PickStatus
    picks: list[Pick]
    unpickable: list[UnpickablePart]
    surface_points: Array = field(default_factory=lambda: np.empty((0, 3)), repr=False)
    unobserved_floor_points: Array = field(default_factory=lambda: np.empty((0, 3)), repr=False)

    @property
    def best(self) -> Pick | None:
        """The pick with the highest quality, if there is one."""
        return next(iter(self.picks), None)

    @property
    def is_conclusive(self) -> bool:
        """Whether there is a pick, or evidence that no part remains."""
        return self.status in ("pickable", "empty")

    def to_json(self) -> dict[str, Any]:
        """Return the keys that `capture` and `perceive` add to their JSON output."""
        return {
            "pick_status": self.status,
            "picks": [pick.to_json() for pick in self.picks],
            "unpickable": [part.to_json() for part in self.unpickable],
        }
