"""Approximate convex decomposition by recursive plane cuts and greedy merging, after V-HACD (Mamou, 2016).

The triangles are clipped exactly, so the union of the pieces contains the mesh: bodies whose pieces do not intersect do
not intersect either. The mesh need not be watertight.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from activepose.geometry.mesh.convex_hulls import compute_solid_hull
from activepose.geometry.mesh.solid_query import SolidQuery
from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array

_CUT_FRACTIONS = (0.15, 0.32, 0.5, 0.68, 0.85)  # of a piece's extent along each axis
_FACE_CUT_COUNT = 6  # The planes of a piece's largest flat regions are candidate cuts too.
_MAX_SEARCH_TRIANGLES = 600
_CONCAVITY_SAMPLE_COUNT = 300
_BALANCE_WEIGHT = 0.04  # No single cut shrinks the hull of a cup, so ties go to the cut that halves the longest side.
_RELATIVE_CUT_OFFSET = 1e-4  # in radii; keeps a cut off the faces that are parallel to it


class _Piece(NamedTuple):
    triangles: Array  # (m, 3, 3), clipped to `planes`
    planes: Array  # (k, 4); the piece is where `planes @ (x, y, z, 1) <= 0`
    hull: ConvexHull
    concavity: float


def decompose_mesh(mesh: Mesh, tolerance: float, max_piece_count: int, bounds: Array | None = None) -> list[Array]:
    """Cover a mesh with convex pieces. The result is deterministic.

    Args:
        mesh: A solid, or an open surface, which is treated as a thin shell.
        tolerance: The distance by which a piece may protrude from the mesh, in the mesh's unit.
        max_piece_count: Takes precedence over `tolerance`.
        bounds: (2, 3) minimum and maximum corners of the box to cover. By default, all of the mesh is covered.

    Returns:
        The (n, 3) vertices of each piece, in the mesh frame. The list is empty if no triangle is within `bounds`.
    """
    solid = _Solid(mesh)
    triangles = mesh.vertices[mesh.faces]
    planes = np.empty((0, 4))
    if bounds is not None:
        planes = np.column_stack([np.vstack([-np.eye(3), np.eye(3)]), np.concatenate([bounds[0], -bounds[1]])])
    for plane in planes:
        triangles = _clip_triangles(triangles, plane)
    if not len(triangles):
        return []
    pieces = [solid.make_piece(triangles, planes)]
    for _ in range(2 * max_piece_count - 1):
        index = int(np.argmax([piece.concavity for piece in pieces]))
        if pieces[index].concavity <= tolerance:
            break
        piece = pieces.pop(index)
        plane = _select_cut(piece, _RELATIVE_CUT_OFFSET * mesh.radius)
        for side in (plane, -plane):
            triangles = _clip_triangles(piece.triangles, side)
            if len(triangles):
                pieces.append(solid.make_piece(triangles, np.vstack([piece.planes, side])))
    return _merge_hulls(solid, [piece.hull for piece in pieces], tolerance, max_piece_count)


class _Solid(SolidQuery):
    """Builds convex pieces of a mesh, and measures how far they protrude from it."""

    def compute_concavity(self, hull: ConvexHull) -> float:
        """Estimate the largest distance from the hull's surface to the solid."""
        surface = Mesh(vertices=hull.points, faces=hull.simplices)
        _, points = surface.sample_surface(_CONCAVITY_SAMPLE_COUNT, np.random.default_rng(0))
        distances, _ = self.proximity.find_closest_points(points)
        return float(distances[~self.contains_points(points)].max(initial=0))

    def make_piece(self, triangles: Array, planes: Array) -> _Piece:
        corners = _compute_corners(planes)  # Where three cuts meet inside the solid, no triangle has a vertex.
        hull = compute_solid_hull(np.vstack([triangles.reshape(-1, 3), corners[self.contains_points(corners)]]))
        return _Piece(triangles=triangles, planes=planes, hull=hull, concavity=self.compute_concavity(hull))


def _compute_corners(planes: Array) -> Array:
    """Return the (n, 3) vertices of the intersection of (k, 4) half-spaces, which may be unbounded."""
    triples = planes[np.array(list(itertools.combinations(range(len(planes)), 3)), int).reshape(-1, 3)]
    triples = triples[np.abs(np.linalg.det(triples[..., :3])) > 1e-6]
    corners = np.linalg.solve(triples[..., :3], -triples[..., 3:])[..., 0]
    return corners[(corners @ planes[:, :3].T + planes[:, 3] <= 1e-9).all(axis=1)]


def _clip_triangles(triangles: Array, plane: Array) -> Array:
    """Return the (m, 3, 3) triangles that cover the part of `triangles` on the negative side of `plane`."""
    distances = triangles @ plane[:3] + plane[3]
    is_inside = distances < 0
    inside_counts = is_inside.sum(axis=1)
    clipped = [triangles[inside_counts == 3]]
    for inside_count in (1, 2):
        rows = np.flatnonzero(inside_counts == inside_count)
        # Vertex a is alone on its side.
        order = ((is_inside[rows] == (inside_count == 1)).argmax(axis=1) + np.arange(3)[:, None]) % 3
        a, b, c = triangles[rows, order]
        distance_a, distance_b, distance_c = distances[rows, order][..., None]
        ab = a + (b - a) * distance_a / (distance_a - distance_b)
        ac = a + (c - a) * distance_a / (distance_a - distance_c)
        corner_sets = [(a, ab, ac)] if inside_count == 1 else [(ab, b, c), (ab, c, ac)]
        clipped += [np.stack(corners, axis=1) for corners in corner_sets]
    return np.concatenate(clipped)


def _select_cut(piece: _Piece, offset: float) -> Array:
    """Return the (4,) plane that leaves the smallest total hull volume."""
    area_vectors = compute_area_vectors(piece.triangles)
    areas = np.linalg.norm(area_vectors, axis=1)
    priorities = areas / np.random.default_rng(0).uniform(1e-6, 1, len(areas))
    triangles = piece.triangles[np.argsort(-priorities, kind="stable")[:_MAX_SEARCH_TRIANGLES]]
    starts = triangles.reshape(-1, 3)
    ends = np.roll(triangles, 1, axis=1).reshape(-1, 3)
    is_first_occurrence = np.zeros(len(starts), bool)
    is_first_occurrence[np.unique(starts, axis=0, return_index=True)[1]] = True
    vertices = piece.hull.points[piece.hull.vertices]
    extents = np.ptp(vertices, axis=0)
    planes = [
        np.append(np.eye(3)[axis], -(vertices[:, axis].min() + fraction * extents[axis] + offset))
        for axis in range(3)
        for fraction in _CUT_FRACTIONS
    ]
    planes += _find_face_planes(piece.triangles, area_vectors, extents.max(), offset)

    def compute_cost(plane: Array) -> float:
        start_distances = starts @ plane[:3] + plane[3]
        end_distances = ends @ plane[:3] + plane[3]
        is_inside = start_distances < 0
        if is_inside.all() or not is_inside.any():
            return np.inf
        crosses = is_inside != (end_distances < 0)
        fractions = start_distances[crosses] / (start_distances - end_distances)[crosses]
        section = starts[crosses] + (ends - starts)[crosses] * fractions[:, None]
        sides = [np.vstack([starts[mask & is_first_occurrence], section]) for mask in (is_inside, ~is_inside)]
        balance = min(-start_distances.min(), start_distances.max()) / extents.max()
        return sum(compute_solid_hull(side).volume for side in sides) - _BALANCE_WEIGHT * balance * piece.hull.volume

    return min(planes, key=compute_cost)


def _find_face_planes(triangles: Array, area_vectors: Array, extent: float, offset: float) -> list[Array]:
    """Return the planes of the largest flat regions that have geometry in front, moved out by `offset`."""
    areas = np.linalg.norm(area_vectors, axis=1)
    normals = area_vectors / np.maximum(areas, 1e-30)[:, None]
    plane_offsets = np.einsum("ij,ij->i", normals, triangles[:, 0])
    keys = np.round(np.column_stack([normals, plane_offsets / extent]) * 200).astype(np.int64)
    _, first_indices, labels = np.unique(keys @ 401 ** np.arange(4), return_index=True, return_inverse=True)
    largest = first_indices[np.argsort(-np.bincount(labels, areas), kind="stable")[: 3 * _FACE_CUT_COUNT]]
    return [
        np.append(normals[index], -plane_offsets[index] - offset)
        for index in largest
        if (triangles @ normals[index]).max() > plane_offsets[index] + 0.02 * extent
    ][:_FACE_CUT_COUNT]


def _merge_hulls(solid: _Solid, hulls: list[ConvexHull], tolerance: float, max_count: int) -> list[Array]:
    """Merge pairs by least added volume: all that stay within `tolerance`, and others until `max_count` are left."""
    vertices = {index: hull.points[hull.vertices] for index, hull in enumerate(hulls)}
    volumes = {index: hull.volume for index, hull in enumerate(hulls)}
    unions: dict[tuple[int, int], ConvexHull] = {}
    concavities: dict[tuple[int, int], float] = {}

    def add_unions(index: int) -> None:
        earlier = [other for other in vertices if other < index]
        gaps = [_compute_box_gap(vertices[index], vertices[other]) for other in earlier]
        for other, gap in zip(earlier, gaps, strict=True):
            if gap <= max(min(gaps), tolerance):
                unions[other, index] = compute_solid_hull(np.vstack([vertices[other], vertices[index]]))

    def get_concavity(pair: tuple[int, int]) -> float:
        if pair not in concavities:
            concavities[pair] = solid.compute_concavity(unions[pair])
        return concavities[pair]

    for index in vertices:
        add_unions(index)
    for new_index in itertools.count(len(hulls)):
        pairs = sorted(unions, key=lambda pair: unions[pair].volume - volumes[pair[0]] - volumes[pair[1]])
        merged_pair = next((pair for pair in pairs if get_concavity(pair) <= tolerance), None)
        if merged_pair is None:
            if len(vertices) <= max_count or not pairs:
                break
            merged_pair = min(pairs, key=get_concavity)
        union = unions[merged_pair]
        unions = {pair: hull for pair, hull in unions.items() if set(pair).isdisjoint(merged_pair)}
        for index in merged_pair:
            del vertices[index]
        vertices[new_index] = union.points[union.vertices]
        volumes[new_index] = union.volume
        add_unions(new_index)
    return list(vertices.values())


def _compute_box_gap(points_a: Array, points_b: Array) -> float:
    return float(
        np.maximum(points_a.min(axis=0) - points_b.max(axis=0), points_b.min(axis=0) - points_a.max(axis=0)).max()
    )
