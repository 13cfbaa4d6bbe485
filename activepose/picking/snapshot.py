"""Everything that is known about one state of the cell: estimated parts, measured surfaces and free space."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from activepose.estimation.estimate import Estimate
from activepose.estimation.observation import Observation
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.optimization.pose_solver import ExtrinsicCorrections
from activepose.picking.free_space import DepthView, fill_from_surfaces
from activepose.picking.gripper import Gripper
from activepose.picking.layout import Layout
from activepose.picking.part_shapes import PartShape
from activepose.picking.point_clouds import PointCloud
from activepose.picking.prisms import compute_union_distances
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA

MIN_SUPPORT = 0.5  # A rejected estimate with this support is evidence of a part.
_MIN_DEPTH_TOLERANCE_METERS = 0.002  # For the errors of the pose and of the calibration.
_DEPTH_TOLERANCE_SIGMAS = 3.0
_GRIPPER_MARGIN_METERS = 0.01
_OUTLIER_COUNT = 3  # Fewer measured points than this are no obstacle.
# Every point of a sampled surface is within this many spacings of a sample.
SAMPLE_RADIUS_SPACINGS = math.sqrt(0.5)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Points and poses are in the table frame, and lengths are in meters.

    Attributes:
        part_poses: `table_from_part` of each estimate that is not of a held part, by its index.
        part_cloud: Surface samples of the accepted estimates.
        part_cloud_instances: (n,) estimate index of each point of `part_cloud`.
        depth_cloud: The measured points.
        measured_views: Each depth image, as `DepthView.compute_free_depth` returns it.
        free_views: The same, including what `picking.free_space: detected` adds.
        depth_tolerance: A measured point within this distance of a part is on that part.
        pile_height: Unmeasured space above this z is free.
    """

    part_poses: dict[int, Pose]
    part_cloud: PointCloud
    part_cloud_instances: Array
    depth_cloud: PointCloud
    measured_views: list[DepthView]
    free_views: list[DepthView]
    depth_tolerance: float
    pile_height: float


def build_snapshot(
    layout: Layout,
    shapes: Mapping[str, PartShape],
    estimates: Sequence[Estimate],
    observations: Sequence[Observation],
    trusts_detections: bool,
    own_gripper: tuple[Gripper, Pose] | None,
) -> Snapshot:
    """Combine estimates and depth images, as of the last observation.

    Args:
        layout: The cell's layout.
        shapes: The parts that are not held, by name.
        estimates: The results of a model for `observations`.
        observations: The views. One in which a part's support had another pose than in the last is ignored.
        trusts_detections: Whether the line of sight to an accepted part is free where depth is not measured.
        own_gripper: A gripper that moves with the camera, and `tool_from_camera`.
    """
    last_view = observations[-1].observed
    part_poses = {
        index: estimate.world_from_part(last_view)
        for index, estimate in enumerate(estimates)
        if estimate.part in shapes
    }
    part_points = {
        index: transform_points(pose, shapes[estimates[index].part].points)
        for index, pose in part_poses.items()
        if estimates[index].accepted or estimates[index].support > MIN_SUPPORT
    }
    accepted_indices = [index for index in part_points if estimates[index].accepted]
    # The estimates refer to the corrected camera poses, so the depth must too.
    corrections = estimates[accepted_indices[0]].corrections if accepted_indices else ExtrinsicCorrections()
    max_diameter = max(shape.diameter for shape in shapes.values())

    measured_points = []
    measured_views = []
    free_views = []
    max_distance = 0.0
    for view_index, observation in enumerate(observations):
        if not _has_same_supports(observation.observed, last_view, list(shapes)):
            continue
        if observation.depth is None and not trusts_detections:
            continue
        view = _build_depth_view(observation, corrections)
        pixel_size = view.compute_pixel_size(layout.center)
        window_sizes = (layout.max_hole_width / pixel_size, SAMPLE_RADIUS_SPACINGS * layout.spacing / pixel_size)
        if observation.depth is not None:
            points = view.sample_points(max(1, int(layout.obstacle_spacing / pixel_size)))
            if own_gripper is not None:
                points = _remove_gripper_points(points, view, *own_gripper)
            measured_points.append(points)
            measured_views.append(view.compute_free_depth(*window_sizes))
            max_distance = max(max_distance, pixel_size * view.camera.fx)
        if trusts_detections:
            trusted = [part_points[index] for index in accepted_indices if view_index in estimates[index].inlier_views]
            spacing_px = max(shape.spacing for shape in shapes.values()) / pixel_size
            filled = fill_from_surfaces(
                view, _stack_points(trusted), _stack_points(list(part_points.values())), spacing_px
            )
            free_views.append(filled.compute_free_depth(*window_sizes))

    depth_points = _stack_points(measured_points)
    part_cloud = PointCloud(_stack_points([part_points[index] for index in accepted_indices]), layout.block_size)
    instances = np.repeat(accepted_indices, [len(part_points[index]) for index in accepted_indices])
    # An overfilled container disproves the expected height, and what is not measured may be higher still.
    measured_top = -compute_robust_minimum(-depth_points[layout.is_over_footprint(depth_points), 2])
    top = max(float(measured_top), float(part_cloud.points[:, 2].max(initial=0.0)))
    return Snapshot(
        part_poses=part_poses,
        part_cloud=part_cloud,
        part_cloud_instances=instances[part_cloud.source_indices],
        depth_cloud=PointCloud(depth_points, layout.block_size),
        measured_views=measured_views,
        free_views=free_views if trusts_detections else measured_views,
        depth_tolerance=_MIN_DEPTH_TOLERANCE_METERS + _DEPTH_TOLERANCE_SIGMAS * layout.depth_noise * max_distance**2,
        pile_height=top + max_diameter / 2 if top > layout.pile_height else layout.pile_height,
    )


def compute_robust_minimum(distances: Array) -> float:
    """Return the least of the (n,) `distances` of measured points that is not an outlier, or infinity."""
    return (
        float(np.partition(distances, _OUTLIER_COUNT - 1)[_OUTLIER_COUNT - 1])
        if len(distances) >= _OUTLIER_COUNT
        else math.inf
    )


def _build_depth_view(observation: Observation, corrections: ExtrinsicCorrections) -> DepthView:
    camera = observation.observed.camera
    if observation.depth is None:
        depth = np.zeros((camera.height, camera.width), np.float32)
    else:
        depth = undistort_depth(observation.depth, camera)
    table_from_camera = corrections.get_world_pose(observation.observed, CAMERA)
    return DepthView(camera=camera.to_pinhole(), table_from_camera=table_from_camera, depth=depth)


def _remove_gripper_points(points: Array, view: DepthView, gripper: Gripper, tool_from_camera: Pose) -> Array:
    """Return the (n, 3) `points` that are not on the gripper, with its fingers at any opening."""
    prisms = [*gripper.prisms, *filter(None, [gripper.closing_region])]
    tool_points = transform_points(tool_from_camera @ invert_pose(view.table_from_camera), points)
    is_kept = tool_points[:, 2] > max(prism.z_range[1] for prism in prisms) + _GRIPPER_MARGIN_METERS
    is_kept[~is_kept] = compute_union_distances(prisms, tool_points[~is_kept]) > _GRIPPER_MARGIN_METERS
    return points[is_kept]


def _has_same_supports(view: Observed, other_view: Observed, part_names: list[str]) -> bool:
    return all(np.allclose(view.get_world_pose(name), other_view.get_world_pose(name)) for name in part_names)


def _stack_points(point_sets: list[Array]) -> Array:
    return np.vstack([np.empty((0, 3)), *point_sets])
