"""Point-to-plane ICP of many poses at once. Lengths are in diameters, and every array is float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from activepose.estimation.dense.depth.distance_field import DistanceField
from activepose.geometry.poses import Array

_DAMPING = np.diag(np.repeat((0.004, 0.0006), 3)).astype(np.float32)  # The points' weights sum to 1.
_IDENTITY = np.eye(3, dtype=np.float32)
_SKEW_BASIS = np.cross(_IDENTITY, _IDENTITY[:, None]).reshape(3, 9)


class PointCloud(NamedTuple):
    """n measured points in the camera's axes, relative to an origin near the object.

    Attributes:
        points: (4, n) homogeneous positions.
        normals: (3, n) unit normals.
    """

    points: Array
    normals: Array


def run_batch_icp(
    field: DistanceField, cloud: PointCloud, body_from_cloud: Array, scales: Sequence[float]
) -> tuple[Array, Array]:
    """Take one Gauss-Newton step for each scale of the Geman-McClure loss.

    Args:
        field: The object's surface.
        cloud: The measured points.
        body_from_cloud: (m, 3, 4) initial poses.
        scales: The distance at which a point's weight falls to a quarter, in each step.

    Returns:
        The (m, 3, 4) poses, and the (m, n) signed distances of the points from the surface before the last step.
    """
    pose_count = len(body_from_cloud)
    point_count = cloud.points.shape[1]
    rows = np.empty((7, pose_count * point_count), np.float32)  # The Jacobian, and then the residuals.
    a, b, c, *_, residuals = rows
    grid_offsets = np.empty(0)
    for index, scale in enumerate(scales):
        matrix_rows = body_from_cloud.transpose(1, 0, 2).reshape(-1, 4)
        points = (matrix_rows @ cloud.points).reshape(3, -1)
        if index % 3 == 0:
            grid_offsets = field.select_grids((matrix_rows[:, :3] @ cloud.normals).reshape(3, -1))
        rows[:4] = field.find_planes(points, grid_offsets)
        x, y, z = points
        np.add(a * x + b * y + c * z, rows[3], out=residuals)
        np.subtract(y * c, z * b, out=rows[3])
        np.subtract(z * a, x * c, out=rows[4])
        np.subtract(x * b, y * a, out=rows[5])
        weights = np.float32(1 / point_count) / np.square(1 + np.square(residuals / np.float32(scale)))
        weighted_rows = (rows[:6] * weights).reshape(6, pose_count, -1)
        equations = weighted_rows.transpose(1, 0, 2) @ rows.reshape(7, pose_count, -1).transpose(1, 2, 0)
        steps = np.linalg.solve(equations[..., :6] + _DAMPING, equations[..., 6:])[..., 0]
        body_from_cloud = _compute_cayley_rotations(-steps[:, 3:]) @ body_from_cloud
        body_from_cloud[..., 3] -= steps[:, :3]
    return body_from_cloud, residuals.reshape(pose_count, -1)


def _compute_cayley_rotations(vectors: Array) -> Array:
    """Return (m, 3, 3) rotations that equal those of the (m, 3) rotation `vectors` to second order."""
    skew = (vectors @ _SKEW_BASIS).reshape(-1, 3, 3)
    return np.asarray(_IDENTITY + (skew + skew @ skew / 2) / (1 + np.vecdot(vectors, vectors) / 4)[:, None, None])
