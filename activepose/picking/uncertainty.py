"""The uncertainty of a grasp pose."""

from collections.abc import Sequence

import numpy as np

from activepose.estimation.estimate import Estimate
from activepose.geometry.poses import Array, compute_adjoint, make_pose
from activepose.scenes.observed import Observed

_CONFIDENCE_RADIUS_SIGMAS = 2.991  # Of a 97% ellipsoid in three dimensions.


def compute_grasp_covariance(
    estimate: Estimate,
    observed: Observed,
    part_center: Array,
    base_from_part: Array,
    part_from_grasp: Array,
    symmetry_axes: Sequence[Array] = (),
) -> Array | None:
    """Move an estimate's covariance from the part's center to a grasp frame.

    Args:
        estimate: The part's estimate.
        observed: A view, for the uncertainty of its calibration.
        part_center: (3,) symmetry-invariant center in the part frame, in meters.
        base_from_part: The estimated (4, 4) pose in the frame whose axes the result uses.
        part_from_grasp: The (4, 4) grasp frame.
        symmetry_axes: (3,) axes in the part frame about which a rotation is no error, as the grasp is equivalent.

    Returns:
        (6, 6) covariance of the position and then of a rotation vector, or None if the estimate has none.
    """
    if estimate.covariance is None:
        return None
    # An estimator may give zero variance to a degree of freedom that the scene constrains, such as the height above
    # the table, but it is only as accurate as the calibration.
    is_constrained = np.diag(estimate.covariance) == 0
    calibration_variances = np.repeat(observed.camera_sigma, 3) ** 2
    covariance = estimate.covariance + np.diag(is_constrained * calibration_variances)
    lever_arm = base_from_part[:3, :3] @ (part_center - part_from_grasp[:3, 3])
    jacobian = compute_adjoint(make_pose(base_from_part[:3, :3] @ estimate.frame_from_part[:3, :3].T, lever_arm))
    if len(symmetry_axes):
        axes = estimate.frame_from_part[:3, :3] @ np.transpose(symmetry_axes)
        jacobian[:, 3:] = jacobian[:, 3:] @ (np.eye(3) - axes @ np.linalg.pinv(axes))
    return jacobian @ covariance @ jacobian.T


def compute_tolerance_fraction(
    covariance: Array | None, base_from_grasp: Array, tolerances: tuple[float, float, float]
) -> float:
    """Compare the 97% confidence ellipsoid of a grasp's position with a tolerance ellipsoid.

    Args:
        covariance: The result of `compute_grasp_covariance`.
        base_from_grasp: The (4, 4) pose that it belongs to.
        tolerances: The semi-axes along the grasp frame's x, y and z, in meters.

    Returns:
        The scale at which the tolerance ellipsoid just contains the other, or 0 without a covariance.
    """
    if covariance is None:
        return 0.0
    scaled_axes = base_from_grasp[:3, :3] / tolerances
    max_variance = np.linalg.eigvalsh(scaled_axes.T @ covariance[:3, :3] @ scaled_axes)[-1]
    return _CONFIDENCE_RADIUS_SIGMAS * float(np.sqrt(max(max_variance, 0.0)))
