"""The dense method in cells that differ from their scene, on real renders with an oracle instead of its networks."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from activepose.errors import UserError
from activepose.estimation.dense.body_measurements import BodyMeasurements
from activepose.estimation.dense.cell_model import check_cell_model
from activepose.estimation.dense.configs.model_check import ModelCheckConfig
from activepose.estimation.observation import Observation
from activepose.geometry.poses import (
    invert_pose,
    make_pose,
    make_pose_from_twist,
    make_rotation_from_vector,
    transform_points,
)
from activepose.geometry.symmetry.symmetries import Symmetries
from activepose.optimization.pose_measurement import PoseMeasurement
from activepose.optimization.pose_solver import ExtrinsicErrorModel, ExtrinsicPrior, PoseSolution
from activepose.scenes.fields import Noise
from activepose.scenes.loading import load_scene
from activepose.scenes.schema import Acceptance

GROUP_INDEX = 0  # Of the scene `camera`. All three views show the part and the fixture.


def replace_observed(views, **changes):
    return [replace(view, observed=replace(view.observed, **changes)) for view in views]


def translate_item(view, translation, item_index=0, scale=1.0):
    items = list(view.frame.items)
    pose = make_pose(translation=translation) @ items[item_index].world_from_mesh
    items[item_index] = replace(items[item_index], world_from_mesh=pose, scale=(scale,) * 3)
    return replace(view, frame=replace(view.frame, items=tuple(items)))


def rotate_hand_eye(view, angle_deg):
    error = make_pose_from_twist(np.radians([0, 0, 0, 0.6 * angle_deg, 0.8 * angle_deg, 0]))
    return replace_observed([view], world_from_camera=view.observed.world_from_camera @ error)[0]


def compute_position_error(harness, view, estimate):
    """Return the (3,) error of the part's center in the world frame."""
    center = np.array(harness.config.bodies[0].centre)
    true_center = transform_points(view.frame.items[0].world_from_mesh, center)
    return transform_points(estimate.world_from_part(view.observed), center) - true_center


@pytest.fixture
def harness(get_harness):
    return get_harness("camera")


@pytest.fixture
def views(harness):
    return harness.sample_group(GROUP_INDEX)


def test_faithful_cell_is_accepted_with_a_small_covariance(harness, views):
    (estimate,) = harness.estimate_all(views)
    assert (estimate.verdict, estimate.cause) == ("accepted", None)
    assert np.sqrt(np.linalg.eigvalsh(estimate.covariance[:3, :3])) == pytest.approx([0.001] * 3, abs=0.0008)


@pytest.mark.parametrize(
    ("modify_views", "expected_cause"),
    [
        (lambda views: [translate_item(view, (0, 0, 0.01)) for view in views], "seating"),
        (lambda views: [rotate_hand_eye(view, 2) for view in views], "hand_eye"),
        (lambda views: [*views[:2], translate_item(views[2], (0.06, 0, 0))], "motion"),
        (lambda views: [*views[:2], translate_item(views[2], (0, 0.012, 0))], "motion"),
        (lambda views: [translate_item(views[0], (0.06, 0, 0)), views[1]], "motion"),
        (lambda views: [translate_item(view, (0.012, 0, 0), item_index=1) for view in views], "fixture"),
        (lambda views: [translate_item(view, (0, 0, 0.001), scale=1.1) for view in views], "part_size"),
    ],
    ids=["spacer", "hand_eye", "moved_60_mm", "moved_12_mm", "two_views_disagree", "misplaced_fixture", "larger"],
)
def test_mismatch_is_inconsistent_and_names_its_cause(harness, views, modify_views, expected_cause):
    estimates = harness.estimate_all(modify_views(views))
    assert not any(estimate.accepted for estimate in estimates)
    assert expected_cause in [estimate.cause for estimate in estimates if estimate.verdict == "inconsistent"]


@pytest.mark.parametrize("height", [0.003, 0.006])
def test_covariance_of_one_view_covers_a_spacer_that_it_cannot_detect(harness, views, height):
    view = translate_item(views[1], (0, 0, height))
    (estimate,) = harness.estimate_all([view])
    error = compute_position_error(harness, view, estimate)
    assert np.linalg.norm(error) > height
    assert error @ np.linalg.solve(estimate.covariance[:3, :3], error) < 4**2


def test_poor_calibration_is_imprecise(get_harness):
    harness = get_harness("tabletop")
    views = replace_observed(harness.sample_group(1)[:1], mount_sigma=(0.231, 0.0))
    assert {estimate.verdict for estimate in harness.estimate_all(views)} == {"imprecise"}


def test_cell_overrides_the_tolerance(harness, views):
    (estimate,) = harness.estimate_all(views)
    max_sigma = np.sqrt(np.linalg.eigvalsh(estimate.covariance[:3, :3])[-1])
    for factor, expected_verdict in ((2.1, "accepted"), (1.9, "imprecise")):
        strict_views = replace_observed(views, acceptance=Acceptance(tolerance=factor * max_sigma))
        assert harness.estimate_all(strict_views)[0].verdict == expected_verdict


def test_covariance_includes_the_intrinsics_and_an_unstated_hand_eye(get_harness):
    harness = get_harness("tabletop")
    views = replace_observed(harness.sample_group(1)[:1], mount_sigma=(0.0, 0.0))
    exact = Acceptance(focal_length=0, part_size=0, hand_eye=Noise())

    def estimate_with(**changes):
        return harness.estimate_all(replace_observed(views, acceptance=exact.model_copy(update=changes)))[0]

    def compute_added_variance(**changes):
        return np.trace(estimate_with(**changes).covariance[:3, :3] - estimate_with().covariance[:3, :3])

    depth = transform_points(estimate_with().camera_from_part(views[0].observed), harness.config.bodies[0].centre)[2]
    assert compute_added_variance(focal_length=0.01) == pytest.approx((0.01 * depth) ** 2, rel=0.05)
    assert compute_added_variance(hand_eye=Noise(position=0.004)) == pytest.approx(0.004**2, rel=0.05)


@pytest.mark.parametrize(
    ("focal_factor", "expected_cause"), [(1.0, None), (1.1, "focal_length"), (0.9, "focal_length")]
)
def test_wrong_focal_length_is_named_from_independent_pnp_poses(focal_factor, expected_cause):
    scene = load_scene("camera")
    views = [scene.observed(name) for name in scene.commanded_poses]
    world_from_part = make_pose(translation=(0.12, -0.08, 0.01))
    points = np.random.default_rng(0).uniform(-0.03, 0.03, (30, 3))
    reported_K = replace(scene.camera, fx=focal_factor * scene.camera.fx, fy=focal_factor * scene.camera.fy).K
    measurements = {}
    for index, view in enumerate(views):
        pixels = scene.camera.project(transform_points(invert_pose(view.world_from_camera) @ world_from_part, points))
        _, rotation_vector, translation = cv2.solvePnP(points, pixels, reported_K, None)
        pose = make_pose(make_rotation_from_vector(rotation_vector.ravel()), translation.ravel())
        measurements[index] = PoseMeasurement(camera_from_body=pose, covariance=1e-7 * np.eye(6))
    prior = ExtrinsicPrior.from_error_model(ExtrinsicErrorModel(views, {"camera": "camera"}))
    solution = PoseSolution(
        prior=prior,
        object_name="peg",
        center=np.zeros(3),
        diameter=0.08,
        twist_basis=np.eye(6)[:, [0, 1, 5]],
        frame_from_body=world_from_part,
        extrinsic_errors=prior.mean,
    )
    part = BodyMeasurements(solution=solution, symmetries=Symmetries(), by_view=measurements)
    assert check_cell_model(part, [], Acceptance(), ModelCheckConfig()).cause == expected_cause


def test_surplus_instance_that_misses_the_image_edges_is_unsupported(harness, views):
    """The oracle reports a second part that the images do not show, as a network does for a distractor."""
    predictions = []
    for view in views:
        part_item = view.frame.items[0]
        distractor = replace(translate_item(view, (-0.07, 0.05, 0)).frame.items[0], instance=3)
        labeled_frame = replace(view.frame, items=(distractor, part_item, *view.frame.items[1:]))
        image = harness.predictor.render_image(view.frame, labeled_frame)
        predictions.append(harness.estimator.predict_view(Observation(image, view.observed)))
    part, distractor = harness.estimator.fuse_views(predictions)
    assert (part.verdict, distractor.verdict) == ("accepted", "unsupported")
    assert np.linalg.norm(compute_position_error(harness, views[0], part)) < 0.001


def test_without_cell_poses_two_agreeing_views_outvote_a_wrong_one(harness, views):
    # The translation leaves both epipolar planes. Within one, that pair of views would agree on another pose.
    moved_views = replace_observed([*views[:2], translate_item(views[2], (0, 0, 0.06))], world_from_frame={})
    best_estimate = harness.estimate_all(moved_views)[0]
    assert (best_estimate.verdict, sorted(best_estimate.inlier_views)) == ("accepted", [0, 1])


def test_tolerance_in_millimeters_is_rejected(load_single_instance_scene):
    with pytest.raises(UserError, match=r"acceptance.*3 mm is 0\.003"):
        load_single_instance_scene("camera", ("relative_to:", "acceptance: {tolerance: 3}\nrelative_to:"))


@pytest.mark.parametrize("distance", [0.03, 0.05])
def test_moved_part_is_inconsistent_even_if_the_detector_misses_it(harness, views, monkeypatch, distance):
    moved_view = translate_item(views[2], (distance, 0, 0))
    monkeypatch.setattr(harness.predictor, "undetected_frames", {moved_view.frame})
    best_estimate = harness.estimate_all([*views[:2], moved_view])[0]
    assert (best_estimate.verdict, best_estimate.cause) == ("inconsistent", "motion")
