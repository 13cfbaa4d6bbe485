"""The poses that single views measure for one body, linearized at its multi-view solution."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from activepose.estimation.dense.configs.model_check import ModelCheckConfig
from activepose.geometry.poses import Array, compute_adjoint, make_pose, transform_points
from activepose.geometry.symmetry.pose_averaging import find_nearest_equivalent_pose
from activepose.geometry.symmetry.symmetries import Symmetries
from activepose.optimization.pose_measurement import PoseMeasurement
from activepose.optimization.pose_solver import PoseSolution

_SURFACE_OFFSET = 0.25  # The typical distance of the visible surface from the center, in diameters.


@dataclass(frozen=True, eq=False)
class BodyMeasurements:
    """The evidence on one part or fixture.

    Attributes:
        solution: The pose under the scene's assumptions.
        symmetries: The body's symmetries.
        by_view: The unconstrained pose in each view that shows the body, by view index.
        depth_views: The indices of the views whose distance comes from measured depth.
    """

    solution: PoseSolution
    symmetries: Symmetries
    by_view: Mapping[int, PoseMeasurement]
    depth_views: Collection[int] = ()


class LinearMeasurement(NamedTuple):
    """One view's measurement of one body. Its twists are about the body's center, in the camera's axes.

    Attributes:
        body: The body.
        view_index: The view.
        center: (3,) expected position in the camera frame, in meters.
        residual: (6,) twist from the expected pose to the measured one.
        noise_covariance: (6, 6) covariance of `residual`, including the noise floor.
        pose_jacobian: (6, 6) derivative with respect to a twist in the axes of the body's static frame.
        camera_jacobian: (6, 6) derivative with respect to a twist of the camera.
        extrinsic_jacobian: (6, m) derivative with respect to the parameters of the `ExtrinsicErrorModel`.
    """

    body: BodyMeasurements
    view_index: int
    center: Array
    residual: Array
    noise_covariance: Array
    pose_jacobian: Array
    camera_jacobian: Array
    extrinsic_jacobian: Array

    @property
    def has_depth(self) -> bool:
        """Whether the distance comes from measured depth."""
        return self.view_index in self.body.depth_views

    @property
    def size_jacobian(self) -> Array:
        """(6,) derivative with respect to the body's log scale. It looks nearer, and its surface is nearer."""
        if not self.has_depth:
            return -np.pad(self.center, (0, 3))
        return -np.pad(self.center, (0, 3)) * (_SURFACE_OFFSET * self.body.solution.diameter / self.center[2])


def linearize_measurements(
    body: BodyMeasurements, reference: PoseSolution, config: ModelCheckConfig
) -> list[LinearMeasurement]:
    """Compare each view's measurement of a body with its solution.

    Args:
        body: The measurements, and the pose at which to linearize.
        reference: Gives the error model, and the extrinsic errors at which to linearize.
        config: The noise floor.

    Returns:
        One item for each view of `body`, by ascending view index.
    """
    return [_linearize_measurement(body, view_index, reference, config) for view_index in sorted(body.by_view)]


def _linearize_measurement(
    body: BodyMeasurements, view_index: int, reference: PoseSolution, config: ModelCheckConfig
) -> LinearMeasurement:
    solution = body.solution
    error_model = reference.prior.error_model
    camera_from_frame, error_jacobians = error_model.linearize_camera_from_frame(
        view_index, solution.object_name, reference.extrinsic_errors
    )
    expected_pose = camera_from_frame @ solution.frame_from_body
    center = transform_points(expected_pose, solution.center)
    camera_jacobian = compute_adjoint(make_pose(translation=-center))
    extrinsic_jacobian = np.zeros((6, error_model.parameter_count))
    for columns, jacobian in error_jacobians:
        extrinsic_jacobian[:, columns] += camera_jacobian @ jacobian

    measurement = body.by_view[view_index]
    measured_pose = find_nearest_equivalent_pose(measurement.camera_from_body, expected_pose, body.symmetries)
    rotation = cv2.Rodrigues(measured_pose[:3, :3] @ expected_pose[:3, :3].T)[0].ravel()
    return LinearMeasurement(
        body=body,
        view_index=view_index,
        center=center,
        residual=np.concatenate([transform_points(measured_pose, solution.center) - center, rotation]),
        noise_covariance=measurement.covariance + _compute_noise_floor(body, measured_pose, config),
        pose_jacobian=compute_adjoint(make_pose(camera_from_frame[:3, :3])),
        camera_jacobian=camera_jacobian,
        extrinsic_jacobian=extrinsic_jacobian,
    )


def _compute_noise_floor(body: BodyMeasurements, camera_from_body: Array, config: ModelCheckConfig) -> Array:
    """Return the (6, 6) covariance of the errors that do not average out along a contour."""
    center = transform_points(camera_from_body, body.solution.center)
    position_floor = (config.lateral_noise * body.solution.diameter) ** 2 * np.eye(3)
    position_floor += config.depth_noise**2 * np.outer(center, center)
    rotation_floor = config.rotation_noise**2 * np.eye(3)
    for axis, _ in body.symmetries.continuous:
        axis_in_camera = camera_from_body[:3, :3] @ axis
        rotation_floor += np.outer(axis_in_camera, axis_in_camera)
    noise_floor = np.zeros((6, 6))
    noise_floor[:3, :3] = position_floor
    noise_floor[3:, 3:] = rotation_floor
    return noise_floor
