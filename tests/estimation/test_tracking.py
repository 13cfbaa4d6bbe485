"""Tracking on real renders, with an oracle instead of the networks."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh

from activepose.errors import UserError
from activepose.estimation.dense.confidence import ConfidenceCalibration
from activepose.estimation.group_inputs import build_observations
from activepose.estimation.model import Model
from activepose.estimation.tracking.config import TrackingConfig
from activepose.estimation.tracking.image_window import create_window_pyramid
from activepose.estimation.tracking.motion import compute_velocity, extrapolate_pose
from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import look_at, make_pose, make_rotation_from_vector
from activepose.scenes.frames import Frame, Item, Light, Material

CAMERA = Camera(width=320, height=240, fx=400.0, fy=400.0, cx=159.5, cy=119.5)
WORLD_FROM_CAMERA = look_at((0.0, -0.15, 0.25), (0.0, 0.0, 0.0))
LIGHT = Light(kind="sun", position=(0.3, -0.5, 1.0), target=(0.0, 0.0, 0.0), colour=(0.8, 0.8, 0.8))


def make_part_pose(x, angle=0.0):
    """Return a tilted pose above the table, which the scene's resting constraint would exclude."""
    return make_pose(make_rotation_from_vector((0.3, 0.2, 0.5 + angle)), (x, 0.0, 0.01))


class SequenceHarness:
    """Renders frames of one part, and passes each frame's tracks to the next."""

    def __init__(self, harness, monkeypatch):
        self.estimator = harness.estimator
        self.tracks = []
        self.search_count = 0
        self._predictor = predictor = harness.predictor
        self._frame = None
        get_frame = predictor._get_frame
        detect_objects = predictor.detect_objects

        def get_window_frame(pyramid):
            return get_frame(pyramid) if pyramid.camera.size == CAMERA.size else self._frame

        def count_searches(pyramid, upscale_factor=1.0):
            self.search_count += upscale_factor == 1
            return detect_objects(pyramid, upscale_factor)

        monkeypatch.setattr(predictor, "_get_frame", get_window_frame)
        monkeypatch.setattr(predictor, "detect_objects", count_searches)

    def render_frame(self, *poses, camera_pose=WORLD_FROM_CAMERA):
        items = tuple(
            Item(mesh="part", world_from_mesh=pose, material=Material(tint=(0.8, 0.2, 0.1)), instance=index + 1)
            for index, pose in enumerate(poses)
        )
        self._frame = Frame(camera=CAMERA, world_from_camera=camera_pose, items=items, lights=(LIGHT,))
        return self._predictor.render_image(self._frame)

    def process_frame(self, *poses, camera_pose=WORLD_FROM_CAMERA, with_depth=False):
        rgb = self.render_frame(*poses, camera_pose=camera_pose)
        depth = self._predictor._label_pass.labels(self._frame, True).depth if with_depth else None
        (observation,) = build_observations(rgb, CAMERA, depth=depth, camera_pose=camera_pose)
        self.tracks = self.estimator.update_tracks(observation, self.tracks)
        return self.tracks


@pytest.fixture(scope="module")
def scene_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tracking")
    vertices = 0.001 * np.array([[-25, -15, -8], [28, -12, -8], [15, 18, -8], [-20, 8, -8], [-12, -6, 16], [6, -8, 5]])
    trimesh.convex.convex_hull(vertices).export(directory / "part.stl")
    scene = {
        "camera": {"mount": "flange"},
        "parts": {"part": {"mesh": "part.stl", "units": "m", "count": [1, 2], "symmetries": {}}},
        "transform_sets": {"views": {"top": {"camera": {"anywhere": {"distance": [0.3, 0.4]}}}}},
        "clutter": {"count": [0, 0]},
        "acceptance": {"tolerance": 0.03},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return directory / "cell.yaml"


@pytest.fixture
def sequence(get_harness, scene_path, monkeypatch):
    return SequenceHarness(get_harness(scene_path), monkeypatch)


def assert_pose_close(actual_pose, expected_pose):
    assert actual_pose[:3, 3] == pytest.approx(expected_pose[:3, 3], abs=0.004)
    assert actual_pose[:3, :3] == pytest.approx(expected_pose[:3, :3], abs=0.06)


def list_outcomes(tracks):
    return [(track.status, track.estimate.verdict) for track in tracks]


def replace_estimate(track, **changes):
    return replace(track, estimate=replace(track.estimate, **changes))


@pytest.mark.parametrize("with_depth", [False, True])
def test_moving_part_is_tracked_without_another_search(sequence, with_depth):
    (first,) = sequence.process_frame(make_part_pose(-0.02), with_depth=with_depth)
    for index in range(1, 7):
        pose = make_part_pose(-0.02 + 0.004 * index, 0.06 * index)
        (track,) = sequence.process_frame(pose, with_depth=with_depth)
        assert (track.status, track.estimate.verdict, track.track_id) == ("tracked", "accepted", first.track_id)
        assert_pose_close(track.estimate.frame_from_part, pose)
    assert sequence.search_count == 1


def test_tracked_covariance_is_that_of_a_search(sequence):
    (detected,) = sequence.process_frame(make_part_pose(0.0))
    (tracked,) = sequence.process_frame(make_part_pose(0.0))
    assert np.diag(tracked.estimate.covariance) == pytest.approx(np.diag(detected.estimate.covariance), rel=0.5)


def test_camera_pose_compensates_a_large_camera_motion(sequence):
    sequence.process_frame(make_part_pose(0.0))
    (track,) = sequence.process_frame(make_part_pose(0.0), camera_pose=look_at((0.2, 0.0, 0.25), (0.0, 0.05, 0.0)))
    assert track.status == "tracked"
    assert_pose_close(track.estimate.frame_from_part, make_part_pose(0.0))


@pytest.mark.parametrize("new_pose", [make_part_pose(0.07), make_part_pose(0.0, 2.5)], ids=["translation", "rotation"])
def test_jump_loses_the_track_and_starts_one_with_a_new_id(sequence, new_pose):
    (first,) = sequence.process_frame(make_part_pose(0.0))
    detected, lost = sequence.process_frame(new_pose)
    assert list_outcomes([detected, lost]) == [("detected", "accepted"), ("lost", "unsupported")]
    assert (lost.track_id, lost.estimate.score) == (first.track_id, 0)
    assert detected.track_id != first.track_id
    assert_pose_close(detected.estimate.frame_from_part, new_pose)
    assert list_outcomes(sequence.process_frame(new_pose)) == [("tracked", "accepted")]
    assert sequence.search_count == 2


def test_lost_copy_is_searched_for_while_the_other_keeps_its_id(sequence):
    left_pose = make_part_pose(-0.045)
    right_pose = make_part_pose(0.045)
    tracks = sequence.process_frame(left_pose, right_pose)
    left, right = sorted(tracks, key=lambda track: track.estimate.frame_from_part[0, 3])
    for _ in range(2):
        tracks = sequence.process_frame(left_pose)
        assert [(track.status, track.track_id) for track in tracks] == [
            ("tracked", left.track_id),
            ("lost", right.track_id),
        ]
    tracked, detected, _ = sequence.process_frame(left_pose, right_pose)
    assert tracked.track_id == left.track_id
    assert detected.status == "detected"
    assert detected.track_id not in (left.track_id, right.track_id)


def test_marginal_detection_after_a_loss_is_accepted_in_its_third_frame(sequence, monkeypatch):
    monkeypatch.setattr(ConfidenceCalibration, "compute_support_logit", lambda self, features: 2.5)
    assert list_outcomes(sequence.process_frame(make_part_pose(0.0))) == [("detected", "accepted")]
    outcomes = [list_outcomes(sequence.process_frame(make_part_pose(0.07)))[0] for _ in range(3)]
    assert outcomes == [("detected", "unsupported"), ("tracked", "unsupported"), ("tracked", "accepted")]


def test_two_tracks_on_one_instance_give_one_accepted_pose(sequence):
    (first,) = sequence.process_frame(make_part_pose(0.0))
    sequence.tracks = [first, replace(first, track_id=-1)]
    outcomes = list_outcomes(sequence.process_frame(make_part_pose(0.0)))
    assert outcomes == [("detected", "accepted"), ("lost", "unsupported"), ("lost", "unsupported")]


@pytest.mark.parametrize(("verdict", "cause"), [("ambiguous", None), ("inconsistent", "mirror_image")])
def test_only_a_search_clears_an_unresolved_verdict(sequence, verdict, cause):
    (first,) = sequence.process_frame(make_part_pose(0.0))
    unresolved = replace_estimate(first, verdict=verdict, cause=cause)
    sequence.tracks = [replace(unresolved, frames_since_search=TrackingConfig().search_interval - 3)]
    for _ in range(2):
        (track,) = sequence.process_frame(make_part_pose(0.0))
        assert (track.estimate.verdict, track.estimate.cause, sequence.search_count) == (verdict, cause, 1)
    (track,) = sequence.process_frame(make_part_pose(0.0))
    assert (track.estimate.verdict, track.track_id, sequence.search_count) == ("accepted", first.track_id, 2)


@pytest.mark.parametrize("position", [(5.0, 0.0, 0.0), (0.0, -0.3, 0.5)], ids=["outside_image", "behind_camera"])
def test_previous_pose_outside_the_field_of_view_is_lost(sequence, position):
    (first,) = sequence.process_frame(make_part_pose(0.0))
    sequence.tracks = [replace_estimate(first, frame_from_part=make_pose(translation=position))]
    assert list_outcomes(sequence.process_frame()) == [("lost", "unsupported")]


@pytest.mark.parametrize("model_directory", ["dense"], indirect=True)
def test_estimate_poses_tracks_and_validates_previous(sequence, model_directory, monkeypatch):
    rgb = sequence.render_frame(make_part_pose(0.0))
    with Model(model_directory) as model, monkeypatch.context() as patch:
        with pytest.raises(UserError, match='previous has a pose of "part", but the parts of this model are'):
            (track,) = sequence.process_frame(make_part_pose(0.0))
            model._estimator.update_tracks(build_observations(rgb, CAMERA)[0], [track])
        patch.setattr(model, "_estimator", sequence.estimator)
        (first,) = model.estimate_poses(rgb, CAMERA)
        (second,) = model.estimate_poses(rgb, CAMERA.K, previous=first)
        assert (first.tracking_status, second.tracking_status) == ("detected", "tracked")
        assert second.accepted and second.track_id == first.track_id
        assert_pose_close(second.camera_from_part, np.linalg.inv(WORLD_FROM_CAMERA) @ make_part_pose(0.0))
        with pytest.raises(UserError, match="previous must be a result of estimate_poses or a list of them, got nd"):
            model.estimate_poses(rgb, CAMERA, previous=first.camera_from_part)
        with pytest.raises(UserError, match=f"previous has track_id {first.track_id} twice"):
            model.estimate_poses(rgb, CAMERA, previous=[first, second])
        with pytest.raises(UserError, match="previous requires one image, got a group of 2"):
            model.estimate_poses([rgb, rgb], CAMERA, camera_pose=[np.eye(4)] * 2, previous=first)


@pytest.mark.parametrize("model_directory", ["glimpse"], indirect=True)
def test_itdr_model_rejects_previous(model_directory):
    with Model(model_directory) as model, pytest.raises(UserError, match=r"cannot track.*Use a dense model"):
        model.estimate_poses(np.zeros((240, 320, 3), np.uint8), CAMERA, previous=[])


@pytest.mark.parametrize("distortion", [(), (-0.2, 0.05, 0.001, 0.0)])
def test_window_equals_that_region_of_the_undistorted_image(distortion):
    rng = np.random.default_rng(0)
    rgb = cv2.blur(rng.integers(0, 256, (240, 320, 3), np.uint8), (5, 5))
    depth = rng.uniform(0.5, 1.0, (240, 320)).astype(np.float32)
    camera = replace(CAMERA, distortion=distortion)
    (observation,) = build_observations(rgb, camera, depth=depth)
    window = create_window_pyramid(observation, np.array([0.3, 0.1, 1.0]), 0.12)
    full = ImagePyramid(rgb, camera, depth)
    assert window.camera == CAMERA.crop_to(224, 96, 96, 128)
    assert np.abs(window.get_level(np.inf)[0].astype(int) - full.get_level(np.inf)[0][96:224, 224:]).max() <= 1
    assert (window.depth_map.depth == full.depth_map.depth[96:224, 224:]).mean() > 0.999


def test_extrapolation_repeats_a_translation_and_a_rotation_about_the_center():
    center = np.array([0.1, 0.2, 0.3])
    poses = []
    for index in range(3):
        rotation = make_rotation_from_vector((0, 0.2 * index, 0)) @ make_rotation_from_vector((1, 0, 0))
        poses.append(make_pose(rotation, np.array([0.05 * index, 0, 1]) - rotation @ center))
    assert extrapolate_pose(poses[1], compute_velocity(poses[0], poses[1], center), center) == pytest.approx(poses[2])
