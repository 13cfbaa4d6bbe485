"""Grasp frames from geometry alone: patches that a suction cup seals on, and antipodal pairs for two fingers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from activepose.errors import UserError
from activepose.geometry.mesh.proximity import ProximityQuery
from activepose.geometry.mesh.solids import make_regular_polygon
from activepose.geometry.mesh.triangle_mesh import compute_area_vectors
from activepose.geometry.poses import Array, Pose, invert_pose, look_at, make_pose, transform_points
from activepose.picking.grasps import SYMMETRY_SAMPLE_COUNT, find_grasp_error
from activepose.picking.gripper import Gripper
from activepose.picking.part_shapes import PartShape
from activepose.picking.prisms import compute_union_distances
from activepose.scenes.fields import PoseSpec
from activepose.scenes.picking_schema import GraspSpec, GripperSpec

MAX_CUP_GAP_METERS = 0.00075  # Between the cup's flat face and the surface.
_MAX_GRASP_COUNT = 48
_MIN_FEATURE_DISTANCE = 0.12  # Between two grasps, over the position in diameters and the unit approach direction.
_SEAL_SAMPLE_COUNT = 1500
_PINCH_SAMPLE_COUNT = 600
_PINCH_DIRECTION_COUNT = 8  # About the closing axis.
_MIN_OPPOSING_COSINE = 0.95
_MIN_PINCH_WIDTH_METERS = 0.0005
_FINGER_GAP_METERS = 0.004  # From each open finger to the part.
_MIN_CLEARANCE_METERS = 0.002  # Of the approaching gripper from the part, except where a cup touches it.
_CUP_POSITION_TOLERANCE_METERS = 1e-4


class _Proposal(NamedTuple):
    part_from_grasp: Pose
    opening: float | None


def sample_grasps(shape: PartShape, spec: GripperSpec, body: Gripper) -> list[GraspSpec]:
    """Find well-spread grasps at which the gripper touches a part only to hold it. Forces are not modeled.

    Args:
        shape: The part.
        spec: The `cell.gripper` section. Without `fingers`, a cylinder that ends at the origin is the suction cup.
        body: The gripper without its fingers.

    Returns:
        Up to 48 grasp frames, none of them equivalent by symmetry. The first is the nearest to the part's center.

    Raises:
        UserError: If the gripper has neither fingers nor a cup, or it can grasp the part nowhere.
    """
    mesh = shape.part.mesh
    surface = ProximityQuery(mesh)
    normals = compute_area_vectors(mesh.vertices[mesh.faces]) / np.maximum(surface.face_areas, 1e-30)[:, None]
    fingers = spec.fingers
    if fingers is None:
        proposals = _propose_seals(surface, normals, _get_cup_diameter(spec))
    else:
        proposals = _propose_pinches(surface, normals, fingers.opening)

    def is_clear(proposal: _Proposal) -> bool:
        gripper = body if fingers is None else body.add_fingers(fingers, proposal.opening or fingers.opening)
        points = transform_points(invert_pose(proposal.part_from_grasp), shape.dense_points)
        if fingers is not None:
            return find_grasp_error(shape, gripper, points, _MIN_CLEARANCE_METERS) is None
        # Only the cup's face may touch the part. Whatever rises behind that face must leave room for the pose error.
        rising_points = points[points[:, 2] < -2 * MAX_CUP_GAP_METERS]
        distances = compute_union_distances(gripper.sweep_prisms(2 * shape.diameter), rising_points)
        is_grazing = distances.min(initial=np.inf) < _MIN_CLEARANCE_METERS
        return not is_grazing and find_grasp_error(shape, gripper, points, -MAX_CUP_GAP_METERS) is None

    selected = _select_spread_proposals(shape, proposals, is_clear) if proposals else []
    if not selected:
        remedy = "a smaller cup" if fingers is None else "a larger opening, or longer fingers"
        raise UserError(f"the gripper can grasp this part nowhere. Use {remedy}, or write the grasp frames yourself.")
    return [GraspSpec(**dict(PoseSpec.from_matrix(pose)), opening=opening) for pose, opening in selected]


def _get_cup_diameter(spec: GripperSpec) -> float:
    for cylinder in spec.cylinders:
        if np.abs([*cylinder.center, cylinder.z[1]]).max() < _CUP_POSITION_TOLERANCE_METERS:
            return cylinder.diameter
    raise UserError("cell.gripper has no fingers, and no suction cup: a cylinder on the z axis that ends at z = 0.")


def _propose_seals(surface: ProximityQuery, normals: Array, cup_diameter: float) -> list[_Proposal]:
    """Return the poses along the inward normal at which all of the cup's face is close to the surface."""
    faces, points = surface.sample_surface(_SEAL_SAMPLE_COUNT, np.random.default_rng(0))
    disk = np.vstack([make_regular_polygon(16, cup_diameter / 2), make_regular_polygon(8, cup_diameter / 4)])
    poses = [look_at(point, point - normal) for point, normal in zip(points, normals[faces], strict=True)]
    return [
        _Proposal(part_from_grasp=pose, opening=None)
        for pose in poses
        if surface.find_closest_points(disk @ pose[:3, :2].T + pose[:3, 3])[0].max() < MAX_CUP_GAP_METERS
    ]


def _propose_pinches(surface: ProximityQuery, normals: Array, max_opening: float) -> list[_Proposal]:
    """Return poses midway between a surface point and the face that the other finger would reach first."""
    faces, points = surface.sample_surface(_PINCH_SAMPLE_COUNT, np.random.default_rng(0))
    opposite_faces, distances = surface.cast_rays(points - max_opening * normals[faces], normals[faces])
    widths = max_opening - distances
    is_antipodal = (normals[faces] * normals[opposite_faces]).sum(axis=1) < -_MIN_OPPOSING_COSINE
    is_valid = is_antipodal & (widths > _MIN_PINCH_WIDTH_METERS) & (widths < max_opening - 2 * _FINGER_GAP_METERS)
    proposals = []
    for point, normal, width in zip(points[is_valid], normals[faces[is_valid]], widths[is_valid], strict=True):
        opening = min(max_opening, round(float(width) + 2 * _FINGER_GAP_METERS, 3))
        for direction in make_regular_polygon(_PINCH_DIRECTION_COUNT) @ look_at((0, 0, 0), normal)[:3, :2].T:
            rotation = np.column_stack([np.cross(normal, direction), normal, direction])
            proposals.append(
                _Proposal(part_from_grasp=make_pose(rotation, point - width / 2 * normal), opening=opening)
            )
    return proposals


def _select_spread_proposals(
    shape: PartShape, proposals: list[_Proposal], is_clear: Callable[[_Proposal], bool]
) -> list[_Proposal]:
    """Apply farthest-point sampling, in which a selected grasp also stands for its symmetry-equivalents."""
    symmetries = shape.part.symmetries.sample_transforms(SYMMETRY_SAMPLE_COUNT)

    def compute_features(poses: Array) -> Array:
        return np.hstack([poses[:, :3, 3] / shape.diameter, poses[:, :3, 2]])

    poses = np.array([proposal.part_from_grasp for proposal in proposals])
    features = compute_features(poses)
    # The initial values exceed any feature distance, and are the largest for the most central grasp.
    distances = 10 - np.linalg.norm(poses[:, :3, 3] - shape.center, axis=1) / shape.diameter
    selected: list[_Proposal] = []
    while len(selected) < _MAX_GRASP_COUNT and distances.max() > _MIN_FEATURE_DISTANCE:
        index = int(distances.argmax())
        distances[index] = 0
        if is_clear(proposals[index]):
            selected.append(proposals[index])
            distances = np.minimum(distances, cdist(features, compute_features(symmetries @ poses[index])).min(axis=1))
    return selected
