"""Rendering of an object's surface coordinates, and sampling of its silhouette contour and sharp edges."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from activepose.estimation.dense.object_geometry import ObjectGeometry
from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.edges import MeshEdges
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose, transform_points
from activepose.io.meshes.npz import compute_mesh_digest
from activepose.rendering.assets import NEAR_PLANE
from activepose.rendering.drawables import Drawable, load_drawable
from activepose.rendering.layout import MAX_ERROR_PIXELS
from activepose.rendering.surface_renderer import Appearance, Surface, SurfaceRenderer

X_REFLECTION = np.diag([-1.0, 1.0, 1.0, 1.0])
_MAX_LOD_ERROR_PIXELS = 0.3  # Between the mesh and the level of detail whose edges are used.
_DEPTH_MAP_SIDE = 96  # For the visibility test.
_MIN_SAMPLE_SPACING = 1 / 64  # In diameters.
_MAX_SAMPLE_COUNT = 1800  # About two in three are then found to be occluded.
_NEAR_PLANE = 0.05  # In diameters.
_PROBE_OFFSETS = np.array([-1.2, 1.2, -2.5, 2.5])  # Depth map pixels along the normal: near and far, on each side.


@dataclass(frozen=True, eq=False)
class Contour:
    """Samples of the silhouette contour and the sharp edges that are visible from one camera.

    Attributes:
        points: (3, n) positions in the body frame, in meters.
        normals: (2, n) unit normals in the image. They point outward on the silhouette.
        is_silhouette: (n,) whether the point borders the background.
        sample_spacing: The contour length per point, in diameters.
    """

    points: Array
    normals: Array
    is_silhouette: Array
    sample_spacing: float

    def select_samples(self, mask: Array) -> Contour:
        """Return the samples at which the (n,) `mask` is true."""
        indices = np.flatnonzero(mask)
        return Contour(
            points=self.points.take(indices, axis=1),
            normals=self.normals.take(indices, axis=1),
            is_silhouette=self.is_silhouette[indices],
            sample_spacing=self.sample_spacing,
        )


class ContourRenderer:
    """Renders one object. It is thread-safe.

    Args:
        mesh: The object's mesh.
        geometry: Gives its levels of detail.
        surface_renderer: The rasterizer.

    Attributes:
        mesh: As given.
    """

    def __init__(self, mesh: Mesh, geometry: ObjectGeometry, surface_renderer: SurfaceRenderer) -> None:
        self.mesh = mesh
        self._center = mesh.center
        self._diameter = 2 * mesh.radius
        self._half_extents = np.ptp(mesh.bounds, axis=0) / 2
        self._geometry = geometry
        self._surface_renderer = surface_renderer
        self._edge_cache: dict[Surface, MeshEdges] = {}

    def render_points(self, camera: Camera, camera_from_body: Pose) -> Array:
        """Render the object alone.

        Args:
            camera: A pinhole camera.
            camera_from_body: The object's pose. With a reflection in it, the mirror image is rendered.

        Returns:
            (height, width, 4) surface point in the body frame and depth, in meters. Zeros on the background.
        """
        if cv2.determinant(camera_from_body) < 0:  # The rasterizer would cull the front faces, so flip the image.
            flipped_camera = replace(camera, cx=camera.width - 1 - camera.cx)
            return self.render_points(flipped_camera, X_REFLECTION @ camera_from_body)[:, ::-1]
        depth_axis = camera_from_body[2, :3]
        min_depth = depth_axis @ self._center + camera_from_body[2, 3] - np.abs(depth_axis) @ self._half_extents
        surface = self._select_level(MAX_ERROR_PIXELS * min_depth / camera.fx)
        return self._surface_renderer.render_points(surface, camera, camera_from_body, cull=min_depth > NEAR_PLANE)

    def render_appearance(self, camera: Camera, camera_from_body: Pose) -> Appearance:
        """Render the object alone with its mesh's colors, for a pinhole `camera` and a pose without a reflection."""
        max_error = _MAX_LOD_ERROR_PIXELS * transform_points(camera_from_body, self._center)[2] / camera.fx
        level = max(0, bisect_right(self._drawable.robust_level_errors, max_error) - 1)
        return self._surface_renderer.render_appearance(self._drawable, level, camera, camera_from_body)

    def render_contour(self, camera_from_body: Pose, focal_length: float, stride: int = 1) -> Contour:
        """Sample the edges that are not self-occluded, at equal spacing in the image.

        Args:
            camera_from_body: The object's pose. With a reflection in it, the contour is that of the mirror image.
            focal_length: In pixels. It selects the level of detail.
            stride: A factor on the spacing of the samples.

        Returns:
            The visible samples.
        """
        center = transform_points(camera_from_body, self._center)
        edges = self._get_edges(self._select_level(_MAX_LOD_ERROR_PIXELS * center[2] / focal_length))
        segments = edges.find_contour_edges(-camera_from_body[:3, 3] @ camera_from_body[:3, :3])
        points, normals, spacing = _sample_segments(segments, camera_from_body, center[2], self._diameter, stride)

        pixel_size = 1.15 * self._diameter / _DEPTH_MAP_SIDE * math.hypot(*center) / center[2]
        camera = Camera.from_crop_center(center, pixel_size, _DEPTH_MAP_SIDE)
        rendered = self.render_points(camera, camera_from_body)
        pixels, depths = project_points(camera, camera_from_body, points)
        probe_pixels = pixels[:, None] + _PROBE_OFFSETS[:, None] * normals[:, None]
        x, y = np.rint(probe_pixels).clip(0, _DEPTH_MAP_SIDE - 1).astype(np.intp)
        probe_depths = rendered[y, x, 3]
        is_background = probe_depths == 0

        # A point is visible if, on at least one side, no surface is clearly in front of it.
        is_back_clear, is_front_clear = is_background[:2] | (probe_depths[:2] > depths - 1.5 * pixel_size)
        visible_indices = np.flatnonzero(is_back_clear | is_front_clear)
        near_back, near_front, far_back, far_front = is_background.take(visible_indices, axis=1)
        return Contour(
            points=points.take(visible_indices, axis=1),
            normals=normals.take(visible_indices, axis=1) * np.where(near_back, -1.0, 1.0),
            is_silhouette=(near_back != near_front) & (near_back == far_back) & (near_front == far_front),
            sample_spacing=spacing,
        )

    @cached_property
    def mesh_digest(self) -> str:
        """The digest of the mesh's geometry and colors."""
        return compute_mesh_digest(self.mesh)

    @cached_property
    def _drawable(self) -> Drawable:
        """The levels of detail with colors, which a model does not store."""
        return load_drawable(self.mesh)

    def _select_level(self, max_error: float) -> Surface:
        """Return the coarsest level that deviates by at most `max_error` meters, or else the finest."""
        return self._geometry.levels[max(0, bisect_right(self._geometry.level_errors, max_error) - 1)]

    def _get_edges(self, surface: Surface) -> MeshEdges:
        if surface not in self._edge_cache:
            self._edge_cache[surface] = MeshEdges(Mesh(surface.vertices + surface.origin, surface.faces))
        return self._edge_cache[surface]


def project_points(camera: Camera, camera_from_body: Pose, points: Array) -> tuple[Array, Array]:
    """Return the (2, n) pixels and the (n,) depths of (3, n) `points` in the body frame, for a pinhole `camera`."""
    projection = camera.K @ camera_from_body[:3]
    homogeneous_pixels = projection[:, :3] @ points + projection[:, 3:]
    return homogeneous_pixels[:2] / homogeneous_pixels[2], homogeneous_pixels[2]


def _sample_segments(
    segments: Array, camera_from_body: Pose, center_depth: float, diameter: float, stride: int
) -> tuple[Array, Array, float]:
    """Return (3, n) points on (m, 2, 3) segments, their (2, n) image normals, and their spacing in diameters."""
    endpoints = np.ascontiguousarray(segments.transpose(1, 2, 0))
    starts, ends = camera_from_body[:3, :3] @ endpoints + camera_from_body[:3, 3:]
    is_in_front = np.minimum(starts[2], ends[2]) > _NEAR_PLANE * diameter
    if not is_in_front.all():
        return _sample_segments(segments[is_in_front], camera_from_body, center_depth, diameter, stride)
    tangents = (ends[:2] / ends[2] - starts[:2] / starts[2]) * (center_depth / diameter)
    lengths = np.sqrt(tangents[0] ** 2 + tangents[1] ** 2)
    cumulative_lengths = lengths.cumsum()
    total_length = float(lengths.sum())

    spacing = stride * max(_MIN_SAMPLE_SPACING, total_length / _MAX_SAMPLE_COUNT)
    arc_positions = np.arange(spacing / 2, total_length, spacing)
    indices = np.minimum(cumulative_lengths.searchsorted(arc_positions), len(lengths) - 1)
    lengths = lengths[indices]
    start_points, end_points = endpoints.take(indices, axis=2)
    points = end_points + (start_points - end_points) * ((cumulative_lengths[indices] - arc_positions) / lengths)
    normals = tangents[::-1].take(indices, axis=1) / lengths
    normals[1] *= -1
    return points, normals, spacing
