"""Point samples of obstacles, grouped into blocks so that a distance query skips most of them."""

import math
from collections.abc import Sequence

import numpy as np

from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array, Pose
from activepose.picking.prisms import Prism, compute_union_distances

_SAMPLES_PER_CELL = 4  # Random samples for each square of the spacing, before thinning.
_MAX_SAMPLE_COUNT = 1_000_000


class PointCloud:
    """Points in the table frame, in meters.

    Args:
        points: (n, 3) positions.
        block_size: The edge length of the cubes into which they are grouped.

    Attributes:
        points: The (n, 3) float32 positions, sorted by block.
        source_indices: (n,) index of each in the constructor's argument.
    """

    def __init__(self, points: Array, block_size: float) -> None:
        cells, keys = _compute_cells(points, block_size)
        self.source_indices = np.argsort(keys)
        self.points = points[self.source_indices].astype(np.float32)
        self._starts = np.flatnonzero(np.diff(keys[self.source_indices], prepend=-1))
        self._counts = np.diff(self._starts, append=len(points))
        self._centers = ((cells[self.source_indices[self._starts]] + 0.5) * block_size).astype(np.float32)
        self._block_radius = block_size * math.sqrt(3) / 2

    def find_nearby_points(
        self, prisms: Sequence[Prism], table_from_tool: Pose, max_distance: float
    ) -> tuple[Array, Array]:
        """Find the points within `max_distance` of `prisms`, which are in the tool frame.

        Returns:
            Their (n,) indices into `points`, and their (n,) signed distances.
        """
        rotation = table_from_tool[:3, :3].astype(np.float32)
        origin = table_from_tool[:3, 3].astype(np.float32)
        block_distances = compute_union_distances(prisms, (self._centers - origin) @ rotation)
        indices = self._get_block_indices(block_distances < max_distance + self._block_radius)
        distances = compute_union_distances(prisms, (self.points[indices] - origin) @ rotation)
        is_near = distances < max_distance
        return indices[is_near], distances[is_near]

    def find_points_above(self, center: Array, radius: float) -> Array:
        """Return indices into `points` that include all in or above the sphere with a (3,) `center`."""
        offsets = self._centers - center.astype(np.float32)
        reach = radius + self._block_radius
        return self._get_block_indices((offsets[:, 0] ** 2 + offsets[:, 1] ** 2 < reach**2) & (offsets[:, 2] > -reach))

    def _get_block_indices(self, block_mask: Array) -> Array:
        counts = self._counts[block_mask]
        return np.repeat(self._starts[block_mask] - counts.cumsum() + counts, counts) + np.arange(counts.sum())


def sample_mesh_evenly(mesh: Mesh, spacing: float) -> Array:
    """Return (n, 3) surface points about `spacing` meters apart, or farther if a million samples do not suffice."""
    area = np.linalg.norm(compute_area_vectors(mesh.vertices[mesh.faces]), axis=1).sum()
    sample_count = min(math.ceil(_SAMPLES_PER_CELL * area / spacing**2), _MAX_SAMPLE_COUNT)
    _, samples = mesh.sample_surface(sample_count, np.random.default_rng(0))
    return thin_points(np.vstack([samples, mesh.vertices[np.unique(mesh.faces)]]), spacing)


def thin_points(points: Array, spacing: float) -> Array:
    """Keep the first of (n, 3) `points` in each cube whose edge length is `spacing`."""
    return points[np.unique(_compute_cells(points, spacing)[1], return_index=True)[1]]


def _compute_cells(points: Array, cell_size: float) -> tuple[Array, Array]:
    """Return the (n, 3) integer cell of each point, and an (n,) non-negative key that is unique to the cell."""
    cells = np.floor(points / cell_size).astype(np.int64)
    return cells, (cells + 2**19) @ np.array([2**40, 2**20, 1])
