"""Held-out trials with an oracle instead of the networks, their report, and `calibrate_confidence`."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from activepose.errors import JobError, UserError
from activepose.estimation.dense.confidence import read_calibration
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.evaluation.held_out_report import summarize_trials
from activepose.evaluation.held_out_trials import EstimateOutcome, PoseComparer, Trial, TrialRunner, TrueInstance
from activepose.evaluation.held_out_workers import run_held_out_trials
from activepose.evaluation.mismatched_renders import MismatchRenderer, offset_contours
from activepose.geometry.poses import make_pose
from activepose.pipelines.confidence import calibrate_confidence
from activepose.scenes.loading import load_scene


def make_trial(part, visible_fraction=1.0, error=0.01, verdict="accepted", view_count=1):
    outcome = EstimateOutcome(
        estimate=Estimate(part=part, reference="camera", frame_from_part=np.eye(4), verdict=verdict),
        instance=1,
        error=error,
        position_error=error / 10,
        is_supported=error < 0.15,
        residual=np.zeros(6),
    )
    instance = TrueInstance(part=part, instance=1, visible_fraction=visible_fraction)
    return Trial(group_index=0, view_count=view_count, instances=[instance], outcomes=[outcome])


@pytest.mark.parametrize("offset", [-0.5, 0.8])
def test_contour_offset_changes_the_radius_of_a_disk_by_that_many_pixels(offset):
    radii = np.hypot(*(np.indices((100, 100)) - 49.5))
    rgb = np.repeat(np.rint(255 * np.clip(30.5 - radii, 0, 1))[..., None], 3, axis=2).astype(np.uint8)
    area = offset_contours(rgb, radii < 30, offset)[..., 0].sum() / 255
    assert np.sqrt(area / np.pi) == pytest.approx(30 + offset, abs=0.1)


@pytest.mark.parametrize("scene_name", ["reference", "gripper"])
def test_oracle_is_correct_in_trials_with_fixtures_and_grasps(get_harness, scene_name):
    harness = get_harness(scene_name)
    model = SimpleNamespace(
        scene=harness.scene, predict_view=harness.estimator.predict_view, fuse_views=harness.estimator.fuse_views
    )
    with closing(MismatchRenderer(harness.scene, seed=0, absence_probability=0.0)) as renderer:
        views = renderer.render_group(0)
    for view in views:
        assert view.frame.camera.fx != view.observation.observed.camera.fx
        harness.predictor.register_image(view.observation.rgb, view.frame)
    trial = next(TrialRunner(model).run_trials(0, views))
    (outcome,) = trial.outcomes
    assert trial.view_count == 4
    assert outcome.estimate.accepted
    assert outcome.is_supported
    assert outcome.error < 0.05
    assert outcome.residual @ np.linalg.solve(outcome.estimate.covariance, outcome.residual) < 20


def test_position_error_is_supported_only_along_an_uncertain_axis():
    (part,) = load_scene("gripper").parts.values()
    comparer = PoseComparer(part)
    offset = 2 * part.mesh.radius
    covariance = np.diag([1e-8, 1e-8, offset**2, 1e-4, 1e-4, 1e-4])
    assert comparer.is_supported(np.eye(4), make_pose(translation=(0, 0, offset)), covariance)
    assert not comparer.is_supported(np.eye(4), make_pose(translation=(0, 0, 5 * offset)), covariance)
    assert not comparer.is_supported(np.eye(4), make_pose(translation=(offset, 0, 0)), covariance)


def test_report_counts_correct_accepted_and_wrong_poses():
    trials = [
        make_trial("peg"),
        make_trial("peg", verdict="imprecise"),
        make_trial("peg", error=0.5),
        replace(make_trial("peg"), outcomes=[]),
        make_trial("peg", visible_fraction=0.1),
        make_trial("peg", view_count=3),
    ]
    single_view, multi_view = summarize_trials(trials, ["peg"]).accuracies
    assert single_view == ("peg", 1, 4, 2, 1, 1, pytest.approx(1.0), False)
    assert multi_view == ("peg", 3, 1, 1, 1, 0, pytest.approx(1.0), False)


def test_report_names_each_part_that_more_training_would_help():
    recognized_counts = {"peg": 10, "nut": 7, "clip": 2}
    trials = [
        make_trial(name, error=0.01 if index < count else 0.5)
        for name, count in recognized_counts.items()
        for index in range(10)
    ]
    report = summarize_trials(trials, [*recognized_counts, "unseen"])
    assert [item.status for item in report.recognitions] == ["learned", "undertrained", "not learned", "unknown"]
    assert "NOT LEARNED: clip (recognized in 2 of 10 clear views)" in report.summary


def test_correct_poses_with_low_support_do_not_count_as_learned():
    trial = make_trial("peg")
    (outcome,) = trial.outcomes
    doubtful_outcome = outcome._replace(estimate=replace(outcome.estimate, support=0.6))
    (recognition,) = summarize_trials([replace(trial, outcomes=[doubtful_outcome])] * 10, ["peg"]).recognitions
    assert recognition.status == "not learned"


def test_calibration_adds_only_its_file_to_a_released_model(model_directory):
    expected_contents = {path: path.read_bytes() for path in model_directory.rglob("*") if path.is_file()}
    report = calibrate_confidence(model_directory, minutes=5, max_groups=1)
    assert report.group_count == 1
    assert all(path.read_bytes() == content for path, content in expected_contents.items())
    with Model(model_directory) as model:
        assert {item.part for item in report.accuracies} == set(model.scene.parts)
        new_names = {
            path.name for path in model_directory.iterdir() if path.is_file() and path not in expected_contents
        }
        assert new_names == ({"confidence.json"} if model.method == "dense" else set())
    assert (read_calibration(model_directory).sample_count > 0) == (model.method == "dense")


def test_worker_failure_is_a_job_error_with_its_cause(tmp_path):
    with pytest.raises(JobError, match="is not a model"):
        run_held_out_trials(tmp_path, seconds=300, group_count=1, seed=0, progress=lambda *_: None)


@pytest.mark.parametrize("arguments", [{"minutes": 0}, {"minutes": float("nan")}, {"max_groups": 0}, {"seed": -1}])
def test_invalid_argument_is_named(arguments, tmp_path):
    with pytest.raises(UserError) as error:
        calibrate_confidence(tmp_path, **arguments)
    assert error.value.parameters == tuple(arguments)
