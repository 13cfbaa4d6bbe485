"""The interface to the robot that carries the camera, and an implementation that replays recorded observations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation

from activepose.geometry.poses import Array, Pose, compute_pose_difference, make_pose, transform_points
from activepose.planning.looks import Look, Optics
from activepose.scenes.fields import Noise

_TRANSLATION_COST_NATS = 0.9  # For a move as long as the median distance from the viewpoints to the world origin.
_ROTATION_COST_NATS_PER_RADIAN = 0.1
_LIFT_STEP_METERS = 0.005


class Platform(ABC):
    """Moves a camera between named viewpoints.

    Attributes:
        viewpoints: `world_from_camera` of each candidate viewpoint, by name.
        optics: The sensor parameters.
        at: The name of the current viewpoint, or None if the camera is elsewhere.
        drift: The odometry error that accumulates over one meter of travel.
    """

    viewpoints: dict[str, Pose]
    optics: Optics
    at: str | None
    drift = Noise()

    @abstractmethod
    def where(self) -> Pose:
        """Return the current `world_from_camera`."""

    @abstractmethod
    def reachable(self, obstacles: Array) -> list[str]:
        """Find the viewpoints that have a collision-free path from the current pose.

        Args:
            obstacles: (n, 4) vertical cylinders in the world frame: x, y, radius and top, in meters.

        Returns:
            The viewpoints' names.
        """

    def is_reachable(self, viewpoint: str, obstacles: Array) -> bool:
        """Return whether `reachable` would list `viewpoint`."""
        return viewpoint in self.reachable(obstacles)

    @abstractmethod
    def go(self, viewpoint: str) -> None:
        """Move to `viewpoint`, and set `at`."""

    @abstractmethod
    def look(self) -> Look:
        """Capture an observation at the current pose."""

    def costs(self) -> dict[str, float]:
        """Return the cost in nats of the move to each viewpoint, by name (Eidenberger et al., section V-B)."""
        current_pose = self.where()
        median_distance = np.median([np.linalg.norm(pose[:3, 3]) for pose in self.viewpoints.values()])
        unit_costs = (_TRANSLATION_COST_NATS / max(median_distance, 1e-3), _ROTATION_COST_NATS_PER_RADIAN)
        return {
            name: float(np.dot(unit_costs, compute_pose_difference(current_pose, pose)))
            for name, pose in self.viewpoints.items()
        }


def raise_viewpoint(world_from_camera: Pose, points: Array, min_height: float) -> Pose:
    """Move a camera straight up, and keep it aimed at the same point.

    Args:
        world_from_camera: The (4, 4) original pose. It is aimed at the point of its axis nearest to the world origin.
        points: (n, 3) points that move with the camera, in its frame.
        min_height: The world z that all of `points` must reach, in meters.

    Returns:
        The lowest such (4, 4) pose, to within 5 mm.
    """
    axis = world_from_camera[:3, 2]
    line_of_sight = axis * max(float(-world_from_camera[:3, 3] @ axis), _LIFT_STEP_METERS)
    pose = world_from_camera
    lift = np.zeros(3)
    while transform_points(pose, points)[:, 2].min() < min_height:
        lift[2] += _LIFT_STEP_METERS
        rotation = Rotation.align_vectors(line_of_sight - lift, axis)[0]
        pose = make_pose(rotation.as_matrix() @ world_from_camera[:3, :3], world_from_camera[:3, 3] + lift)
    return pose


class ReplayPlatform(Platform):
    """Offers recorded observations as viewpoints, all of which are reachable.

    Args:
        observations: The observations, by viewpoint name.
        start_viewpoint: The initial viewpoint. The default is the first.
    """

    def __init__(self, observations: Mapping[str, Look], start_viewpoint: str | None = None) -> None:
        self._observations = observations
        self.viewpoints = {name: observation.world_from_camera for name, observation in observations.items()}
        self.go(start_viewpoint or next(iter(observations)))
        self.optics = self._current_observation.optics

    def where(self) -> Pose:
        return self._current_observation.world_from_camera

    def reachable(self, obstacles: Array) -> list[str]:
        return list(self._observations)

    def go(self, viewpoint: str) -> None:
        self._current_observation = self._observations[viewpoint]
        self.at = viewpoint

    def look(self) -> Look:
        return self._current_observation
