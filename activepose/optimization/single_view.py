"""Refinement of an object's pose in one camera, with no extrinsic errors."""

from activepose.geometry.poses import Array, Pose, compute_adjoint, make_pose, make_pose_from_twist
from activepose.optimization.gauss_newton import Linearization, run_gauss_newton
from activepose.optimization.residuals import ResidualBlock


def refine_single_view_pose(
    camera_from_body: Pose, residuals: ResidualBlock, *, damping: Array, iteration_count: int
) -> Pose:
    """Fit a pose to the residuals of one image with a fixed number of Gauss-Newton steps.

    Args:
        camera_from_body: The initial pose.
        residuals: The measurements in this camera.
        damping: (6, 6) damping of a twist about the body's origin, in the camera's axes.
        iteration_count: The number of steps.

    Returns:
        The refined `camera_from_body`.
    """

    def linearize_cost(pose: Pose) -> Linearization[Pose]:
        normal_equations = residuals.compute_normal_equations(pose)
        adjoint = compute_adjoint(make_pose(translation=pose[:3, 3]))
        return Linearization(
            information=adjoint.T @ normal_equations[:, :6] @ adjoint,
            gradient=adjoint.T @ normal_equations[:, 6],
            apply_step=lambda step: make_pose_from_twist(adjoint @ step) @ pose,
        )

    return run_gauss_newton(camera_from_body, linearize_cost, max_iterations=iteration_count, damping=damping)
