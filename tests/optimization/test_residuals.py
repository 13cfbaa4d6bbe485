import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from activepose.geometry.cameras import Camera
from activepose.geometry.poses import invert_pose, make_pose, make_pose_from_twist, transform_points
from activepose.optimization.residuals import PointToLineResiduals, PointToPlaneResiduals
from activepose.optimization.single_view import refine_single_view_pose

SEEDS = st.integers(0, 1 << 30)
CAMERA = Camera(640, 480, 610, 590, 300, 250)
POINT_COUNT = 30
PIXEL_SIGMA = 0.5


def sample_problem(rng):
    """Return a pose, points in the body frame, and a unit image direction for each point."""
    pose = make_pose(Rotation.random(rng=rng).as_matrix(), rng.normal((0, 0, 0.6), 0.05))
    points = rng.uniform(-0.05, 0.05, (POINT_COUNT, 3))
    angles = rng.uniform(0, 7, POINT_COUNT)
    return pose, points, np.column_stack([np.cos(angles), np.sin(angles)])


def make_residuals(points, pixels, directions, biases):
    sigmas = np.full(POINT_COUNT, PIXEL_SIGMA)
    return PointToLineResiduals.from_pixels(CAMERA, points, pixels, directions, sigmas, np.ones(POINT_COUNT), biases)


@given(SEEDS)
def test_normal_equations_match_finite_differences(seed):
    rng = np.random.default_rng(seed)
    pose, points, directions = sample_problem(rng)
    biases = rng.normal(size=(POINT_COUNT, 2))
    pixels = CAMERA.project(transform_points(pose, points)) + rng.normal(0, 1e-3, (POINT_COUNT, 2))

    def compute_distances(twist):
        projected_pixels = CAMERA.project(transform_points(make_pose_from_twist(twist) @ pose, points))
        return ((projected_pixels - pixels) * directions).sum(axis=1)

    derivatives = [(compute_distances(step) - compute_distances(-step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    jacobian = np.column_stack(derivatives)
    precision = np.linalg.inv(PIXEL_SIGMA**2 * np.eye(POINT_COUNT) + biases @ biases.T)
    expected_information = jacobian.T @ precision @ jacobian
    expected_gradient = jacobian.T @ precision @ compute_distances(np.zeros(6))
    equations = make_residuals(points, pixels, directions, biases).compute_normal_equations(pose)
    assert equations[:, :6] == pytest.approx(expected_information, abs=1e-3 * np.abs(expected_information).max())
    assert equations[:, 6] == pytest.approx(expected_gradient, abs=1e-3 * np.abs(expected_gradient).max())


@given(SEEDS)
def test_single_view_refinement_recovers_the_true_pose(seed):
    rng = np.random.default_rng(seed)
    true_pose, points, directions = sample_problem(rng)
    pixels = CAMERA.project(transform_points(true_pose, points))
    residuals = make_residuals(points, pixels, directions, np.empty((POINT_COUNT, 0)))
    initial_pose = true_pose @ make_pose_from_twist(rng.normal(0, np.repeat((0.005, 0.05), 3)))
    refined_pose = refine_single_view_pose(initial_pose, residuals, damping=np.eye(6), iteration_count=10)
    assert refined_pose == pytest.approx(true_pose, abs=1e-6)


@given(SEEDS)
def test_point_to_plane_equations_match_finite_differences(seed):
    rng = np.random.default_rng(seed)
    pose, points, _ = sample_problem(rng)
    normals = rng.normal(size=(POINT_COUNT, 3))
    biases = rng.normal(size=(POINT_COUNT, 2))
    measured_points = transform_points(pose, points) + rng.normal(0, 1e-4, (POINT_COUNT, 3))

    def compute_distances(twist):
        body_from_camera = invert_pose(make_pose_from_twist(twist) @ pose)
        return np.vecdot(transform_points(body_from_camera, measured_points) - points, normals)

    jacobian = np.column_stack(
        [(compute_distances(step) - compute_distances(-step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    )
    precision = np.linalg.inv(np.eye(POINT_COUNT) + biases @ biases.T)
    expected = jacobian.T @ precision @ np.column_stack([jacobian, compute_distances(np.zeros(6))])
    planes = np.vstack([normals.T, -np.vecdot(normals, points)])
    residuals = PointToPlaneResiduals(measured_points.T, planes, np.ones(POINT_COUNT), biases.T)
    assert residuals.compute_normal_equations(pose) == pytest.approx(expected, rel=1e-4, abs=1e-7)


def test_scale_bias_removes_the_information_on_the_distance():
    pose, points, directions = sample_problem(np.random.default_rng(0))
    pixels = CAMERA.project(transform_points(pose, points))
    residuals = make_residuals(points, pixels, directions, np.empty((POINT_COUNT, 0)))
    along_ray = np.pad(pose[:3, 3], (0, 3))
    before, after = (
        along_ray @ block.compute_normal_equations(pose)[:, :6] @ along_ray
        for block in (residuals, residuals.add_scale_bias(pose, np.zeros(3), 0.1))
    )
    assert before > 1e4
    assert after < 0.02 * before
