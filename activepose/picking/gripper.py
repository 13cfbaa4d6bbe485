"""The collision model of a gripper, in the tool frame."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from activepose.geometry.mesh.solids import transform_mesh
from activepose.geometry.poses import Array
from activepose.io.meshes.reader import read_mesh
from activepose.picking.mesh_prisms import enclose_mesh
from activepose.picking.prisms import Prism, compute_union_distances
from activepose.scenes.mesh_loading import resolve_path
from activepose.scenes.picking_schema import GripperFingers, GripperSpec


@dataclass(frozen=True, eq=False)
class Gripper:
    """A gripper at one finger opening. Lengths are in meters.

    Attributes:
        prisms: Its solids.
        opening: The distance between the fingers, or None if it has none.
        closing_region: The space between the fingers, where only the target may be. None if it has no fingers.
    """

    prisms: tuple[Prism, ...]
    opening: float | None = None
    closing_region: Prism | None = None

    def add_fingers(self, fingers: GripperFingers, opening: float) -> Gripper:
        """Return this gripper with two fingers whose inner faces are `opening` apart."""
        x_range = (-fingers.width / 2, fingers.width / 2)
        inner = opening / 2
        outer = inner + fingers.thickness
        finger_prisms = [
            Prism.from_ranges(x_range, y_range, fingers.z) for y_range in ((-outer, -inner), (inner, outer))
        ]
        return Gripper(
            prisms=(*self.prisms, *finger_prisms),
            opening=opening,
            closing_region=Prism.from_ranges(x_range, (-inner, inner), fingers.z),
        )

    def sweep_prisms(self, approach_distance: float) -> list[Prism]:
        """Return the volume that the solids sweep during an approach of `approach_distance`."""
        return [prism.sweep_backward(approach_distance) for prism in self.prisms]

    def compute_lowest_offsets(self, up_directions: Array) -> Array:
        """Return the (n,) height of the lowest point relative to the tool origin, for (n, 3) unit `up_directions`."""
        x, y, z = up_directions.T
        return np.minimum.reduce(
            [
                up_directions[:, :2] @ prism.center
                - np.abs(up_directions[:, :2]) @ prism.half_extents
                - prism.radius * np.hypot(x, y)
                + np.minimum(z * prism.z_range[0], z * prism.z_range[1])
                for prism in self.prisms
            ]
        )

    def sample_swept_surface(self, height: float, max_tilt: float, spacing: float) -> Array:
        """Sample the boundary of the volume that an approach sweeps.

        Args:
            height: The samples cover every point up to this height above the tool origin.
            max_tilt: The largest angle between the approach and the vertical, in radians.
            spacing: The maximum distance between neighboring samples.

        Returns:
            (n, 3) float32 points, by descending z.
        """
        min_z = -(height + self.radius * math.sin(max_tilt)) / math.cos(max_tilt)
        swept = [prism._replace(z_range=(min(min_z, prism.z_range[1]), prism.z_range[1])) for prism in self.prisms]
        points = np.vstack([prism.sample_surface(spacing) for prism in swept])
        points = points[compute_union_distances(self.sweep_prisms(-2 * min_z), points) > -spacing / 4]
        return points[np.argsort(-points[:, 2], kind="stable")].astype(np.float32)

    @property
    def radius(self) -> float:
        """The largest distance of a solid's point from the z axis."""
        return max(math.hypot(*(np.abs(prism.center) + prism.half_extents)) + prism.radius for prism in self.prisms)


def load_gripper_body(spec: GripperSpec, base_directory: Path) -> Gripper:
    """Build a gripper without its `fingers`, whose opening depends on the grasp.

    Args:
        spec: The `cell.gripper` section.
        base_directory: The directory that a relative mesh path starts from.

    Returns:
        The boxes, the cylinders, and prisms that enclose the meshes.

    Raises:
        UserError: If a mesh is missing, corrupt or of implausible size.
    """
    prisms = [Prism.from_ranges(box.x, box.y, box.z) for box in spec.boxes]
    prisms += [
        Prism(center=cylinder.center, half_extents=(0.0, 0.0), radius=cylinder.diameter / 2, z_range=cylinder.z)
        for cylinder in spec.cylinders
    ]
    for entry in spec.meshes:
        mesh = read_mesh(resolve_path(entry.mesh, base_directory), entry.units, require_colors=False)
        prisms += enclose_mesh(transform_mesh(mesh, entry.pose.to_matrix()))
    return Gripper(prisms=tuple(prisms))
