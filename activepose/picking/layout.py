"""What pick planning derives from a scene once: the region that parts occupy, resolutions and static obstacles."""

from dataclasses import dataclass

import numpy as np

from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array
from activepose.picking.part_shapes import PartShape
from activepose.picking.point_clouds import PointCloud, sample_mesh_evenly
from activepose.picking.results import ObstacleKind
from activepose.scenes.picking_schema import PickingSpec
from activepose.scenes.scene import Scene
from activepose.scenes.scenery import Scenery
from activepose.scenes.sensor_schema import DepthSensorSpec

_SAMPLES_PER_DIAMETER = 28  # Of the smallest part.
_MAX_SAMPLES_PER_SIDE = 400  # Of the region, which bounds the cost for tiny parts.
_SAMPLES_PER_BLOCK = 8
# The largest spacing of an obstacle's samples, as a multiple of the required clearance. With a larger one, a corner of
# the gripper can enter the obstacle between its samples.
MAX_OBSTACLE_SPACING_CLEARANCES = 2.0
_HOLE_WIDTH_FRACTION = 0.25  # Of the lowest part's height.


@dataclass(frozen=True, eq=False)
class Layout:
    """Lengths are in meters, in the table frame.

    Attributes:
        footprint: (2, 2) minimum and maximum x and y of the floor on which parts lie.
        floor_height: The z of that floor, including its relief.
        pile_height: The z above which nothing is expected.
        spacing: The distance between neighboring samples of a surface.
        obstacle_spacing: The same for an obstacle, from which the clearance is measured. At most `spacing`.
        max_hole_width: The width of the widest depth hole that is filled.
        depth_noise: The standard deviation of a depth measurement at 1 m.
    """

    footprint: Array
    floor_height: float
    pile_height: float
    spacing: float
    obstacle_spacing: float
    max_hole_width: float
    depth_noise: float

    @property
    def block_size(self) -> float:
        """The `block_size` of point clouds."""
        return _SAMPLES_PER_BLOCK * self.spacing

    @property
    def center(self) -> Array:
        """(3,) center of the volume between the floor and `pile_height`."""
        return np.append(self.footprint.mean(axis=0), (self.floor_height + self.pile_height) / 2)

    def is_over_footprint(self, points: Array, margin: float = 0.0) -> Array:
        """Return an (n,) mask of the (n, 3) `points` that are over the footprint, expanded by `margin`."""
        (min_x, min_y), (max_x, max_y) = self.footprint + np.array([[-margin], [margin]])
        x, y, _ = points.T
        return (x >= min_x) & (x <= max_x) & (y >= min_y) & (y <= max_y)


def build_layout(scene: Scene, spec: PickingSpec, shapes: list[PartShape]) -> Layout:
    """Derive the layout.

    Args:
        scene: The cell's scene.
        spec: The `cell.picking` section.
        shapes: The parts that are not held.
    """
    footprint = np.outer((-0.5, 0.5), scene.work_area_size)
    floor_height = 0.0
    if scene.container is not None:
        interior = scene.container.interior
        floor_height = interior.floor_height + interior.floor_relief
        footprint = interior.footprint
    min_diameter = min(shape.diameter for shape in shapes)
    default_hole_width = _HOLE_WIDTH_FRACTION * min(shape.min_height for shape in shapes)
    spacing = max(min_diameter / _SAMPLES_PER_DIAMETER, np.ptp(footprint, axis=0).max().item() / _MAX_SAMPLES_PER_SIDE)
    return Layout(
        footprint=footprint,
        floor_height=floor_height,
        pile_height=spec.pile_height or _compute_pile_height(scene, shapes),
        spacing=spacing,
        obstacle_spacing=min(spacing, MAX_OBSTACLE_SPACING_CLEARANCES * spec.clearance),
        max_hole_width=default_hole_width if spec.max_hole_width is None else spec.max_hole_width,
        depth_noise=(scene.spec.camera.depth_sensor or DepthSensorSpec()).noise,
    )


def sample_static_obstacles(scene: Scene, layout: Layout, reach: float) -> dict[ObstacleKind, PointCloud]:
    """Sample the container and the background.

    Args:
        scene: The cell's scene.
        layout: Its layout.
        reach: How far the gripper can be from the footprint, in meters. Farther triangles are omitted.

    Returns:
        The points of each kind of obstacle that the scene has.
    """
    bounds = np.column_stack([layout.footprint, (0, layout.pile_height)]) + np.array([[-reach], [reach]])
    obstacles: dict[ObstacleKind, PointCloud] = {}
    sources: dict[ObstacleKind, Scenery | None] = {"container": scene.container, "scenery": scene.background}
    for kind, scenery in sources.items():
        if scenery is None:
            continue
        triangles = scenery.mesh.vertices[scenery.mesh.faces]
        is_near = ((triangles.max(axis=1) > bounds[0]) & (triangles.min(axis=1) < bounds[1])).all(axis=1)
        if is_near.any():
            mesh = Mesh(vertices=scenery.mesh.vertices, faces=scenery.mesh.faces[is_near])
            obstacles[kind] = PointCloud(sample_mesh_evenly(mesh, layout.obstacle_spacing), layout.block_size)
    return obstacles


def _compute_pile_height(scene: Scene, shapes: list[PartShape]) -> float:
    """Return the z that the scene's objects can reach. In a container with walls, no center is above the rim."""
    object_size = max(shape.diameter for shape in shapes)
    if scene.spec.clutter.count[1]:
        object_size = max(object_size, scene.spec.clutter.size[1])
    if scene.container is None or not scene.container.interior.is_enclosed:
        return max(scene.max_pile_height, object_size)
    interior = scene.container.interior
    return max(interior.rim_height, interior.floor_height + object_size / 2) + object_size / 2
