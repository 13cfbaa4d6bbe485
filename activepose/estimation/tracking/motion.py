"""The constant-velocity motion model. Rotations are about the part's center, so they do not move it."""

import cv2
import numpy as np

from activepose.geometry.poses import Array, Pose, make_pose, make_rotation_from_vector, transform_points


def compute_velocity(previous_pose: Pose, pose: Pose, center: Array) -> Array:
    """Return the (6,) `Track.velocity` between two `world_from_part`, for the (3,) `center` in the part frame."""
    rotation_vector, _ = cv2.Rodrigues(pose[:3, :3] @ previous_pose[:3, :3].T)
    displacement = transform_points(pose, center) - transform_points(previous_pose, center)
    return np.concatenate([displacement, rotation_vector.ravel()])


def extrapolate_pose(pose: Pose, velocity: Array, center: Array) -> Pose:
    """Return `world_from_part` after one frame at the (6,) `velocity`, for the (3,) `center` in the part frame."""
    rotation = make_rotation_from_vector(velocity[3:]) @ pose[:3, :3]
    return make_pose(rotation, transform_points(pose, center) + velocity[:3] - rotation @ center)
