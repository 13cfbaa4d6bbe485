"""The axis of a part that is a solid of revolution except for small features, such as a thread or a tab."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from activepose.geometry.mesh.proximity import ProximityQuery
from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array

_SAMPLE_COUNT = 3000
_ITERATION_COUNT = 10
_MIN_RESIDUAL_SCALE = 1e-4
_MIN_ALIGNED_COSINE = 0.99999
_MIN_INLIER_FRACTION = 0.85
_INLIER_DISTANCE = 0.02  # In radii, as is the next.
_MAX_DEVIATION = 0.1


class Revolution(NamedTuple):
    """An approximate continuous symmetry, in the mesh frame.

    Attributes:
        axis: (3,) unit direction, whose largest component is positive.
        offset: (3,) point on the axis that is nearest to the origin, in meters.
        max_deviation: The largest distance of a rotated surface sample from the surface, in meters.
    """

    axis: Array
    offset: Array
    max_deviation: float


def find_approximate_revolution(mesh: Mesh) -> Revolution | None:
    """Fit an axis that the surface normals intersect, and test random rotations about it.

    Args:
        mesh: The part, in meters.

    Returns:
        The axis, or None if the rotations move much of the surface off itself, or any of it far.
    """
    rng = np.random.default_rng(0)
    faces, points = mesh.sample_surface(_SAMPLE_COUNT, rng)
    normals = compute_area_vectors(mesh.vertices[mesh.faces[faces]])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    axis, position = _fit_axis((points - mesh.center) / mesh.radius, normals)
    if axis.max() > _MIN_ALIGNED_COSINE:  # CAD models are aligned with their axes, and the fit is not exact.
        axis = axis.round()
    offset = mesh.center + mesh.radius * position
    offset -= (offset @ axis) * axis
    rotations = Rotation.from_rotvec(rng.uniform(0, 2 * np.pi, (_SAMPLE_COUNT, 1)) * axis)
    distances, _ = ProximityQuery(mesh).find_closest_points(rotations.apply(points - offset) + offset)
    inlier_fraction = np.mean(distances < _INLIER_DISTANCE * mesh.radius)
    if inlier_fraction < _MIN_INLIER_FRACTION or distances.max() > _MAX_DEVIATION * mesh.radius:
        return None
    return Revolution(axis=axis, offset=offset, max_deviation=float(distances.max()))


def _fit_axis(points: Array, normals: Array) -> tuple[Array, Array]:
    """Return the direction of, and a point on, the axis of the rotation that is most nearly tangent to the surface.

    The velocity `axis x point + moment` is linear in both unknowns. Outliers are removed by iterative reweighting.
    """
    normal_moments = np.cross(points, normals)
    weights = np.ones((len(points), 1))
    axis = moment = np.zeros(3)
    for _ in range(_ITERATION_COUNT):
        moment_from_axis = -np.linalg.lstsq(weights * normals, weights * normal_moments, rcond=0.02)[0]
        jacobian = normal_moments + normals @ moment_from_axis
        axis = np.linalg.svd(weights * jacobian, full_matrices=False).Vh[-1]
        axis *= np.sign(axis[np.abs(axis).argmax()])
        moment = moment_from_axis @ axis
        residuals = np.abs(jacobian @ axis)[:, None]
        scale = max(float(np.quantile(residuals, _MIN_INLIER_FRACTION)), _MIN_RESIDUAL_SCALE)
        weights = 1 / (1 + np.square(residuals / scale))
    return axis, np.cross(axis, moment)
