"""Containment and penetration queries on the solid that a mesh bounds."""

from functools import cached_property

import igl
import numpy as np

from activepose.geometry.mesh.proximity import ProximityQuery
from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array

_MAX_NET_AREA_FRACTION = 0.01  # A mesh with larger holes bounds no solid.
_SURFACE_SAMPLE_COUNT = 800


class SolidQuery:
    """A mesh with a tree for its generalized winding number. It need not be watertight.

    Attributes:
        proximity: The closest-point query of its surface.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.proximity = ProximityQuery(mesh)
        self._vertices = np.ascontiguousarray(mesh.vertices, np.float64)
        self._faces = np.ascontiguousarray(mesh.faces, np.int64)
        net_area = np.linalg.norm(compute_area_vectors(mesh.vertices[mesh.faces]).sum(axis=0))
        self._is_closed = net_area <= _MAX_NET_AREA_FRACTION * self.proximity.face_areas.sum()
        self._winding_tree = igl.FastWindingNumberBVH()
        self._winding_tree.init(self._vertices, self._faces)

    @cached_property
    def surface_samples(self) -> Array:
        """(n, 3) points that are uniform by area, and the same for every instance of this class with this mesh."""
        return self.proximity.sample_surface(_SURFACE_SAMPLE_COUNT, np.random.default_rng(0)).points

    @cached_property
    def mean_thickness(self) -> float:
        """Twice the volume over the surface area, in the mesh's unit. For a sheet, that is its thickness."""
        mesh = self.proximity.mesh
        volume = abs(np.linalg.det((mesh.vertices - mesh.center)[mesh.faces]).sum()) / 6
        return float(2 * volume / self.proximity.face_areas.sum())

    def contains_points(self, points: Array) -> Array:
        """Return the (n,) mask of the (n, 3) `points` that are inside the solid. An open surface contains none."""
        if not (self._is_closed and len(points)):
            return np.zeros(len(points), bool)
        return np.abs(np.asarray(self._winding_tree.winding_number(np.ascontiguousarray(points)))) > 0.5

    def contains_any_point(self, points: Array, min_depth: float) -> bool:
        """Return whether any of the (n, 3) `points` is inside the solid, over `min_depth` from its surface."""
        lower, upper = self.proximity.mesh.bounds
        candidates = points[((points > lower + min_depth) & (points < upper - min_depth)).all(axis=1)]
        interior_points = candidates[self.contains_points(candidates)]
        return len(interior_points) > 0 and bool(
            self.proximity.find_closest_points(interior_points)[0].max() > min_depth
        )
