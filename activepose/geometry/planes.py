"""Robust fitting of a plane to points."""

import numpy as np

from activepose.geometry.poses import Array

_TRIPLE_COUNT = 200
_REFIT_COUNT = 2
_MIN_POINT_COUNT = 30


def fit_dominant_plane(points: Array, tolerances: Array, min_inlier_fraction: float) -> Array | None:
    """Find the plane with the most inliers by RANSAC with a fixed seed, and refit it by least squares.

    Args:
        points: (n, 3) positions.
        tolerances: (n,) largest distance from the plane at which each point is an inlier.
        min_inlier_fraction: The fraction of the points that the plane needs.

    Returns:
        The (4,) unit normal and offset, with the origin on the positive side. None if no plane has enough inliers.
    """
    if len(points) < _MIN_POINT_COUNT:
        return None
    first, second, third = points[np.random.default_rng(0).integers(len(points), size=(3, _TRIPLE_COUNT))]
    normals = np.cross(second - first, third - first)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    normals /= np.where(lengths > 0, lengths, np.nan)  # A degenerate triple then has no inliers.
    planes = np.column_stack([normals, -np.vecdot(normals, first)]).astype(np.float32)
    scaled_points = (np.column_stack([points, np.ones(len(points))]) / tolerances[:, None]).astype(np.float32).T
    plane = planes[np.count_nonzero(np.abs(planes @ scaled_points) < 1, axis=1).argmax()]
    for _ in range(_REFIT_COUNT):
        inliers = points[np.abs(plane @ scaled_points) < 1]
        if len(inliers) < max(3, min_inlier_fraction * len(points)):
            return None
        normal = np.linalg.eigh(np.cov(inliers.T)).eigenvectors[:, 0]
        plane = np.append(normal, -normal @ inliers.mean(axis=0))
    return np.asarray(plane if plane[3] > 0 else -plane)
