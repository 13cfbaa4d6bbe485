"""Candidate symmetry axes, from the geometric moments of a surface."""

import numpy as np
import scipy  # It imports `optimize`, which is slow to load, on first use.

from activepose.geometry.mesh.proximity import ProximityQuery, SurfacePoints
from activepose.geometry.poses import Array

_MIN_ISOTROPY_RATIO = 0.9  # Of the smallest to the largest second moment. Above it, principal axes are ill-defined.
_LUMINANCE_WEIGHTS = (0.2, 0.7, 0.1)
_CHUNK_SIZE = 50_000  # Points, to bound memory.


def propose_axes(surface: ProximityQuery) -> list[Array]:
    """Propose directions that include the axes of any rotational symmetries.

    Args:
        surface: A mesh with its surface centroid at the origin.

    Returns:
        Distinct (3,) unit vectors, the best conditioned first.
    """
    samples, weights = _sample_quadrature_points(surface)
    points = samples.points
    moments, principal_axes = np.linalg.eigh((points.T * weights) @ points)
    # The axis whose moment is farthest from the other two is the best conditioned.
    order = [0, 2, 1] if moments[1] - moments[0] > moments[2] - moments[1] else [2, 0, 1]
    axes = list(principal_axes.T[order])
    if moments[0] > _MIN_ISOTROPY_RATIO * moments[2]:
        axes += _find_moment_extrema(points, weights)
        if surface.mesh.has_colors:
            color_weights = weights * (surface.sample_colors(samples) @ _LUMINANCE_WEIGHTS)
            _, color_axes = np.linalg.eigh((points.T * color_weights) @ points)
            axes += [*color_axes.T, color_weights @ points]

    distinct_axes: list[Array] = []
    for axis in axes:
        length = np.linalg.norm(axis)
        if length > 1e-9:
            unit_axis = axis / length * np.sign(axis[np.abs(axis).argmax()])
            if all(np.linalg.norm(np.cross(unit_axis, kept_axis)) > 1e-4 for kept_axis in distinct_axes):
                distinct_axes.append(unit_axis)
    return distinct_axes


def _sample_quadrature_points(surface: ProximityQuery) -> tuple[SurfacePoints, Array]:
    """Return quadrature points over the whole surface, and their weights, which sum to 1."""
    # An n by n Gauss-Legendre rule mapped to a triangle (the Duffy transform) is exact up to degree 2 n - 2, so the
    # moments do not depend on the triangulation. A fine mesh needs fewer nodes.
    face_count = len(surface.face_areas)
    nodes, node_weights = np.polynomial.legendre.leggauss(4 if face_count < 20_000 else 2)
    s_grid, t_grid = np.meshgrid((nodes + 1) / 2, (nodes + 1) / 2)
    s = s_grid.ravel()
    t = t_grid.ravel()
    samples = surface.sample_faces(np.arange(face_count), np.column_stack([1 - s, s * t, s * (1 - t)]))
    weights = np.outer(surface.face_areas, np.outer(node_weights, node_weights).ravel() * s).ravel()
    weights /= weights.sum()
    return samples, weights


def _find_moment_extrema(points: Array, weights: Array) -> list[Array]:
    """Find directions that maximize or minimize the moments up to degree 6.

    That is the lowest degree that distinguishes an icosahedron from a sphere.
    """
    # (1 + p.u)^6 is the square of a cubic in u, so the points are summed once, into a quadratic form in its monomials.
    monomials = np.array([(i, j, k) for i in range(4) for j in range(i + 1) for k in range(j + 1)])
    multiplicities = np.array([(1, 3, 6)[len(set(monomial)) - 1] for monomial in monomials.tolist()])
    quadratic_form = np.zeros((len(monomials), len(monomials)))
    for start in range(0, len(points), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        homogeneous = np.pad(points[chunk], [(0, 0), (0, 1)], constant_values=1)
        terms = homogeneous[:, monomials[:, 0]] * homogeneous[:, monomials[:, 1]] * homogeneous[:, monomials[:, 2]]
        terms = terms * multiplicities
        quadratic_form += (terms.T * weights[chunk]) @ terms

    def compute_signed_moment(direction: Array, sign: float) -> float:
        terms = np.append(direction / np.linalg.norm(direction), 1)[monomials].prod(axis=1)
        return sign * float(terms @ quadratic_form @ terms)

    initial_directions = np.random.default_rng(0).normal(size=(3, 3))
    return [
        scipy.optimize.minimize(compute_signed_moment, direction, args=(sign,), jac="3-point", options={"gtol": 1e-9}).x
        for sign in (-1.0, 1.0)
        for direction in initial_directions
    ]
