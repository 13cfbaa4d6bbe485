"""A voxel grid of the nearest tangent plane of an object's surface, which makes ICP's data association one lookup."""

import numpy as np
from scipy.ndimage import distance_transform_edt

from activepose.estimation.dense.config import ObjectConfig
from activepose.estimation.dense.contour_renderer import ContourRenderer
from activepose.estimation.dense.depth.table_cache import load_depth_tables
from activepose.estimation.dense.view_templates import ViewTemplates, iter_template_views
from activepose.geometry.depth_map import compute_depth_normals
from activepose.geometry.poses import Array

_VOXEL_SIZE = 1 / 44  # In diameters, as are the other lengths.
_MARGIN = 0.1
_RENDER_SIDE = 80  # In pixels.
_VIEW_COUNT = 32
_MIN_AXIS_COSINE = 0.3  # A surface is in the grid of each signed axis that its normal is at least this near to.
_MAX_TANGENTIAL_OFFSET = 1.5 * _VOXEL_SIZE  # A voxel that is farther to the side of its nearest point is past an edge.


class DistanceField:
    """Six grids, one for each signed axis, of the surfaces that face roughly along that axis.

    A measured point is looked up in the grid of its normal, so it is never matched to the far side of a thin wall.
    Points are in the body frame, in diameters from the center.

    Args:
        config: The object's center and diameter.
        renderer: Renders the surface, so that neither interior faces nor the winding order matter.
        templates: Gives the view directions.

    Attributes:
        extents: (3,) side lengths of the surface's bounding box.
    """

    def __init__(self, config: ObjectConfig, renderer: ContourRenderer, templates: ViewTemplates) -> None:
        tables = load_depth_tables("distance_field", self._compute_tables, config, templates, renderer)
        self._set_grid(tables["bounds"])
        # NumPy gathers 16-byte scalars several times faster than rows.
        self._planes = tables["planes"].view(np.complex128).ravel()

    def select_grids(self, normals: Array) -> Array:
        """Return the (n,) input of `find_planes` for (3, n) unit `normals` in the body frame."""
        x, y, z = normals
        magnitudes = np.abs(normals)
        is_y, is_z = magnitudes[1:] == magnitudes.max(axis=0)
        axes = np.maximum(2 * is_z.view(np.uint8), is_y)
        is_negative = np.maximum(np.maximum(x, y), z) < -np.minimum(np.minimum(x, y), z)
        return np.asarray(axes + 3 * is_negative.view(np.uint8), np.int32) * self._voxel_count

    def find_planes(self, points: Array, grid_offsets: Array) -> Array:
        """Look up the plane that approximates the surface near each point.

        Args:
            points: (3, n) float32 positions.
            grid_offsets: (n,) result of `select_grids` for their normals.

        Returns:
            (4, n) unit normals and offsets. The dot product with a homogeneous point is its signed distance.
        """
        return self._planes.take(self._compute_voxel_indices(points) + grid_offsets).view(np.float32).reshape(-1, 4).T

    def _set_grid(self, bounds: Array) -> None:
        """Lay out the voxels around the surface's (2, 3) float32 bounding box."""
        self.extents: Array = np.ptp(bounds, axis=0)
        shape = np.ceil((self.extents + 2 * _MARGIN) / _VOXEL_SIZE).astype(int)
        self._origin = (bounds[0, :, None] - _MARGIN).astype(np.float32)
        self._max_indices = (shape[:, None] - 1).astype(np.float32)
        self._shape = shape.tolist()
        self._voxel_count = int(shape.prod())

    def _compute_tables(
        self, config: ObjectConfig, templates: ViewTemplates, renderer: ContourRenderer
    ) -> dict[str, Array]:
        points, normals = _sample_visible_surface(config, renderer, templates)
        bounds = np.array([points.min(axis=1), points.max(axis=1)])
        self._set_grid(bounds)
        voxel_centers = self._origin + _VOXEL_SIZE * (np.indices(self._shape, np.float32).reshape(3, -1) + 0.5)
        voxel_indices = self._compute_voxel_indices(points)
        grids = []
        for cosines in (*normals, *-normals):
            sample_indices = np.full(self._voxel_count, -1)
            selected = np.flatnonzero(cosines >= min(_MIN_AXIS_COSINE, cosines.max()))
            sample_indices[voxel_indices[selected]] = selected
            sample_indices = sample_indices.reshape(self._shape)
            nearest_voxels = distance_transform_edt(sample_indices < 0, return_distances=False, return_indices=True)
            nearest = sample_indices[*nearest_voxels].ravel()
            grids.append(_compute_planes(voxel_centers, points.take(nearest, axis=1), normals.take(nearest, axis=1)))
        return {"bounds": bounds, "planes": np.ascontiguousarray(np.concatenate(grids), np.float32)}

    def _compute_voxel_indices(self, points: Array) -> Array:
        coordinates = points - self._origin
        coordinates *= np.float32(1 / _VOXEL_SIZE)
        x, y, z = np.minimum(np.maximum(coordinates, 0, out=coordinates), self._max_indices).astype(np.int32)
        return np.asarray((x * self._shape[1] + y) * self._shape[2] + z)


def _sample_visible_surface(
    config: ObjectConfig, renderer: ContourRenderer, templates: ViewTemplates
) -> tuple[Array, Array]:
    """Return (3, n) float32 points and outward normals, in random order."""
    samples = []
    for camera, pose in iter_template_views(config, templates, _VIEW_COUNT, _RENDER_SIDE):
        rendered = renderer.render_points(camera, pose)
        depth = np.ascontiguousarray(rendered[..., 3])
        rows, columns = np.nonzero(depth)
        normals, is_reliable = compute_depth_normals(depth, camera, rows, columns, 1)
        if is_reliable.any():  # Otherwise it is a wire, and any normal is as good as another.
            rows, columns, normals = rows[is_reliable], columns[is_reliable], normals[:, is_reliable]
        samples.append(np.hstack([config.normalize_points(rendered[rows, columns, :3]), normals.T @ pose[:3, :3]]))
    all_samples = np.concatenate(samples, dtype=np.float32)
    all_samples = all_samples[np.random.default_rng(0).permutation(len(all_samples))].T.copy()
    return all_samples[:3], all_samples[3:]


def _compute_planes(voxel_centers: Array, points: Array, normals: Array) -> Array:
    """Return (n, 4) planes through (3, n) `points`: the tangent plane, or past an edge the one that faces the voxel."""
    offsets = voxel_centers - points
    squared_distances = np.einsum("in,in->n", offsets, offsets)
    is_past_edge = squared_distances - np.einsum("in,in->n", offsets, normals) ** 2 > _MAX_TANGENTIAL_OFFSET**2
    normals = np.where(is_past_edge, offsets / np.sqrt(squared_distances + 1e-12), normals)
    return np.vstack([normals, -np.einsum("in,in->n", normals, points)]).T
