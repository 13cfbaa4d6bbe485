"""Detection of a part's rotational symmetries from its mesh.

Every symmetry fixes the surface centroid, and the only finite rotation groups are the cyclic, dihedral, tetrahedral,
octahedral and icosahedral ones. So the surface's moments propose axes, and about each axis only the order and one
angle remain to be searched.
"""

from dataclasses import replace

import numpy as np
import scipy  # It imports `optimize`, which is slow to load, on first use.
from scipy.spatial.transform import Rotation

from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array
from activepose.geometry.symmetry.candidate_axes import propose_axes
from activepose.geometry.symmetry.symmetries import Symmetries, make_rotations_about_point
from activepose.geometry.symmetry.verifier import SymmetryVerifier
from activepose.geometry.units import TESSELLATION_TOLERANCE_MM

RELATIVE_TOLERANCE = 0.002  # Of the part's radius, in addition to its faceting error.
MAX_ROTATION_ORDER = 256  # Enough for the teeth of a gear.

_Z_AXIS = np.array([0.0, 0.0, 1.0])
_ROTATION_X_180 = np.diag([1.0, -1.0, -1.0])
# Multiples of the golden angle, which belong to no finite cyclic group, and so test for continuous symmetry.
_GOLDEN_ANGLES = np.pi * (3 - np.sqrt(5)) * np.arange(1, 7)


def find_symmetries(mesh: Mesh) -> Symmetries:
    """Find the rotations that preserve a part's shape and colors, measured by the maximum deviation.

    Args:
        mesh: The part, in meters. The tolerance has an absolute term, so the unit matters.

    Returns:
        The symmetry group, in the mesh frame.
    """
    triangles = mesh.vertices[mesh.faces] - mesh.center
    areas = np.linalg.norm(compute_area_vectors(triangles), axis=1)
    centroid = mesh.center + areas @ triangles.mean(axis=1) / areas.sum()
    centered_vertices = mesh.vertices - centroid
    radius = float(np.linalg.norm(centered_vertices, axis=1).max())
    tolerance = float(np.clip(TESSELLATION_TOLERANCE_MM / 1000 / radius, RELATIVE_TOLERANCE, 5 * RELATIVE_TOLERANCE))
    verifier = SymmetryVerifier(replace(mesh, vertices=centered_vertices / radius), tolerance)

    generic_rotations = Rotation.from_rotvec(_GOLDEN_ANGLES[:3, None] * (np.eye(3) + 0.3)).as_matrix()
    if _are_symmetries(verifier, generic_rotations):
        return Symmetries(continuous=tuple((axis, centroid) for axis in np.eye(3)))

    axes = propose_axes(verifier.proximity)
    for axis in axes:
        if _are_symmetries(verifier, _make_axis_rotations(axis, _GOLDEN_ANGLES)):
            frame = _make_axis_frame(axis)
            flips = (frame @ _ROTATION_X_180 @ frame.T)[None]
            if not _are_symmetries(verifier, flips):
                flips = flips[:0]
            return Symmetries(discrete=make_rotations_about_point(centroid, flips), continuous=((axis, centroid),))

    group = np.eye(3)[None]
    for axis in axes:
        group = _find_larger_group(verifier, axis, group)
    is_nontrivial = np.trace(group, axis1=1, axis2=2) < 3 - 1e-9
    return Symmetries(discrete=make_rotations_about_point(centroid, group[is_nontrivial]))


def _are_symmetries(verifier: SymmetryVerifier, rotations: Array) -> bool:
    return verifier.find_first_symmetry(rotations[None]) is not None


def _make_axis_rotations(axis: Array, angles: Array) -> Array:
    """Build the (..., 3, 3) rotations about a unit `axis` by (...) `angles`."""
    return Rotation.from_rotvec(angles.reshape(-1, 1) * axis).as_matrix().reshape(*angles.shape, 3, 3)


def _make_axis_frame(axis: Array) -> Array:
    """Build a rotation that maps z to the unit `axis`."""
    x_axis = np.eye(3)[np.abs(axis).round(6).argmin()]
    x_axis = x_axis - (x_axis @ axis) * axis
    x_axis /= np.linalg.norm(x_axis)
    return np.column_stack([x_axis, np.cross(axis, x_axis), axis])


def _find_rotation_order(verifier: SymmetryVerifier, axis: Array) -> int:
    """Find the order of the largest cyclic symmetry group about `axis`."""
    orders = np.arange(MAX_ROTATION_ORDER, 1, -1)
    # One small step can be within tolerance where its multiples are not, so doubled steps up to pi are tested too.
    powers_of_two = 2 ** np.arange(MAX_ROTATION_ORDER.bit_length() - 1)[::-1]
    step_counts = np.minimum(powers_of_two, orders[:, None] // 2)
    index = verifier.find_first_symmetry(_make_axis_rotations(axis, 2 * np.pi * step_counts / orders[:, None]))
    return 1 if index is None else int(orders[index])


def _find_larger_group(verifier: SymmetryVerifier, axis: Array, best_group: Array) -> Array:
    """Return the largest (n, 3, 3) symmetry group that has `axis` as a rotation axis, or `best_group` if no smaller."""
    order = _find_rotation_order(verifier, axis)
    cyclic_group = _make_axis_rotations(_Z_AXIS, 2 * np.pi * np.arange(order) / order)
    dihedral_group = np.concatenate([cyclic_group, _ROTATION_X_180 @ cyclic_group])
    for group in (*_make_polyhedral_groups(order), dihedral_group):
        if len(group) <= len(best_group):
            continue
        # The cyclic group about z and the element that tilts z least generate the whole group.
        off_axis_elements = group[group[:, 2, 2] < 1 - 1e-6]
        tilt_order = np.argsort(-off_axis_elements[:, 2, 2], kind="stable")
        generators = off_axis_elements[tilt_order[: 2 * order : order]]
        frame = _find_group_frame(verifier, axis, order, generators)
        if frame is not None:
            return frame @ group @ frame.T
    if order <= len(best_group):
        return best_group
    frame = _make_axis_frame(axis)
    return frame @ cyclic_group @ frame.T


def _make_polyhedral_groups(order: int) -> list[Array]:
    """Build the icosahedral, octahedral and tetrahedral groups that have an axis of `order`, with that axis on z."""
    groups = []
    for name, axis_orders in (("I", (2, 3, 5)), ("O", (2, 3, 4)), ("T", (2, 3))):
        if order in axis_orders:
            group = Rotation.create_group(name)
            rotation_vectors = group[group.magnitude() > 1e-6].as_rotvec()
            axes = rotation_vectors / np.linalg.norm(rotation_vectors, axis=1, keepdims=True)
            coaxial_counts = (np.abs(axes @ axes.T) > 1 - 1e-6).sum(axis=1)
            frame = _make_axis_frame(axes[coaxial_counts == order - 1][0])
            groups.append(frame.T @ group.as_matrix() @ frame)
    return groups


def _find_group_frame(verifier: SymmetryVerifier, axis: Array, order: int, generators: Array) -> Array | None:
    """Find a frame with z along `axis` in which the (j, 3, 3) `generators` are symmetries, if there is one."""
    # An error of half a step displaces a point by at most one step's arc length, which is within the tolerance.
    angles = np.arange(0, 2 * np.pi / order, RELATIVE_TOLERANCE / 2)
    frames = _make_axis_frame(axis) @ _make_axis_rotations(_Z_AXIS, angles)
    index = verifier.find_first_symmetry(frames[:, None] @ generators @ frames[:, None].mT)
    if index is None:
        return None

    # The first accepted frame lies at the edge of the accepted interval. The true one minimizes the residuals.
    initial_frame = frames[index]
    largest_angle = 2 * np.pi * (order // 2) / order
    fitted_elements = np.concatenate([generators[:1], _make_axis_rotations(_Z_AXIS, np.array([largest_angle]))])

    def perturb_frame(rotation_vector: Array) -> Array:
        return Rotation.from_rotvec(rotation_vector).as_matrix() @ initial_frame

    def compute_residuals(rotation_vector: Array) -> Array:
        frame = perturb_frame(rotation_vector)
        return verifier.compute_surface_residuals(frame @ fitted_elements @ frame.T).ravel()

    solution = scipy.optimize.least_squares(compute_residuals, np.zeros(3), gtol=1e-12, max_nfev=10)
    refined_frame = perturb_frame(solution.x)
    is_valid = _are_symmetries(verifier, refined_frame @ fitted_elements @ refined_frame.T)
    return refined_frame if is_valid else initial_frame
