"""The geometry of a part, as pick planning uses it."""

import math

import numpy as np
from scipy import ndimage

from activepose.geometry.poses import Array, Pose, transform_points
from activepose.geometry.symmetry.pose_averaging import compute_invariant_sphere
from activepose.picking.point_clouds import sample_mesh_evenly, thin_points
from activepose.scenes.scene import Part

_VOXELS_PER_DIAMETER = 64
_GRID_MARGIN_DIAMETERS = 0.25
_SAMPLES_PER_DIAMETER = 32
_COLUMNS_PER_DIAMETER = 16


class PartShape:
    """Surface samples and a distance field of a part. Lengths are in meters, and points are in the part frame.

    Args:
        part: The scene's part.
        max_spacing: The limit on `spacing`.

    Attributes:
        part: The scene's part.
        center: (3,) center that every symmetry fixes.
        diameter: Of the bounding sphere about `center`.
        dense_points: (n, 3) surface samples, a 128th of the diameter apart.
        spacing: A 32nd of the diameter, or `max_spacing` if that is less, but at least that of `dense_points`.
        points: (m, 3) float32 surface samples, `spacing` apart.
        min_height: The height in the lowest rest pose.
        min_area: The least area that the part covers in a rest pose, seen from above.
    """

    def __init__(self, part: Part, max_spacing: float = math.inf) -> None:
        self.part = part
        self.center, self.diameter = compute_invariant_sphere(part.mesh, part.symmetries)
        self._voxel_size = self.diameter / _VOXELS_PER_DIAMETER
        self.dense_points = sample_mesh_evenly(part.mesh, self._voxel_size / 2)
        self.spacing = min(self.diameter / _SAMPLES_PER_DIAMETER, max(max_spacing, self._voxel_size / 2))
        self.points = thin_points(self.dense_points, self.spacing).astype(np.float32)
        self._grid_origin = part.mesh.bounds[0] - _GRID_MARGIN_DIAMETERS * self.diameter
        self._distance_grid = self._compute_distance_grid()

        resting_points = [transform_points(pose, self.dense_points) for pose in part.rest_poses]
        self.min_height = float(min(np.ptp(points[:, 2]) for points in resting_points))
        min_cell_count = min(len(thin_points(points * (1, 1, 0), self._voxel_size)) for points in resting_points)
        self.min_area = min_cell_count * self._voxel_size**2

    def compute_distances(self, points: Array) -> Array:
        """Return the (n,) unsigned distance of (n, 3) `points` from the surface, or infinity if it is large."""
        coordinates = (points - self._grid_origin).T / self._voxel_size
        return ndimage.map_coordinates(self._distance_grid, coordinates, order=1, cval=np.inf, prefilter=False)

    def compute_covered_fraction(self, table_from_part: Pose, obstacle_points: Array) -> float:
        """Compute how much of the part lies under something else.

        Args:
            table_from_part: The part's (4, 4) pose.
            obstacle_points: (n, 3) points of other objects, in the table frame.

        Returns:
            The fraction of the vertical columns through the part in which an obstacle is above all of the part.
        """
        cell_size = self.diameter / _COLUMNS_PER_DIAMETER
        corner = transform_points(table_from_part, self.center)[:2] - self.diameter / 2
        heights = np.full((2, _COLUMNS_PER_DIAMETER + 2, _COLUMNS_PER_DIAMETER + 2), -np.inf)
        for layer, points in zip(
            heights, (transform_points(table_from_part, self.points), obstacle_points), strict=True
        ):
            # The outermost cells collect the points beside the part.
            x, y = ((points[:, :2] - corner) / cell_size + 1).clip(0, len(layer) - 1).astype(int).T
            np.maximum.at(layer.ravel(), x * len(layer) + y, points[:, 2].astype(float))
        part_heights, obstacle_heights = heights
        is_occupied = np.isfinite(part_heights)
        # A neighbor that only touches the part shares its outermost columns, so these are excluded where possible.
        is_interior = ndimage.binary_erosion(is_occupied)
        columns = is_interior if 4 * is_interior.sum() > is_occupied.sum() else is_occupied
        return float((obstacle_heights > part_heights)[columns].mean())

    def _compute_distance_grid(self) -> Array:
        cells = np.rint((self.dense_points - self._grid_origin) / self._voxel_size).astype(int)
        shape = cells.max(axis=0) + 1 + int(_GRID_MARGIN_DIAMETERS * _VOXELS_PER_DIAMETER)
        sample_indices = np.full(shape, -1)
        sample_indices[tuple(cells.T)] = np.arange(len(cells))
        nearest_cells = ndimage.distance_transform_edt(sample_indices < 0, return_distances=False, return_indices=True)
        voxel_centers = self._grid_origin + np.moveaxis(np.indices(shape), 0, -1) * self._voxel_size
        offsets = self.dense_points[sample_indices[tuple(nearest_cells)]] - voxel_centers
        return np.linalg.norm(offsets, axis=-1).astype(np.float32)
