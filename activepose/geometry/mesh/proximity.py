"""Closest-point and color queries on a mesh surface."""

import itertools
from typing import NamedTuple

import igl
import numpy as np

from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array

COLOR_TOLERANCE = 32  # sRGB levels in any channel: above JPEG noise, below what lighting could hide.

# Barycentric coordinates of a face's centroid and of its three edge midpoints.
FACE_SAMPLE_BARYCENTRICS = np.array([[2, 2, 2], [3, 3, 0], [0, 3, 3], [3, 0, 3]]) / 6


class SurfacePoints(NamedTuple):
    """Points on a mesh surface.

    Attributes:
        faces: (n,) index of the face that contains each point.
        points: (n, 3) positions in the mesh frame.
    """

    faces: Array
    points: Array


class ProximityQuery:
    """A mesh with an axis-aligned bounding box tree over its faces.

    Attributes:
        mesh: The indexed mesh.
        face_areas: (m,) area of each face.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._vertices = np.ascontiguousarray(mesh.vertices, np.float64)
        self._faces = np.ascontiguousarray(mesh.faces, np.int64)
        self._tree = igl.AABB()
        self._tree.init(self._vertices, self._faces)
        area_vectors = compute_area_vectors(mesh.vertices[mesh.faces])
        self.face_areas = np.linalg.norm(area_vectors, axis=1)

    def find_closest_points(self, points: Array) -> tuple[Array, SurfacePoints]:
        """Find the exact closest surface point to each of (n, 3) `points` in the mesh frame.

        Returns:
            The (n,) distances, and the closest points.
        """
        queries = np.ascontiguousarray(points, np.float64)
        squared_distances, faces, closest = self._tree.squared_distance(self._vertices, self._faces, queries)
        return np.sqrt(squared_distances), SurfacePoints(faces=faces, points=closest)

    def cast_rays(self, origins: Array, directions: Array) -> tuple[Array, Array]:
        """Return the first face that each of (n, 3) rays hits and its distance, or -1 and infinity."""
        origins = np.ascontiguousarray(origins, np.float64)
        directions = np.ascontiguousarray(np.broadcast_to(directions, origins.shape), np.float64)
        hits = self._tree.intersect_ray_first(self._vertices, self._faces, origins, directions)
        faces, distances, _ = map(np.asarray, hits)
        return faces, np.where(faces >= 0, distances, np.inf)

    def sample_surface(self, count: int, rng: np.random.Generator) -> SurfacePoints:
        """Sample `count` random points, uniformly by area."""
        faces, points = self.mesh.sample_surface(count, rng)
        return SurfacePoints(faces=faces, points=points)

    def sample_faces(self, faces: Array, barycentrics: Array) -> SurfacePoints:
        """Evaluate the same barycentric coordinates on each of several faces.

        Args:
            faces: (n,) face indices.
            barycentrics: (k, 3) barycentric coordinates.

        Returns:
            n * k points, grouped by face.
        """
        triangles = self.mesh.vertices[self.mesh.faces[faces]]
        return SurfacePoints(faces=faces.repeat(len(barycentrics)), points=(barycentrics @ triangles).reshape(-1, 3))

    def interpolate_vertex_values(self, values: Array, surface_points: SurfacePoints) -> Array:
        """Interpolate (vertex_count, c) `values` barycentrically, giving (n, c) values at `surface_points`."""
        vertex_indices = self.mesh.faces[surface_points.faces]
        offsets = self.mesh.vertices[vertex_indices] - surface_points.points[:, None]
        # A vertex's weight is proportional to the area of the opposite subtriangle.
        cross_products = np.cross(np.roll(offsets, -1, axis=1), np.roll(offsets, -2, axis=1))
        weights = np.linalg.norm(cross_products, axis=2) + 1e-300
        barycentrics = weights / weights.sum(axis=1, keepdims=True)
        return np.einsum("nc,ncx->nx", barycentrics, values[vertex_indices])

    def sample_colors(self, surface_points: SurfacePoints) -> Array:
        """Return the (n, 3) sRGB colors in [0, 255] at `surface_points`, or zeros for an uncolored mesh."""
        mesh = self.mesh
        if mesh.texture is not None and mesh.uv is not None:
            height, width = mesh.texture.shape[:2]
            uv = self.interpolate_vertex_values(mesh.uv, surface_points)
            columns, rows = np.floor(uv * (width, height)).astype(np.int64).T
            return mesh.texture[height - 1 - rows % height, columns % width].astype(float)
        if mesh.colours is None:
            return np.zeros_like(surface_points.points)
        return self.interpolate_vertex_values(mesh.colours, surface_points)

    def compute_color_range(self, surface_points: SurfacePoints, search_radius: Array | float) -> tuple[Array, Array]:
        """Compute the range of colors that match the surface near each point.

        Args:
            surface_points: The n points.
            search_radius: Half the side of the cube whose corners are also sampled: a scalar, or (n,).

        Returns:
            The (n, 3) minimum and maximum sRGB colors, widened by `COLOR_TOLERANCE`.
        """
        cube_corners = np.array(list(itertools.product((-1, 1), repeat=3)))
        colors = [self.sample_colors(surface_points)]
        for offset in cube_corners[:, None] * np.reshape(search_radius, (-1, 1)):
            _, neighbors = self.find_closest_points(surface_points.points + offset)
            colors.append(self.sample_colors(neighbors))
        return np.min(colors, axis=0) - COLOR_TOLERANCE, np.max(colors, axis=0) + COLOR_TOLERANCE
