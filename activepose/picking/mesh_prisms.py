"""Enclose a gripper's mesh in a few boxes and cylinders."""

import math

import cv2
import numpy as np

from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array
from activepose.picking.prisms import Prism

_CELLS_PER_SIDE = 200  # Along the longest side of the bounding box.
_EDGE_CELLS = 4  # The maximum edge length after subdivision.
_MIN_SLACK_CELLS = 0.5
_SLACK_FRACTION = 0.05  # Of a prism's smaller side. It bounds the number of prisms that a taper needs.


def enclose_mesh(mesh: Mesh) -> list[Prism]:
    """Cover the volume that a mesh sweeps along z.

    The triangles are projected along z, the leading ones first. Whenever a connected region of that silhouette leaves
    the prisms so far, its bounding box or cylinder is added. Separate fingers therefore get separate prisms.

    Args:
        mesh: In the tool frame, in meters. It need not be watertight.

    Returns:
        Prisms that all reach back to the mesh's minimum z.
    """
    from trimesh.remesh import subdivide_to_size  # trimesh is slow to import.

    cell_size = float(np.ptp(mesh.bounds, axis=0).max()) / _CELLS_PER_SIDE
    vertices, faces = subdivide_to_size(mesh.vertices, mesh.faces, _EDGE_CELLS * cell_size, max_iter=20)
    triangles = vertices[faces]
    origin = mesh.bounds[0, :2]
    cells = ((triangles[..., :2] - origin) / cell_size).astype(np.int32)
    fronts = triangles[..., 2].max(axis=1)
    layer_indices = ((fronts.max() - fronts) / cell_size).astype(int)
    silhouette = np.zeros(cells.max(axis=(0, 1))[::-1] + 1, np.uint8)
    prisms: list[Prism] = []
    for layer_index in np.unique(layer_indices):
        in_layer = layer_indices == layer_index
        cv2.polylines(silhouette, list(cells[in_layer]), True, 1)
        _, labels = cv2.connectedComponents(silhouette)
        points = triangles[in_layer][..., :2].reshape(-1, 2)
        is_covered = np.zeros(len(cells[in_layer]), bool)
        for prism in prisms:  # A convex section that contains a triangle's corners contains the triangle.
            is_covered |= (prism.compute_section_distances(*points.T) <= 0).reshape(-1, 3).all(axis=1)
        triangle_labels = labels[cells[:, 0, 1], cells[:, 0, 0]]
        for label in np.unique(triangle_labels[in_layer][~is_covered]):
            region = triangles[(triangle_labels == label) & (layer_indices <= layer_index)][..., :2].reshape(-1, 2)
            z_range = (float(mesh.bounds[0, 2]), float(fronts[in_layer].max()))
            prisms.append(_enclose_section(region, z_range, _MIN_SLACK_CELLS * cell_size))
    return prisms


def _enclose_section(points: Array, z_range: tuple[float, float], min_slack: float) -> Prism:
    """Return the bounding box or cylinder of (n, 2) `points`, whichever is smaller, expanded by a slack."""
    sizes = np.ptp(points, axis=0)
    center = points.min(axis=0) + sizes / 2
    radius = float(np.linalg.norm(points - center, axis=1).max())
    slack = max(min_slack, _SLACK_FRACTION * float(sizes.min()))
    x, y = center.tolist()
    if math.pi * radius**2 < sizes.prod():
        return Prism(center=(x, y), half_extents=(0.0, 0.0), radius=radius + slack, z_range=z_range)
    half_x, half_y = (sizes / 2 + slack).tolist()
    return Prism(center=(x, y), half_extents=(half_x, half_y), radius=0.0, z_range=z_range)
