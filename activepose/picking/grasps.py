"""A part's grasp frames, expanded by its symmetries and by the gripper's rotations."""

import math
from dataclasses import dataclass

import numpy as np

from activepose.errors import UserError
from activepose.geometry.poses import Array, invert_pose, transform_points
from activepose.picking.gripper import Gripper
from activepose.picking.part_shapes import PartShape
from activepose.picking.prisms import compute_union_distances
from activepose.scenes.picking_schema import GraspSpec, GripperSpec, get_grasp_names
from activepose.scenes.transforms import make_yaw_pose

SYMMETRY_SAMPLE_COUNT = 36  # Per revolution of a continuous symmetry.
_MAX_PENETRATION_METERS = 0.001  # A suction cup's flat face enters a concave surface slightly.
_MAX_GAP_DIAMETERS = 0.1  # From the part to the nearest solid, if the gripper has no fingers.


@dataclass(frozen=True, eq=False)
class GraspSet:
    """The n candidate grasps of one part.

    Attributes:
        names: (n,) name of the grasp frame that each comes from.
        grippers: (n,) the gripper at each one's opening. Equal openings share one object.
        part_from_grasps: (n, 4, 4) poses of the tool frame.
    """

    names: list[str]
    grippers: list[Gripper]
    part_from_grasps: Array


def expand_grasps(shape: PartShape, grasps: tuple[GraspSpec, ...], spec: GripperSpec, body: Gripper) -> GraspSet:
    """List every candidate grasp of a part.

    Args:
        shape: The part.
        grasps: Its entry in `cell.grasp_frames`.
        spec: The `cell.gripper` section.
        body: The gripper without its fingers.

    Returns:
        The product of the grasp frames, the symmetries and the rotations at which the gripper clears the part.

    Raises:
        UserError: If an opening is invalid, or at some grasp frame the gripper misses the part or penetrates it.
    """
    symmetries = shape.part.symmetries.sample_transforms(SYMMETRY_SAMPLE_COUNT)
    rotations = [make_yaw_pose(2 * math.pi * index / spec.rotations, (0, 0, 0)) for index in range(spec.rotations)]
    gripper_by_opening: dict[float | None, Gripper] = {}
    names = []
    grippers = []
    poses = []
    for name, grasp in zip(get_grasp_names(grasps), grasps, strict=True):
        gripper = gripper_by_opening.setdefault(grasp.opening, _open_gripper(name, grasp, spec, body))
        rotated_poses = grasp.to_matrix() @ np.array(rotations)
        errors = [
            find_grasp_error(shape, gripper, transform_points(invert_pose(pose), shape.dense_points))
            for pose in rotated_poses
        ]
        if all(errors):
            raise UserError(f'at the grasp frame "{name}", {errors[0]}.')
        valid_poses = rotated_poses[[error is None for error in errors]]
        equivalent_poses = (symmetries[:, None] @ valid_poses).reshape(-1, 4, 4)
        names += [name] * len(equivalent_poses)
        grippers += [gripper] * len(equivalent_poses)
        poses.append(equivalent_poses)
    return GraspSet(names=names, grippers=grippers, part_from_grasps=np.concatenate(poses))


def _open_gripper(name: str, grasp: GraspSpec, spec: GripperSpec, body: Gripper) -> Gripper:
    if spec.fingers is None:
        if grasp.opening is not None:
            raise UserError(f'the grasp frame "{name}" has an opening, but cell.gripper has no fingers. Remove it.')
        return body
    opening = spec.fingers.opening if grasp.opening is None else grasp.opening
    if opening > spec.fingers.opening:
        raise UserError(
            f'the opening of the grasp frame "{name}" is {opening:g}, '
            f"which exceeds cell.gripper.fingers.opening, {spec.fingers.opening:g}."
        )
    return body.add_fingers(spec.fingers, opening)


def find_grasp_error(
    shape: PartShape, gripper: Gripper, part_points: Array, min_clearance: float = -_MAX_PENETRATION_METERS
) -> str | None:
    """Check one grasp against the part itself.

    Args:
        shape: The part.
        gripper: The open gripper.
        part_points: (n, 3) `shape.dense_points` in the tool frame.
        min_clearance: The least permitted signed distance of the approaching gripper from the part, in meters.

    Returns:
        Why the gripper cannot grasp the part there, or None.
    """
    distance = float(compute_union_distances(gripper.sweep_prisms(2 * shape.diameter), part_points).min())
    if distance < min_clearance:
        return (
            f"the approaching gripper penetrates the part by {-1000 * distance:.1f} mm. "
            "The frame's z axis must point toward the part, and the gripper must lie at negative z"
        )
    is_between_fingers = gripper.closing_region and gripper.closing_region.compute_distances(part_points).min() < 0
    if not is_between_fingers and distance > max(_MAX_GAP_DIAMETERS * shape.diameter, (gripper.opening or 0) / 2):
        return f"the gripper is {1000 * distance:.1f} mm from the part. Positions are in meters, in the mesh's frame"
    return None
