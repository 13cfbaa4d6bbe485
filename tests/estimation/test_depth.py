"""The dense method on RGB-D renders, with an oracle instead of its networks."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
import trimesh

from activepose.errors import UserError
from activepose.estimation.dense import verdicts
from activepose.estimation.dense.confidence import DEFAULT_CALIBRATION, ConfidenceCalibration
from activepose.estimation.dense.depth.registration import find_registration_error
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.observation import Observation
from activepose.evaluation.held_out_report import summarize_trials
from activepose.evaluation.held_out_trials import Trial
from activepose.evaluation.mismatched_renders import MismatchRenderer
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import compute_pose_difference, invert_pose, make_pose, make_rotation_from_vector

NOISE_SIGMA = 0.0004


def write_scene(directory, mesh, **part_keys):
    mesh.export(directory / "part.ply")
    viewpoints = {"camera": {"anywhere": {"distance": [0.4, 0.45], "elevation_deg": [40, 55], "off_centre": 0.05}}}
    part = {"mesh": "part.ply", "units": "m", "area": [0.05, 0.05], "finish": "matte", "symmetries": {}}
    scene = {
        "camera": {"mount": "flange", "depth_sensor": {}},
        "parts": {"part": part | {"rest": "stable"} | part_keys},
        "transform_sets": {"views": dict.fromkeys("ab", viewpoints)},
        "clutter": {"count": [0, 0]},
        "relative_to": "camera",
        "acceptance": {"tolerance": 0.008},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return directory / "cell.yaml"


@pytest.fixture(scope="module")
def harness(get_harness, tmp_path_factory):
    """A textureless part with no symmetry."""
    boxes = [
        ((0.09, 0.03, 0.02), (0, 0, 0)),
        ((0.025, 0.05, 0.02), (0.0325, 0.04, 0)),
        ((0.02, 0.03, 0.03), (-0.02, 0, 0.025)),
    ]
    mesh = trimesh.util.concatenate(
        [trimesh.creation.box(size, make_pose(translation=center)) for size, center in boxes]
    )
    return get_harness(write_scene(tmp_path_factory.mktemp("bracket"), mesh))


@pytest.fixture(scope="module")
def view(harness):
    return harness.sample_group(0)[0]


def render_depth(harness, frame):
    depth = harness.predictor._label_pass.labels(frame, True).depth
    return np.where(depth > 0, np.random.default_rng(0).normal(depth, NOISE_SIGMA), 0).astype(np.float32)


def estimate_views(harness, views, depths):
    observations = [
        Observation(harness.predictor.render_image(view.frame), view.observed, depth)
        for view, depth in zip(views, depths, strict=True)
    ]
    return harness.estimator.fuse_views([harness.estimator.predict_view(observation) for observation in observations])


def compute_errors(estimate, view):
    true_pose = invert_pose(view.frame.world_from_camera) @ view.frame.items[0].world_from_mesh
    return compute_pose_difference(estimate.camera_from_part(view.observed), true_pose)


def remove_correspondences(harness, monkeypatch):
    """Keep only the oracle's masks, and make its distance 15% too long."""
    predict_correspondences = harness.predictor.predict_correspondences

    def predict_masks(pyramid, detections):
        return [
            replace(
                prediction,
                center=1.15 * prediction.center,
                fragment_probabilities=np.full_like(prediction.fragment_probabilities, 1 / 64),
                candidate_probabilities=np.full_like(prediction.candidate_probabilities, 1 / 64),
                candidate_points=0 * prediction.candidate_points,
                point_sigmas=np.full_like(prediction.point_sigmas, 0.3),
            )
            for prediction in predict_correspondences(pyramid, detections)
        ]

    monkeypatch.setattr(harness.predictor, "predict_correspondences", predict_masks)


def test_depth_makes_an_imprecise_pose_accepted(harness, view):
    (color_estimate,) = estimate_views(harness, [view], [None])
    (estimate,) = estimate_views(harness, [view], [render_depth(harness, view.frame)])
    assert (color_estimate.verdict, estimate.verdict) == ("imprecise", "accepted")
    assert np.less(compute_errors(estimate, view), (0.001, 0.01)).all()


def test_mask_and_depth_alone_give_the_pose(harness, view, monkeypatch):
    remove_correspondences(harness, monkeypatch)
    estimate = estimate_views(harness, [view], [render_depth(harness, view.frame)])[0]
    assert estimate.accepted
    assert np.less(compute_errors(estimate, view), (0.001, 0.02)).all()


def test_colors_orient_a_box_whose_depth_is_symmetric(get_harness, tmp_path, monkeypatch):
    mesh = trimesh.creation.box((0.09, 0.06, 0.04)).subdivide().subdivide()
    mesh.visual.vertex_colors = np.random.default_rng(0).integers(20, 236, (len(mesh.vertices), 3), np.uint8)
    harness = get_harness(write_scene(tmp_path, mesh, colours="own"))
    remove_correspondences(harness, monkeypatch)
    for view in harness.sample_group(0):
        estimate = estimate_views(harness, [view], [render_depth(harness, view.frame)])[0]
        assert np.less(compute_errors(estimate, view), (0.002, 0.03)).all()


def test_pose_in_space_that_is_seen_to_be_empty_is_rejected(harness, view):
    empty_frame = replace(view.frame, items=view.frame.items[1:])
    assert not any(item.accepted for item in estimate_views(harness, [view], [render_depth(harness, empty_frame)]))


def test_part_without_depth_measurements_is_estimated_from_color(harness, view):
    depth = render_depth(harness, view.frame)
    depth[cv2.dilate(harness.predictor._label_pass.render_mask(view.frame), np.ones((9, 9))) > 0] = 0
    (expected,) = estimate_views(harness, [view], [None])
    (estimate,) = estimate_views(harness, [view], [depth])
    assert estimate.frame_from_part == pytest.approx(expected.frame_from_part)


def test_comparison_separates_occluded_pixels_from_free_space(harness, view):
    (object_model,) = harness.estimator._object_models
    pose = invert_pose(view.frame.world_from_camera) @ view.frame.items[0].world_from_mesh
    mask = harness.predictor._label_pass.render_mask(view.frame) > 0
    middle_column = int(np.median(np.nonzero(mask)[1]))

    def compare_with_offset(offset):
        depth = render_depth(harness, view.frame)
        depth[:, :middle_column] += offset
        observation = Observation(harness.predictor.render_image(view.frame), view.observed, depth)
        (prediction,) = harness.estimator.predict_view(observation).correspondence_predictions
        return object_model.compute_consistency(prediction, pose).depth

    occluded = compare_with_offset(-0.03)
    violated = compare_with_offset(0.03)
    assert (occluded.occluded_fraction, occluded.violation_fraction) == pytest.approx((0.5, 0), abs=0.06)
    assert (violated.occluded_fraction, violated.violation_fraction) == pytest.approx((0, 0.5), abs=0.06)
    assert (occluded.mask_occluders().mask_logits[0][occluded.is_occluded] < 0).all()


@pytest.mark.parametrize("factor", [0.1, 4, 10, 25.4, 1000])
def test_wrong_unit_is_an_error_that_names_the_factor(harness, view, factor):
    with pytest.raises(UserError, match=f"Divide the depth scale by {factor:g},"):
        estimate_views(harness, [view], [factor * render_depth(harness, view.frame)])


@pytest.mark.parametrize("factor", [0.7, 0.9, 1.1, 1.5])
def test_smaller_scale_error_gives_no_accepted_pose(harness, view, factor):
    assert not any(
        item.accepted for item in estimate_views(harness, [view], [factor * render_depth(harness, view.frame)])
    )


def test_false_detection_on_a_distant_background_is_no_error(harness, view):
    wall_depth = np.full(view.observed.camera.size[::-1], 4.2, np.float32)
    assert not any(item.accepted for item in estimate_views(harness, [view], [wall_depth]))


@pytest.mark.parametrize(
    ("scale", "shift", "is_aligned"), [(1, 0, True), (1, 3, True), (1, 20, False), (0.75, 0, False)]
)
def test_misregistered_depth_is_an_error(get_harness, scale, shift, is_aligned):
    harness = get_harness("camera")
    view = harness.sample_group(0)[0]
    camera = view.observed.camera
    transform = np.array([[scale, 0, (1 - scale) * camera.cx + shift], [0, scale, (1 - scale) * camera.cy]])
    depth = cv2.warpAffine(render_depth(harness, view.frame), transform, camera.size, flags=cv2.INTER_NEAREST)
    if is_aligned:
        assert find_registration_error(ImagePyramid(harness.predictor.render_image(view.frame), camera, depth)) is None
    else:
        with pytest.raises(UserError, match="not aligned to the color image"):
            estimate_views(harness, [view], [depth])


@pytest.mark.parametrize("depth_scales", [(1, 1, 1), (1.01, 0.99, 1.01), (None, 1, None), (1.01,)])
def test_model_check_accepts_a_faithful_cell_with_biased_or_missing_depth(get_harness, depth_scales):
    harness = get_harness("camera")
    views = harness.sample_group(0)[: len(depth_scales)]
    depths = [
        scale and scale * render_depth(harness, view.frame) for view, scale in zip(views, depth_scales, strict=True)
    ]
    (estimate,) = estimate_views(harness, views, depths)
    assert (estimate.verdict, estimate.cause) == ("accepted", None)
    assert len(estimate.inlier_views) == len(views)
    assert compute_errors(estimate, views[0])[0] < 0.003


def test_raised_part_is_not_accepted_on_the_table(get_harness):
    harness = get_harness("camera")
    views = []
    for view in harness.sample_group(0):
        part, *others = view.frame.items
        raised_part = replace(part, world_from_mesh=make_pose(translation=(0, 0, 0.01)) @ part.world_from_mesh)
        views.append(replace(view, frame=replace(view.frame, items=(raised_part, *others))))
    estimate = estimate_views(harness, views, [render_depth(harness, view.frame) for view in views])[0]
    assert (estimate.verdict, estimate.cause) == ("inconsistent", "seating")


def test_calibration_without_depth_leaves_the_default_score_with_depth(harness, view):
    (estimate,) = estimate_views(harness, [view], [render_depth(harness, view.frame)])
    weights = {"bias": -9.0, "mask_iou": 5.0, "edge_inlier_fraction": 5.0}
    stored = ConfidenceCalibration(
        support_weights=weights, along_ray_weights=weights, across_ray_weights=weights, rotation_weights=weights
    )
    features = estimate.evidence.features
    assert stored.compute_support_logit(features) == DEFAULT_CALIBRATION.compute_support_logit(features)
    assert stored.compute_covariance(estimate.evidence) == pytest.approx(estimate.covariance)


def test_held_out_groups_alternate_with_and_without_depth(harness):
    with closing(MismatchRenderer(harness.scene, seed=0, absence_probability=0.0)) as renderer:
        depth_view, color_view = (renderer.render_group(index)[0] for index in range(2))
    assert color_view.observation.depth is None
    assert 0.3 < np.median(depth_view.observation.depth) < 0.6
    trials = [Trial(group_index=0, view_count=1, instances=[], outcomes=[], has_depth=flag) for flag in (True, False)]
    report = summarize_trials(trials, ["part"])
    assert [accuracy.has_depth for accuracy in report.accuracies] == [False, True]
    assert "1 RGB-D" in report.table


def test_inexact_near_symmetry_is_fitted_before_it_is_compared(get_harness, tmp_path, monkeypatch):
    """The box fits the depth equally well after a half turn, but not after one that is also 3 mm and 4 degrees off."""
    harness = get_harness(write_scene(tmp_path, trimesh.creation.box((0.09, 0.06, 0.04))))
    remove_correspondences(harness, monkeypatch)
    near_symmetry = make_pose(make_rotation_from_vector((0, 0.11, np.pi)), (0.002, 0, 0.002))
    monkeypatch.setattr(ObjectModel, "select_near_symmetries", lambda *_: near_symmetry[None])
    view = harness.sample_group(0)[0]
    logits = []
    compute_logit = verdicts._compute_alternative_logit

    def record_logits(hypothesis, transform):
        logits.append((hypothesis.logit, compute_logit(hypothesis, transform)))
        return logits[-1][1]

    monkeypatch.setattr(verdicts, "_compute_alternative_logit", record_logits)
    monkeypatch.setattr(verdicts, "_is_ambiguous", partial(ignore_competitors, verdicts._is_ambiguous))
    estimate = estimate_views(harness, [view], [render_depth(harness, view.frame)])[0]
    assert estimate.verdict == "ambiguous"
    assert logits[0][1] == pytest.approx(logits[0][0], abs=1)


def ignore_competitors(is_ambiguous, instance, config):
    hypothesis = replace(instance.hypothesis, is_contested=False)
    return is_ambiguous(replace(instance, hypothesis=hypothesis, competitors=()), config)
