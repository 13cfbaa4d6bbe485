"""The pose that one view alone implies, as a Gaussian."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from activepose.geometry.poses import Array, Pose, compute_adjoint, make_pose, make_pose_from_twist, transform_points


@dataclass(frozen=True, eq=False)
class PoseMeasurement:
    """An unconstrained pose of a body in one camera.

    Attributes:
        camera_from_body: The mean.
        covariance: (6, 6) covariance of a twist about the body's center, in the camera's axes.
    """

    camera_from_body: Pose
    covariance: Array

    @classmethod
    def from_normal_equations(cls, equations: Array, camera_from_body: Pose, center: Array, diameter: float) -> Self:
        """Take one Gauss-Newton step.

        Args:
            equations: (6, 7) result of `ResidualBlock.compute_normal_equations`.
            camera_from_body: The pose at which they were linearized.
            center: (3,) center in the body frame, in meters.
            diameter: In meters. An unobservable direction gets a standard deviation of one diameter or one radian.

        Returns:
            The minimum of the linearized cost, and its covariance.
        """
        center_in_camera = transform_points(camera_from_body, center)
        camera_from_center = make_pose(translation=center_in_camera)
        adjoint = compute_adjoint(camera_from_center)
        regularization = np.diag(np.repeat((diameter**-2, 1.0), 3))
        covariance = np.linalg.inv(adjoint.T @ equations[:, :6] @ adjoint + regularization)
        step = make_pose_from_twist(-covariance @ adjoint.T @ equations[:, 6])
        motion = camera_from_center @ step @ make_pose(translation=-center_in_camera)
        return cls(camera_from_body=motion @ camera_from_body, covariance=covariance)
