"""The collision tests of straight approaches to one instance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.picking.free_space import find_free_points
from activepose.picking.gripper import Gripper
from activepose.picking.part_shapes import PartShape
from activepose.picking.point_clouds import PointCloud
from activepose.picking.results import ObstacleKind
from activepose.picking.snapshot import Snapshot, compute_robust_minimum

_MAX_CONTRADICTED_FRACTION = 0.2  # Of a part's surface, in measured free space.


class Clearance(NamedTuple):
    """The distance from the swept gripper to its nearest obstacle.

    Attributes:
        distance: In meters, negative for an overlap.
        obstacle_kind: The first kind that is closer than the required clearance, or None if none is.
    """

    distance: float
    obstacle_kind: ObstacleKind | None


class Target:
    """One accepted instance among its obstacles. Poses and points are in the table frame.

    Args:
        snapshot: The state of the cell.
        instance: The index of the instance's estimate.
        shape: Its part.
        static_obstacles: Each known obstacle other than a part, with its kind.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        instance: int,
        shape: PartShape,
        static_obstacles: Sequence[tuple[ObstacleKind, PointCloud]],
    ) -> None:
        self._snapshot = snapshot
        self._instance = instance
        self._shape = shape
        self._static_obstacles = static_obstacles
        self._table_from_part = snapshot.part_poses[instance]
        self._part_from_table = invert_pose(self._table_from_part)

    def is_contradicted(self) -> bool:
        """Return whether depth shows free space where much of the instance's surface should be."""
        points = transform_points(self._table_from_part, self._shape.points[::8])
        is_free = find_free_points(self._snapshot.measured_views, points, self._snapshot.depth_tolerance)
        return bool(is_free.mean() > _MAX_CONTRADICTED_FRACTION)

    def compute_covered_fraction(self) -> float:
        """Return the fraction of the instance that lies under another part or under any measured surface."""
        snapshot = self._snapshot
        center = transform_points(self._table_from_part, self._shape.center)
        radius = self._shape.diameter / 2
        part_indices = snapshot.part_cloud.find_points_above(center, radius)
        part_indices = part_indices[snapshot.part_cloud_instances[part_indices] != self._instance]
        depth_points = snapshot.depth_cloud.points[snapshot.depth_cloud.find_points_above(center, radius)]
        is_foreign = self._compute_surface_distances(depth_points) > snapshot.depth_tolerance
        obstacle_points = np.vstack([snapshot.part_cloud.points[part_indices], depth_points[is_foreign]])
        return self._shape.compute_covered_fraction(self._table_from_part, obstacle_points)

    def find_unobserved_points(self, points: Array, contact_margin: float) -> Array:
        """Find the points of a swept gripper that are not known to be free.

        Args:
            points: (n, 3) float32 samples of its boundary.
            contact_margin: Depth cannot show that a point is free within the depth tolerance plus this distance of the
                instance's own surface. Only `measure_clearance` tests that shell.

        Returns:
            Indices into `points`.
        """
        snapshot = self._snapshot
        indices = np.flatnonzero(points[:, 2] < snapshot.pile_height)
        indices = indices[~find_free_points(snapshot.free_views, points[indices])]
        return indices[self._compute_surface_distances(points[indices]) > snapshot.depth_tolerance + contact_margin]

    def measure_clearance(
        self, gripper: Gripper, table_from_tool: Pose, approach_distance: float, limits: tuple[float, float]
    ) -> Clearance:
        """Measure the distance from everything but the instance itself.

        Args:
            gripper: The open gripper.
            table_from_tool: Its (4, 4) pose at the grasp.
            approach_distance: The length of the approach, in meters.
            limits: The required clearance, and the distance beyond which obstacles are ignored.
        """
        snapshot = self._snapshot
        min_distance, distance = limits
        prisms = gripper.sweep_prisms(approach_distance) + ([gripper.closing_region] if gripper.closing_region else [])
        for kind, cloud in self._static_obstacles:
            distance = cloud.find_nearby_points(prisms, table_from_tool, distance)[1].min(initial=distance).item()
            if distance < min_distance:
                return Clearance(distance=distance, obstacle_kind=kind)
        height = table_from_tool[2, 3] + gripper.compute_lowest_offsets(table_from_tool[None, 2, :3])[0]
        distance = min(distance, float(height))
        if distance < min_distance:
            return Clearance(distance=distance, obstacle_kind="scenery")

        indices, distances = snapshot.part_cloud.find_nearby_points(prisms, table_from_tool, distance)
        distance = distances[snapshot.part_cloud_instances[indices] != self._instance].min(initial=distance).item()
        if distance < min_distance:
            return Clearance(distance=distance, obstacle_kind="other_part")

        indices, distances = snapshot.depth_cloud.find_nearby_points(prisms, table_from_tool, distance)
        is_foreign = self._compute_surface_distances(snapshot.depth_cloud.points[indices]) > snapshot.depth_tolerance
        distance = min(distance, compute_robust_minimum(distances[is_foreign]))
        return Clearance(distance=distance, obstacle_kind="unexplained_depth" if distance < min_distance else None)

    def _compute_surface_distances(self, points: Array) -> Array:
        return self._shape.compute_distances(transform_points(self._part_from_table, points))
