"""The dense method on real renders, with an oracle instead of its networks."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from activepose.errors import UserError
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.dense.contour_correction import ContourCorrection, fit_contour_correction
from activepose.estimation.dense.estimator import MAX_FUSED_VIEWS, DenseEstimator
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.evaluation.metrics import ANGLE_COLUMN, POSITION_COLUMN, PoseErrorMetrics
from activepose.geometry.poses import invert_pose, look_at, make_pose, make_pose_from_twist
from activepose.scenes.loading import BUILTIN_SCENES, TEMPLATE_SCENES, load_scene
from activepose.scenes.schema import Acceptance


def compute_errors(harness, views, estimates):
    """For each true instance, return the errors of the nearest accepted estimate in the first view's reference."""
    scene = harness.scene
    view = views[0]
    world_poses = {item.mesh: item.world_from_mesh for item in view.frame.items}
    world_poses["camera"] = view.frame.world_from_camera
    estimated_poses = [estimate.reference_from_part(view.observed) for estimate in estimates if estimate.accepted]
    errors = []
    for item in view.frame.items:
        if item.mesh in scene.parts:
            true_pose = invert_pose(world_poses[scene.spec.relative_to]) @ item.world_from_mesh
            metrics = PoseErrorMetrics(scene.parts[item.mesh])
            candidates = [metrics.compute_pose_error(pose, true_pose) for pose in estimated_poses]
            errors.append(min(candidates, key=lambda error: error[POSITION_COLUMN]))
    return np.array(errors)


def write_tabletop_scene(directory, mesh, **part_options):
    """Write a scene with four views of one part and no clutter, and return its path."""
    mesh.export(directory / "part.stl")
    viewpoints = {"camera": {"anywhere": {"distance": [0.35, 0.5], "elevation_deg": [35, 80], "off_centre": 0.05}}}
    scene = {
        "camera": {"mount": "flange"},
        "parts": {"part": {"mesh": "part.stl", "units": "m", "area": [0.05, 0.05], "finish": "matte", **part_options}},
        "transform_sets": {"views": dict.fromkeys("abcd", viewpoints)},
        "clutter": {"count": [0, 0]},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return directory / "cell.yaml"


def replace_observed(view, **changes):
    return replace(view, observed=replace(view.observed, **changes))


def replace_frame(view, **changes):
    return replace(view, frame=replace(view.frame, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("scene_name", TEMPLATE_SCENES)
def test_all_instances_of_each_template_scene_are_estimated_within_a_millimeter(get_harness, scene_name):
    harness = get_harness(scene_name)
    errors_by_group = []
    for group_index in range(4):
        views = harness.sample_group(group_index)
        estimates = harness.estimate_all(views)
        errors_by_group.append(compute_errors(harness, views, estimates))
        assert len(estimates) == len(errors_by_group[-1])
    errors = np.concatenate(errors_by_group)
    assert errors[:, POSITION_COLUMN].mean() < 1
    assert errors[:, ANGLE_COLUMN].mean() < 0.01
    assert len(errors) > 4 or scene_name != "tabletop"


def test_nominal_camera_pose_is_corrected(get_harness):
    harness = get_harness("reference")
    views = harness.sample_group(0)
    (estimate,) = harness.estimate_all(views)
    true_position = views[0].frame.world_from_camera[:3, 3]
    reported_position = views[0].observed.world_from_camera[:3, 3]
    corrected_position = estimate.corrections.get_world_pose(views[0].observed, "camera")[:3, 3]
    assert np.linalg.norm(reported_position - true_position) > 0.008
    assert np.linalg.norm(corrected_position - true_position) < 0.002


@pytest.mark.parametrize(
    ("scene_name", "free_indices"), [("camera", [0, 1, 5]), ("gripper", [0, 4]), ("tabletop", list(range(6)))]
)
def test_only_exact_seating_gives_zero_variance_off_the_constraint(get_harness, scene_name, free_indices):
    harness = get_harness(scene_name)
    views = harness.sample_group(1)
    assert np.linalg.eigvalsh(harness.estimate_all(views)[0].covariance)[0] > 1e-9
    views = [replace_observed(view, acceptance=Acceptance(seating=0, part_size=0)) for view in views]
    covariance = harness.estimate_all(views)[0].covariance
    assert np.flatnonzero(np.diag(covariance) > 1e-9).tolist() == free_indices


def test_covariance_includes_the_mount_uncertainty(get_harness):
    harness = get_harness("tabletop")

    def compute_position_variance(mount_sigma):
        view = replace_observed(harness.sample_group(1)[0], mount_sigma=(mount_sigma, 0.0))
        return np.trace(harness.estimate_all([view])[0].covariance[:3, :3])

    assert compute_position_variance(0.005) - compute_position_variance(0.003) == pytest.approx(3 * 0.004**2, rel=0.05)


@pytest.mark.parametrize("outlier_index", [0, 2])
@pytest.mark.parametrize("corruption", ["wrong_pose", "wrong_image", "missing_objects"])
def test_outlier_view_leaves_the_pose_and_is_inconsistent_if_it_shows_the_part(get_harness, corruption, outlier_index):
    harness = get_harness("camera")
    valid_views = harness.sample_group(1)
    view = valid_views[outlier_index]
    if corruption == "wrong_pose":
        pose_error = make_pose_from_twist(np.array([0.012, 0.01, 0, 0, 0, 0]))
        outlier = replace_observed(view, world_from_camera=view.observed.world_from_camera @ pose_error)
    elif corruption == "wrong_image":
        outlier = replace(view, frame=harness.sample_group(2)[outlier_index].frame)
    else:
        outlier = replace_frame(view, items=view.frame.items[2:])
    views = list(valid_views)
    views[outlier_index] = outlier
    best_estimate = harness.estimate_all(views)[0]
    assert best_estimate.verdict == ("accepted" if corruption == "missing_objects" else "inconsistent")
    errors = compute_errors(harness, valid_views[1:], [replace(best_estimate, verdict="accepted")])
    assert errors[0, POSITION_COLUMN] < 1.5


def test_view_without_a_detection_contributes_to_the_fit(get_harness, monkeypatch):
    harness = get_harness("tabletop")
    views = harness.sample_group(3)
    single_view_estimate = harness.estimate_all(views[:1])[0]
    monkeypatch.setattr(harness.predictor, "undetected_frames", {view.frame for view in views[1:]})
    assert np.trace(harness.estimate_all(views)[0].covariance) < np.trace(single_view_estimate.covariance) / 2


def test_absent_part_gives_no_estimate(get_harness):
    harness = get_harness("reference")
    views = [replace_frame(view, items=view.frame.items[1:]) for view in harness.sample_group(0)]
    assert harness.estimate_all(views) == []
    assert harness.estimate_all([]) == []


def test_fusion_is_deterministic_across_threads_and_earlier_subsets(get_harness):
    harness = get_harness("camera")
    predictions = harness.predict_views(harness.sample_group(1))
    expected_pose = harness.estimator.fuse_views(predictions)[0].frame_from_part
    harness.estimator.fuse_views(predictions[1:])
    with ThreadPoolExecutor(2) as pool:
        for estimates in pool.map(harness.estimator.fuse_views, [predictions] * 2):
            assert np.array_equal(estimates[0].frame_from_part, expected_pose)


def test_too_many_views_are_rejected(get_harness):
    harness = get_harness("camera")
    predictions = harness.predict_views(harness.sample_group(1)[:1])
    with pytest.raises(UserError, match="At most 128 views can be fused, got 129"):
        harness.estimator.fuse_views(predictions * (MAX_FUSED_VIEWS + 1))


def test_fallback_search_finds_a_part_detected_only_in_the_upscaled_image(get_harness, monkeypatch):
    harness = get_harness("camera")
    views = harness.sample_group(1)
    detect_objects = harness.predictor.detect_objects

    def detect_only_upscaled(pyramid, upscale_factor=1.0):
        return detect_objects(pyramid) if upscale_factor > 1 else []

    monkeypatch.setattr(harness.predictor, "detect_objects", detect_only_upscaled)
    assert compute_errors(harness, views, harness.estimate_all(views))[0, POSITION_COLUMN] < 1.5


def test_unreported_reference_frame_is_rejected_unless_relative_to_replaces_it(get_harness):
    harness = get_harness("camera")
    views = [
        replace_observed(view, world_from_frame={"peg": view.observed.get_world_pose("peg")})
        for view in harness.sample_group(1)
    ]
    predictions = harness.predict_views(views)
    with pytest.raises(UserError, match=r'relative to cylinder, but the image "front" has no reported pose'):
        harness.estimator.fuse_views(predictions)
    (estimate,) = harness.estimator.fuse_views(predictions, relative_to="table")
    (true_pose,) = (item.world_from_mesh for item in views[0].frame.items if item.mesh == "peg")
    assert estimate.reference_from_part(views[0].observed)[:3, 3] == pytest.approx(true_pose[:3, 3], abs=0.005)


def test_unknown_frame_has_no_pose_unless_no_frame_is_reported():
    observed = load_scene("reference").observed("near_left")
    with pytest.raises(KeyError):
        observed.get_world_pose("cilinder")
    assert np.array_equal(replace(observed, world_from_frame={}).get_world_pose("peg"), np.eye(4))


def test_acceptance_threshold_is_configurable(get_harness):
    harness = get_harness("camera")
    predictions = harness.predict_views(harness.sample_group(1))
    config = DenseEstimatorConfig(verdicts=VerdictConfig(min_accepted_logit=1000.0))
    strict_estimator = DenseEstimator(harness.config, harness.scene, harness.predictor, {}, config=config)
    assert [estimate.verdict for estimate in harness.estimator.fuse_views(predictions)] == ["accepted"]
    assert [estimate.verdict for estimate in strict_estimator.fuse_views(predictions)] == ["unsupported"]


@pytest.mark.slow
def test_second_pass_keeps_the_accuracy_and_applies_its_penalty(get_harness):
    harness = get_harness("camera")
    views = harness.sample_group(1)
    verdicts = VerdictConfig(second_pass_logit_range=(-np.inf, np.inf))
    predictions = harness.predict_views(views)

    def fuse_views(verdict_config):
        config = DenseEstimatorConfig(verdicts=verdict_config)
        estimator = DenseEstimator(harness.config, harness.scene, harness.predictor, {}, config=config)
        return estimator.fuse_views(predictions)

    assert compute_errors(harness, views, fuse_views(verdicts))[0, POSITION_COLUMN] < 1.5
    calibration = verdicts.calibration.model_copy(update={"support_weights": {"second_pass": -1000.0}})
    assert fuse_views(replace(verdicts, calibration=calibration))[0].verdict == "unsupported"


def test_custom_refiner_determines_the_reported_pose(get_harness):
    expected_pose = make_pose(translation=(0.01, 0.02, 0.03))

    class ConstantRefiner:
        def refine_hypothesis(self, hypothesis):
            return replace(hypothesis, solution=replace(hypothesis.solution, frame_from_body=expected_pose))

        refine_second_pass = refine_hypothesis

    harness = get_harness("tabletop")
    estimator = DenseEstimator(harness.config, harness.scene, harness.predictor, {}, refiner=ConstantRefiner())
    estimates = estimator.fuse_views(harness.predict_views(harness.sample_group(1)[:1]))
    assert np.array_equal(estimates[0].frame_from_part, expected_pose)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [
        trimesh.creation.box((0.06, 0.04, 0.02)),
        trimesh.creation.cylinder(0.025, 0.02, sections=6),
        trimesh.creation.cone(0.025, 0.05, sections=48),
        trimesh.creation.cylinder(0.012, 0.06, sections=48),
        trimesh.creation.icosphere(3, 0.025),
    ],
    ids=["box", "hexagon", "cone", "rod", "sphere"],
)
def test_symmetric_part_is_accepted_at_an_equivalent_pose(get_harness, mesh, tmp_path):
    harness = get_harness(write_tabletop_scene(tmp_path, mesh))
    for group_index in range(2):
        views = harness.sample_group(group_index)
        (estimate,) = harness.estimate_all(views)
        (errors,) = compute_errors(harness, views, [estimate])
        assert errors[POSITION_COLUMN] < 1
        assert errors[ANGLE_COLUMN] < 0.02
        unobservable_count = (np.linalg.eigvalsh(estimate.covariance) > 0.5).sum()
        assert unobservable_count == len(harness.scene.parts["part"].symmetries.continuous)


@pytest.mark.slow
def test_grasped_part_with_its_axis_off_the_bounding_box_center_is_estimated(get_harness, tmp_path):
    plate = trimesh.creation.cylinder(0.04, 0.01, sections=3)
    plate.apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, (1, 0, 0))).export(tmp_path / "plate.stl")
    scene_text = BUILTIN_SCENES["gripper"].read_text().replace("builtin:peg", "plate.stl\n    units: m")
    (tmp_path / "cell.yaml").write_text(scene_text)
    harness = get_harness(tmp_path / "cell.yaml")
    for group_index in range(3):
        views = harness.sample_group(group_index)
        assert compute_errors(harness, views, harness.estimate_all(views))[0, POSITION_COLUMN] < 1


def make_channel_with_pocket():
    """Return a channel with a 180 degree symmetry, except for a pocket in the outside of one wall."""
    voxels = np.ones((12, 8, 6), bool)
    voxels[:, 2:6, 1:] = False
    voxels[5:7, 0, 2:4] = False
    mesh = trimesh.voxel.ops.multibox(0.005 * (np.argwhere(voxels) - (5.5, 3.5, -0.5)), 0.005)
    # Remove the interior faces: where two cubes touch, four triangles share one square.
    square_keys = (mesh.triangles.min(axis=1) + mesh.triangles.max(axis=1)).round(6) + 0.0
    _, square_indices, triangle_counts = np.unique(square_keys, axis=0, return_inverse=True, return_counts=True)
    mesh.update_faces(triangle_counts[square_indices] == 2)
    return mesh


@pytest.mark.slow
def test_near_symmetric_part_is_ambiguous_until_a_view_shows_the_asymmetry(get_harness, tmp_path):
    harness = get_harness(write_tabletop_scene(tmp_path, make_channel_with_pocket(), rest="upright"))
    template = harness.sample_group(0)[0]
    items = (replace(template.frame.items[0], world_from_mesh=make_pose()), *template.frame.items[1:])

    def make_view(camera_position):
        pose = look_at(camera_position, (0, 0, 0))
        return replace_observed(replace_frame(template, world_from_camera=pose, items=items), world_from_camera=pose)

    views = [make_view(position) for position in ((0.3, 0, 0.25), (-0.3, 0, 0.2), (0.05, 0, 0.4))]
    assert [estimate.verdict for estimate in harness.estimate_all(views)] == ["ambiguous"]
    views.append(make_view((0, -0.35, 0.15)))
    assert compute_errors(harness, views, harness.estimate_all(views))[0, ANGLE_COLUMN] < 0.02


def make_asymmetric_mesh(dilation):
    mesh = trimesh.creation.icosphere(3, 0.035)
    x, y, z = mesh.vertices.T / 0.035
    mesh.vertices *= np.column_stack([1.5 + 0.3 * y, 1 + 0.3 * x * z, 0.7 + 0.2 * x])
    mesh.vertices += dilation * mesh.vertex_normals
    return mesh


@pytest.mark.slow
def test_contour_correction_reduces_the_depth_bias_of_an_oversized_part(get_harness, tmp_path):
    harness = get_harness(write_tabletop_scene(tmp_path, make_asymmetric_mesh(dilation=0.0006)))
    nominal_scene = load_scene(write_tabletop_scene(tmp_path, make_asymmetric_mesh(dilation=0)))
    uncorrected = DenseEstimator(harness.config, nominal_scene, harness.predictor, {})
    residuals_by_group = []
    for group_index in range(4):
        predictions = harness.predict_views(harness.sample_group(group_index))
        for estimate in uncorrected.fuse_views(predictions):
            if estimate.accepted:
                residuals_by_group.append(uncorrected.measure_contour_residuals(predictions, estimate))
    correction = fit_contour_correction(residuals_by_group, harness.config.bodies[0])
    stored_correction = ContourCorrection.model_validate_json(correction.model_dump_json())
    corrected = DenseEstimator(harness.config, nominal_scene, harness.predictor, {"part": stored_correction})

    depth_errors = []
    for view in [*harness.sample_group(4), *harness.sample_group(5)]:
        (item,) = (item for item in view.frame.items if item.mesh == "part")
        true_depth = (invert_pose(view.frame.world_from_camera) @ item.world_from_mesh)[2, 3]
        predictions = harness.predict_views([view])
        estimates = [estimator.fuse_views(predictions)[0] for estimator in (uncorrected, corrected)]
        depth_errors.append([estimate.camera_from_part(view.observed)[2, 3] - true_depth for estimate in estimates])
    uncorrected_bias, corrected_bias = np.median(depth_errors, axis=0)
    assert uncorrected_bias < -0.004
    # Some bias remains, because the oracle's masks show the oversized part.
    assert abs(corrected_bias) < 0.5 * abs(uncorrected_bias)
