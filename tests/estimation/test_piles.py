"""The dense method in a pile, on real renders with an oracle instead of its networks."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh

from activepose.estimation.dense.inference import DenseInference
from activepose.estimation.observation import Observation
from activepose.evaluation.metrics import ANGLE_COLUMN, POSITION_COLUMN, PoseErrorMetrics
from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import invert_pose, make_pose

INSTANCE_COUNT = 12


@pytest.fixture(scope="module")
def harness(get_harness, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pile")
    trimesh.creation.box((0.05, 0.032, 0.018)).export(directory / "box.stl")
    viewpoints = {"camera": {"anywhere": {"distance": [0.4, 0.45], "elevation_deg": [65, 85], "off_centre": 0.02}}}
    scene = {
        "camera": {"mount": "flange"},
        "container": {"mesh": "builtin:tote", "size": [0.15, 0.12, 0.06]},
        "parts": {"box": {"mesh": "box.stl", "units": "m", "rest": "stable", "count": [INSTANCE_COUNT] * 2}},
        "physics": {},
        "transform_sets": {"views": dict.fromkeys("abc", viewpoints)},
        "clutter": {"count": [0, 0]},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return get_harness(directory / "cell.yaml")


def check_pile_estimates(harness, view, estimates):
    """Assert that each accepted pose is a distinct instance, and that the top layer of `view` is accepted."""
    metrics = PoseErrorMetrics(harness.scene.parts["box"])
    camera_from_world = invert_pose(view.frame.world_from_camera)
    true_poses = {item.instance: camera_from_world @ item.world_from_mesh for item in view.frame.items if item.instance}
    accepted_instances = []
    for pose in (estimate.camera_from_part(view.observed) for estimate in estimates if estimate.accepted):
        errors = {instance: metrics.compute_pose_error(pose, true_pose) for instance, true_pose in true_poses.items()}
        instance = min(errors, key=lambda instance: errors[instance][POSITION_COLUMN])
        assert errors[instance][POSITION_COLUMN] < 3
        assert errors[instance][ANGLE_COLUMN] < 0.1
        accepted_instances.append(instance)
    assert len(set(accepted_instances)) == len(accepted_instances)
    coverage = harness.predictor._label_pass.labels(view.frame).coverage
    top_instances = {instance for instance in true_poses if coverage[instance].visible_fraction > 0.8}
    assert len(top_instances) > 3
    assert top_instances <= set(accepted_instances)


def test_touching_instances_are_matched_across_views(harness):
    views = harness.sample_group(0)
    check_pile_estimates(harness, views[0], harness.estimate_all(views))


def test_pose_that_a_third_view_does_not_confirm_is_ambiguous_and_no_moved_part(harness):
    first, second, last = harness.sample_group(0)
    hidden = next(item for item in first.frame.items if item.instance)
    # Only the last view shows `unmatched`, 10 cm from `hidden`, and only the others show `hidden`.
    unmatched = replace(hidden, world_from_mesh=make_pose(translation=(0.1, 0, 0)) @ hidden.world_from_mesh)
    views = [
        replace(view, frame=replace(view.frame, items=(item,)))
        for view, item in ((first, hidden), (second, hidden), (last, unmatched))
    ]
    (estimate,) = (estimate for estimate in harness.estimate_all(views) if len(estimate.inlier_views) == 2)
    assert (estimate.verdict, estimate.cause) == ("ambiguous", None)


def test_unexplained_depth_leads_to_the_instances_whose_detections_got_no_crop(harness, monkeypatch):
    view = harness.sample_group(0)[0]
    predictor = harness.predictor
    rgb = predictor.render_image(view.frame)
    first, *others = predictor.detect_objects(ImagePyramid(rgb, view.observed.camera))
    offsets = 0.01 * np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0)])  # An instance gets several votes.
    detections = [first._replace(score=0.39)] * (INSTANCE_COUNT + 2)
    detections += [other._replace(center=other.center + offset, score=0.3) for other in others for offset in offsets]
    monkeypatch.setattr(predictor, "detect_objects", lambda pyramid, upscale_factor=1.0: detections)
    depth = predictor._label_pass.render_geometry(view.frame)[..., 3].copy()
    prediction = harness.estimator.predict_view(Observation(rgb, view.observed, depth))
    assert len(prediction.correspondence_predictions) == 1
    check_pile_estimates(harness, view, harness.estimator.fuse_views([prediction]))


@pytest.mark.parametrize(("crowded_names", "expected_columns"), [({"box"}, [27.5, 51.5]), (set(), [27.5])])
def test_one_heatmap_peak_gives_two_detections_only_for_a_crowded_part(harness, crowded_names, expected_columns):
    logits = np.full((1, 1, 6, 10), -9.0, np.float32)
    logits[0, 0, 2, 3:7] = (2, 1, 0.5, 0)
    offsets = np.zeros((1, 1, 2, 6, 10), np.float32)
    offsets[0, 0, 0, 2, 4:6] = (-8 / 40, 8 / 40)  # The two middle cells vote for their neighbors.
    outputs = (logits, offsets, np.full_like(logits, np.log(40)))
    inference = object.__new__(DenseInference)
    inference._config = harness.config
    inference._crowded_names = crowded_names
    inference._training_focal_length = 100
    inference._detector_session = SimpleNamespace(run=lambda *_: outputs)
    camera = Camera(width=80, height=48, fx=100, fy=100, cx=39.5, cy=23.5)
    detections = inference.detect_objects(ImagePyramid(np.zeros((48, 80, 3), np.uint8), camera))
    assert [camera.project(detection.center)[0] for detection in detections] == pytest.approx(expected_columns)
