"""Joint multi-view estimation of one body's pose and of the errors in the poses that the cell reported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from activepose.geometry.poses import (
    Array,
    Pose,
    compute_adjoint,
    invert_pose,
    make_pose,
    make_pose_from_twist,
    transform_points,
)
from activepose.optimization.gauss_newton import Linearization, run_gauss_newton
from activepose.optimization.pose_measurement import PoseMeasurement
from activepose.optimization.residuals import ResidualBlock
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA

# In radians or diameters: the standard deviation along unobservable directions, such as a continuous symmetry.
_UNOBSERVABLE_SIGMA = 1.0
_STEP_SIGMA = 0.3  # In radians or diameters. It sets the damping.
_CONVERGENCE_THRESHOLD = 0.01  # The squared Mahalanobis length of a step.
_ALL_VIEWS = -1  # The view index of a mount error, which all views of one camera share.

type _ErrorKey = tuple[int, str]  # A view index and a carrier's name, or `_ALL_VIEWS` and a camera's name.


class ExtrinsicErrorModel:
    """The errors of a group's reported poses, as one vector with a standard normal prior.

    The vector holds one twist for each camera's mount and one for each carrier in each view. A twist whose standard
    deviation is zero is left out.

    Args:
        views: The reported poses of each view.
        carrier_names: For the camera and each body that the robot moves, the name of the frame that carries it.

    Attributes:
        views: As given.
        parameter_count: The length of the error vector.
        component_indices: (parameter_count,) kind of each error: 0 and 1 for a mount's position and angle, and 2 and 3
            for a move's.
    """

    def __init__(self, views: Sequence[Observed], carrier_names: Mapping[str, str]) -> None:
        self.views = views
        self._carrier_names = carrier_names
        sigmas = {(_ALL_VIEWS, view.camera_name): view.mount_sigma for view in views}
        sigmas |= {
            (index, name): view.move_sigma for index, view in enumerate(views) for name in carrier_names.values()
        }
        self._sigmas = {key: np.repeat(sigma, 3) for key, sigma in sigmas.items() if any(sigma)}
        self._slices = {key: slice(6 * index, 6 * index + 6) for index, key in enumerate(self._sigmas)}
        self._camera_jacobians = {key: -np.diag(sigmas) for key, sigmas in self._sigmas.items()}
        self.parameter_count = 6 * len(self._sigmas)
        is_move = np.array([view_index != _ALL_VIEWS for view_index, _ in self._sigmas], bool)
        self.component_indices = (2 * is_move[:, None] + np.repeat((0, 1), 3)).ravel()
        self._camera_from_world = invert_pose(np.array([view.world_from_camera for view in views]))

    def linearize_camera_from_frame(
        self, view_index: int, object_name: str, errors: Array
    ) -> tuple[Pose, list[tuple[slice, Array]]]:
        """Compute the corrected pose of the frame in which a body is static, and its derivatives.

        Args:
            view_index: An index into `views`.
            object_name: The body's name.
            errors: (parameter_count,) error vector.

        Returns:
            `camera_from_frame`, and for each twist that affects it, its slice of `errors` and the (6, 6) Jacobian of
            a twist in the camera frame.
        """
        observed = self.views[view_index]
        pose = self._camera_from_world[view_index]
        jacobians = []
        for key in ((view_index, CAMERA), (_ALL_VIEWS, observed.camera_name)):
            if key in self._sigmas:
                pose = cv2.invert(self._make_error_pose(key, errors))[1] @ pose  # A fifth of NumPy's overhead.
                jacobians.append((self._slices[key], self._camera_jacobians[key]))
        pose = pose @ observed.get_world_pose(object_name)
        carrier_key = (view_index, self._carrier_names.get(object_name, ""))
        if carrier_key in self._sigmas:
            jacobians.append((self._slices[carrier_key], compute_adjoint(pose) * self._sigmas[carrier_key]))
            pose = pose @ self._make_error_pose(carrier_key, errors)
        return pose, jacobians

    def compute_corrections(self, errors: Array) -> ExtrinsicCorrections:
        """Convert an error vector to rigid transforms.

        Args:
            errors: (parameter_count,) error vector.

        Returns:
            The correction of each mount and each move.
        """
        error_poses = {key: self._make_error_pose(key, errors) for key in self._sigmas}
        mount_errors = {name: pose for (view_index, name), pose in error_poses.items() if view_index == _ALL_VIEWS}
        motion_errors = {
            (observed.cache_key, name): error_poses[view_index, carrier_name]
            for view_index, observed in enumerate(self.views)
            for name, carrier_name in self._carrier_names.items()
            if (view_index, carrier_name) in error_poses
        }
        return ExtrinsicCorrections(mount_errors=mount_errors, motion_errors=motion_errors)

    def _make_error_pose(self, key: _ErrorKey, errors: Array) -> Pose:
        return make_pose_from_twist(errors[self._slices[key]] * self._sigmas[key])


@dataclass(frozen=True, eq=False)
class ExtrinsicPrior:
    """A Gaussian over the m parameters of an `ExtrinsicErrorModel`.

    Attributes:
        error_model: Defines the parameters.
        mean: (m,) mean.
        information: (m, m) inverse covariance.
        is_noise_estimated: Whether the error model's standard deviations are only assumed, so that the views estimate
            them.
    """

    error_model: ExtrinsicErrorModel
    mean: Array
    information: Array
    is_noise_estimated: bool = False

    @classmethod
    def from_error_model(cls, error_model: ExtrinsicErrorModel) -> ExtrinsicPrior:
        """Return the standard normal prior over the parameters of `error_model`."""
        parameter_count = error_model.parameter_count
        return cls(error_model=error_model, mean=np.zeros(parameter_count), information=np.eye(parameter_count))


@dataclass(frozen=True, eq=False)
class PoseSolution:
    """One body's pose with d degrees of freedom, and the m extrinsic errors that were estimated with it.

    Attributes:
        prior: The distribution of the extrinsic errors before this body's measurements.
        object_name: The body's name.
        center: (3,) center in the body frame, in meters.
        diameter: The body's diameter in meters.
        twist_basis: (6, d) twists that the scene leaves free, about the center and in the axes of the body's frame
            of rest.
        frame_from_body: The pose in the frame in which the body is static.
        extrinsic_errors: (m,) error vector.
        information: (m + d, m + d) information over the errors and then the degrees of freedom. None until solved.
        view_equations: By view index, the `camera_from_body` and the (6, 7) normal equations of the last linearization.
        contact_normal: (3,) normal of a plane, in the frame of rest, if the pose is conditioned on touching it.
    """

    prior: ExtrinsicPrior
    object_name: str
    center: Array
    diameter: float
    twist_basis: Array
    frame_from_body: Pose
    extrinsic_errors: Array
    information: Array | None = None
    view_equations: Mapping[int, tuple[Pose, Array]] = field(default_factory=dict)
    contact_normal: Array | None = None
    _camera_from_body_cache: dict[int, Pose] = field(default_factory=dict, init=False)
    _linearization_cache: dict[int, tuple[Pose, list[tuple[slice, Array]]]] = field(default_factory=dict, init=False)

    def get_camera_from_body(self, view_index: int) -> Pose:
        """Return the body's pose in the camera of one view, corrected for the extrinsic errors."""
        if view_index not in self._camera_from_body_cache:
            camera_from_frame, _ = self._linearize_camera_from_frame(view_index)
            self._camera_from_body_cache[view_index] = camera_from_frame @ self.frame_from_body
        return self._camera_from_body_cache[view_index]

    def get_center_in_camera(self, view_index: int) -> Array:
        """Return the body's (3,) center in the camera frame of one view, in meters."""
        return transform_points(self.get_camera_from_body(view_index), self.center)

    def is_in_front_of_cameras(self, view_indices: Iterable[int]) -> bool:
        """Return whether the body's bounding sphere is in front of the camera in all of these views."""
        return all(self.get_center_in_camera(view_index)[2] > self.diameter / 2 for view_index in view_indices)

    def solve_pose(
        self,
        residuals_by_view: Mapping[int, Iterable[ResidualBlock]],
        max_iterations: int,
        information_weights: Mapping[int, float] | None = None,
    ) -> PoseSolution:
        """Minimize the residuals of all views and the extrinsic prior, starting from this solution.

        Args:
            residuals_by_view: The residual blocks of each view index. Each block has its own biases.
            max_iterations: The maximum number of Gauss-Newton steps.
            information_weights: A factor on the information of each view index. The default is 1.

        Returns:
            A new solution. Its `information` is that of the last linearization.
        """
        scaled_basis = self.twist_basis.copy()
        scaled_basis[:3] /= self.diameter
        pose_metric = scaled_basis.T @ scaled_basis
        pose_slice = self._pose_slice
        metric = np.zeros((pose_slice.stop, pose_slice.stop))
        metric[pose_slice, pose_slice] = pose_metric
        regularization = metric / _UNOBSERVABLE_SIGMA**2
        return run_gauss_newton(
            self,
            lambda solution: solution._linearize_cost(residuals_by_view, information_weights, regularization),
            max_iterations=max_iterations,
            damping=metric / _STEP_SIGMA**2,
            convergence_threshold=_CONVERGENCE_THRESHOLD,
        )

    def compute_displaced_pose(self, pose_step: Array) -> Pose:
        """Return `frame_from_body` after the twist about the center with the (d,) coefficients of `twist_basis`."""
        center_in_frame = transform_points(self.frame_from_body, self.center)
        motion = make_pose_from_twist(self.twist_basis @ pose_step)
        motion[:3, 3] += center_in_frame - motion[:3, :3] @ center_in_frame
        return motion @ self.frame_from_body

    def compute_view_measurement(self, view_index: int) -> PoseMeasurement:
        """Return the unconstrained pose that one view's residuals imply, to first order. The view must be solved."""
        camera_from_body, equations = self.view_equations[view_index]
        return PoseMeasurement.from_normal_equations(equations, camera_from_body, self.center, self.diameter)

    @property
    def covariance(self) -> Array:
        """(6, 6) marginal covariance of a twist about the center, in the axes of the body's frame of rest."""
        assert self.information is not None
        pose_covariance = np.linalg.inv(self.information)[self._pose_slice, self._pose_slice]
        return self.twist_basis @ pose_covariance @ self.twist_basis.T

    @property
    def prior_mahalanobis_squared(self) -> float:
        """The squared Mahalanobis distance of the extrinsic errors from their prior."""
        deviation = self.extrinsic_errors - self.prior.mean
        return float(deviation @ self.prior.information @ deviation)

    @property
    def posterior(self) -> ExtrinsicPrior:
        """The posterior over the extrinsic errors. The body must be solved, and have no degrees of freedom."""
        assert self.information is not None and not self.twist_basis.size
        return replace(self.prior, mean=self.extrinsic_errors, information=self.information)

    @property
    def _pose_slice(self) -> slice:
        error_count = self.prior.error_model.parameter_count
        return slice(error_count, error_count + self.twist_basis.shape[1])

    def _linearize_camera_from_frame(self, view_index: int) -> tuple[Pose, list[tuple[slice, Array]]]:
        if view_index not in self._linearization_cache:
            self._linearization_cache[view_index] = self.prior.error_model.linearize_camera_from_frame(
                view_index, self.object_name, self.extrinsic_errors
            )
        return self._linearization_cache[view_index]

    def _linearize_cost(
        self,
        residuals_by_view: Mapping[int, Iterable[ResidualBlock]],
        information_weights: Mapping[int, float] | None,
        regularization: Array,
    ) -> Linearization[PoseSolution]:
        """Sum the normal equations. `regularization` only keeps the stored information invertible."""
        pose_slice = self._pose_slice
        error_slice = slice(pose_slice.start)
        information = np.zeros((pose_slice.stop, pose_slice.stop))
        gradient = np.zeros(pose_slice.stop)
        information[error_slice, error_slice] = self.prior.information
        gradient[error_slice] = self.prior.information @ (self.extrinsic_errors - self.prior.mean)

        center_in_frame = transform_points(self.frame_from_body, self.center)
        frame_from_center = make_pose(translation=center_in_frame)
        view_equations = {}
        for view_index, blocks in residuals_by_view.items():
            camera_from_frame, error_jacobians = self._linearize_camera_from_frame(view_index)
            camera_from_body = self.get_camera_from_body(view_index)
            equations = np.zeros((6, 7))
            for block in blocks:
                equations += block.compute_normal_equations(camera_from_body)
            if information_weights is not None:
                equations *= information_weights[view_index]
            view_equations[view_index] = (camera_from_body, equations)

            jacobian = np.zeros((6, pose_slice.stop))
            jacobian[:, pose_slice] = compute_adjoint(camera_from_frame @ frame_from_center) @ self.twist_basis
            for columns, error_jacobian in error_jacobians:
                jacobian[:, columns] = error_jacobian
            projected_equations = jacobian.T @ equations
            gradient += projected_equations[:, 6]
            # Only these rows are nonzero, and with many views they are few of all.
            for rows in (pose_slice, *(columns for columns, _ in error_jacobians)):
                information[rows] += projected_equations[rows, :6] @ jacobian

        def apply_step(step: Array) -> PoseSolution:
            return PoseSolution(
                prior=self.prior,
                object_name=self.object_name,
                center=self.center,
                diameter=self.diameter,
                twist_basis=self.twist_basis,
                frame_from_body=self.compute_displaced_pose(step[pose_slice]),
                extrinsic_errors=self.extrinsic_errors + step[error_slice],
                information=information + regularization,
                view_equations=view_equations,
            )

        return Linearization(information=information, gradient=gradient, apply_step=apply_step)


@dataclass(frozen=True, eq=False)
class ExtrinsicCorrections:
    """The estimated errors of reported poses, each as `reported_from_true`.

    Attributes:
        mount_errors: By camera name.
        motion_errors: By the view's `Observed.cache_key` and the name of the frame that moved.
    """

    mount_errors: dict[str, Pose] = field(default_factory=dict)
    motion_errors: dict[tuple[bytes, str], Pose] = field(default_factory=dict)

    def get_world_pose(self, observed: Observed, frame_name: str) -> Pose:
        """Correct the reported pose of a frame.

        Args:
            observed: The reported poses of one view.
            frame_name: The name of the camera frame, the table or a body.

        Returns:
            The corrected `world_from_frame`.

        Raises:
            KeyError: `observed` reports poses, but none for `frame_name`.
        """
        motion_error = self.motion_errors.get((observed.cache_key, frame_name), np.eye(4))
        world_from_frame = observed.get_world_pose(frame_name) @ motion_error
        if frame_name == CAMERA:
            return world_from_frame @ self.mount_errors.get(observed.camera_name, np.eye(4))
        return world_from_frame
