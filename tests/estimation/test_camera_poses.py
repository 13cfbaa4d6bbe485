"""The dense method with noisy camera poses, on real renders with an oracle instead of its networks."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from activepose.dataset.bop.reader import CAMERA_POSE_NOISE
from activepose.estimation.dense.configs.adjustment import AdjustmentConfig
from activepose.estimation.dense.extrinsic_priors import create_extrinsic_prior
from activepose.geometry.poses import invert_pose, make_pose_from_twist, transform_points

BOP_FIELDS = {"world_from_frame": {}, "mount_sigma": (0.0, 0.0), "move_sigma": CAMERA_POSE_NOISE.sigma}
MIN_DISTANCE = 0.5
TABLE_PLANE = np.array([0.0, 0.0, 1.0, 0.0])
MOUNT_ERROR = np.array([0.02, -0.005, 0.0, 0.0, 0.01, 0.0])  # As for the poses of an adjacent depth sensor.


@pytest.fixture(scope="module")
def harness(get_harness, tmp_path_factory):
    """Four views of three different boxes, with exact camera poses."""
    directory = tmp_path_factory.mktemp("boxes")
    parts = {}
    for index, extents in enumerate([(0.08, 0.05, 0.03), (0.07, 0.03, 0.05), (0.04, 0.06, 0.025)]):
        trimesh.creation.box(extents).export(directory / f"box{index}.stl")
        parts[f"box{index}"] = {"mesh": f"box{index}.stl", "units": "m", "area": [0.22, 0.22], "rest": "stable"}
    viewpoints = {
        "camera": {"anywhere": {"distance": [MIN_DISTANCE, 0.6], "elevation_deg": [40, 80], "off_centre": 0.02}}
    }
    scene = {
        "camera": {"mount": "flange"},
        "parts": parts,
        "relative_to": "camera",
        "transform_sets": {"views": dict.fromkeys("abcd", viewpoints)},
        "clutter": {"count": [0, 0]},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return get_harness(directory / "cell.yaml")


def report_camera_poses(views, twists, **fields):
    reported_views = []
    for view, twist in zip(views, np.broadcast_to(twists, (len(views), 6)), strict=True):
        world_from_camera = view.frame.world_from_camera @ make_pose_from_twist(twist)
        observed = replace(view.observed, world_from_camera=world_from_camera, **fields)
        reported_views.append(replace(view, observed=observed))
    return reported_views


def sample_move_errors(position_sigma, angle_sigma):
    return np.random.default_rng(0).normal(0, np.repeat((position_sigma, angle_sigma), 3), (4, 6))


def compute_center_error(harness, view, estimate):
    """Return the (3,) error of the part's center in the camera frame, in meters."""
    (item,) = (item for item in view.frame.items if item.mesh == estimate.part)
    (center,) = (np.array(body.centre) for body in harness.config.bodies if body.name == estimate.part)
    true_pose = invert_pose(view.frame.world_from_camera) @ item.world_from_mesh
    return transform_points(estimate.camera_from_part(view.observed), center) - transform_points(true_pose, center)


def remove_part(view, part_name):
    items = tuple(item for item in view.frame.items if item.mesh != part_name)
    return replace(view, frame=replace(view.frame, items=items))


@pytest.mark.parametrize("twists", [MOUNT_ERROR, sample_move_errors(0.006, 0.01)], ids=["mount", "moves"])
def test_unstated_camera_noise_is_corrected_and_accepted(harness, twists):
    views = report_camera_poses(harness.sample_group(0), twists, **BOP_FIELDS)
    estimates = harness.estimate_all(views)
    assert [(estimate.verdict, len(estimate.inlier_views)) for estimate in estimates] == [("accepted", 4)] * 3
    errors = np.array([compute_center_error(harness, view, estimate) for view in views for estimate in estimates])
    assert np.abs(errors[:, :2]).mean() < 0.001
    # Noisy cameras fix the scale of the scene no better than the sizes of the parts do.
    assert np.abs(errors[:, 2]).mean() < AdjustmentConfig().min_part_size_sigma * MIN_DISTANCE


@pytest.mark.parametrize("fields", [BOP_FIELDS, {"move_sigma": (0.004, 0.008)}], ids=["estimated", "stated"])
def test_other_instances_correct_a_view_that_does_not_show_the_part(harness, fields):
    views = report_camera_poses(harness.sample_group(0), sample_move_errors(0.004, 0.008), **fields)
    estimates = harness.estimate_all([*views[:3], remove_part(views[3], "box0")])
    estimate = next(estimate for estimate in estimates if estimate.part == "box0")
    assert sorted(estimate.inlier_views) == [0, 1, 2]
    assert np.linalg.norm(compute_center_error(harness, views[3], estimate)[:2]) < 0.002


def test_mount_error_is_inconsistent_if_the_calibration_is_stated(harness):
    views = report_camera_poses(harness.sample_group(0), MOUNT_ERROR, mount_sigma=(0.001, 0.003))
    assert not any(estimate.accepted for estimate in harness.estimate_all(views))


@pytest.mark.parametrize(
    ("fields", "view_count", "is_estimated"),
    [
        (BOP_FIELDS, 2, True),
        (BOP_FIELDS, 1, False),
        (BOP_FIELDS | {"mount_sigma": (0.002, 0.005)}, 2, False),
        (BOP_FIELDS | {"move_sigma": (0.0, 0.0)}, 2, False),
        ({"move_sigma": CAMERA_POSE_NOISE.sigma}, 2, False),
    ],
    ids=["bop", "one_view", "calibrated_camera", "exact_poses", "cell"],
)
def test_noise_is_estimated_only_if_nothing_states_it(harness, fields, view_count, is_estimated):
    views = [replace(view.observed, **fields) for view in harness.sample_group(0)[:view_count]]
    assert create_extrinsic_prior(harness.scene, views, AdjustmentConfig()).is_noise_estimated == is_estimated


def estimate_scaled_part(harness, support_plane, height=0.0):
    """Return the error in one view, and the estimate, of a part that is 3% larger than its mesh."""
    (view,) = report_camera_poses(harness.sample_group(0)[:1], np.zeros(6), **BOP_FIELDS, support_plane=support_plane)
    (item,) = (item for item in view.frame.items if item.mesh == "box0")
    pose = item.world_from_mesh.copy()
    pose[2, 3] = 1.03 * pose[2, 3] + height
    view = replace(view, frame=replace(view.frame, items=(replace(item, world_from_mesh=pose, scale=(1.03,) * 3),)))
    (estimate,) = harness.estimate_all([view])
    return np.linalg.norm(compute_center_error(harness, view, estimate)), estimate


def test_support_plane_supplies_the_distance_of_one_view(harness):
    free_error, _ = estimate_scaled_part(harness, None)
    error, estimate = estimate_scaled_part(harness, TABLE_PLANE)
    assert free_error > 0.012
    assert error < free_error / 2
    assert estimate.accepted
    assert error < 2 * np.sqrt(np.linalg.eigvalsh(estimate.covariance[:3, :3])[-1])


def test_support_plane_does_not_move_a_stacked_part(harness):
    free_error, _ = estimate_scaled_part(harness, None, height=0.04)
    error, _ = estimate_scaled_part(harness, TABLE_PLANE, height=0.04)
    assert error == pytest.approx(free_error, abs=0.001)
