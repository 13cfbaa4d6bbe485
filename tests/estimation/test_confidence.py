"""The calibrated score and covariance, on synthetic samples with known distributions."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import chi2

from activepose.errors import UserError
from activepose.estimation.dense.classification import apply_calibration
from activepose.estimation.dense.confidence import DEFAULT_CALIBRATION, read_calibration, write_calibration
from activepose.estimation.dense.confidence_fitting import CalibrationSample, fit_calibration
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.estimate import Estimate
from activepose.estimation.evidence import PoseEvidence
from activepose.scenes.schema import Acceptance

DIAMETER = 0.1
CONSTANT_CALIBRATION = DEFAULT_CALIBRATION.model_copy(
    update={
        "support_weights": {"bias": 5.0},
        "along_ray_weights": {"bias": np.log(0.02)},
        "across_ray_weights": {"bias": np.log(0.01)},
        "rotation_weights": {"bias": np.log(0.03)},
    }
)


def make_evidence(rays=((0, 0, 1),), free_indices=range(6), **features):
    return PoseEvidence(
        features={"bias": 1.0, **features},
        diameter=DIAMETER,
        rays=np.array(rays, float),
        view_weights=np.full(len(rays), 1 / len(rays)),
        twist_basis=np.eye(6)[:, free_indices],
        base_covariance=np.zeros((6, 6)),
    )


def calibrate_estimate(evidence, verdict="accepted", tolerance=None):
    estimate = Estimate(part="part", reference="camera", frame_from_part=np.eye(4), verdict=verdict, evidence=evidence)
    return apply_calibration(estimate, Acceptance(tolerance=tolerance), VerdictConfig(calibration=CONSTANT_CALIBRATION))


def draw_samples(seed, count, free_indices=range(6)):
    """Draw samples that depend on a feature of which the default calibration does not know."""
    rng = np.random.default_rng(seed)
    samples = []
    for quality, distance in zip(rng.normal(size=count), rng.uniform(0.5, 1.5, count), strict=True):
        sigmas = np.exp(-0.3 * quality) * np.array([0.001, 0.001, 0.03 * distance, 0.05, 0.05, 0.05])
        sample = CalibrationSample(
            evidence=make_evidence([(0, 0, distance)], free_indices, quality=quality),
            is_supported=rng.random() < expit(1 + 2 * quality),
            residual=rng.normal(0, sigmas) * np.isin(range(6), free_indices),
        )
        samples.append(sample)
    return samples


def test_one_view_is_uncertain_along_its_ray_in_proportion_to_the_distance():
    covariance = CONSTANT_CALIBRATION.compute_covariance(make_evidence([(0, 2, 0)]))
    assert covariance == pytest.approx(np.diag([0.001, 0.04, 0.001, 0.03, 0.03, 0.03]) ** 2)


def test_a_constraint_removes_the_uncertainty_along_an_oblique_ray():
    covariance = CONSTANT_CALIBRATION.compute_covariance(make_evidence([(0, 1, 1)], free_indices=[0, 1, 5]))
    assert np.sqrt(np.diag(covariance)) == pytest.approx([0.001, 0.001 * np.sqrt(2), 0, 0, 0, 0.03], rel=0.01)


@pytest.mark.parametrize(
    ("rays", "tolerance", "expected_verdict"),
    [
        ([(0, 0, 0.49)], None, "accepted"),
        ([(0, 0, 0.51)], None, "imprecise"),
        ([(0, 0, 0.51)], 0.03, "accepted"),
        ([(0, 0, 2), (0, 2, 0)], None, "accepted"),
    ],
)
def test_pose_is_imprecise_if_its_views_cannot_fix_the_distance(rays, tolerance, expected_verdict):
    assert calibrate_estimate(make_evidence(rays), tolerance=tolerance).verdict == expected_verdict


@pytest.mark.parametrize("verdict", ["ambiguous", "inconsistent", "unsupported"])
def test_calibration_does_not_accept_a_pose_that_failed_another_test(verdict):
    assert calibrate_estimate(make_evidence([(0, 0, 0.2)]), verdict).verdict == verdict


def test_score_falls_with_the_distance_from_one_view():
    near, far = (calibrate_estimate(make_evidence([(0, 0, distance)])).score for distance in (0.1, 2))
    assert near == pytest.approx(expit(5), abs=0.001)
    assert far < 0.5
    assert calibrate_estimate(make_evidence([(0, 0, 2)])).support == pytest.approx(expit(5))


@pytest.mark.parametrize("free_indices", [range(6), [0, 1, 5]])
def test_fit_calibrates_the_score_and_the_covariance_of_unseen_samples(free_indices):
    calibration = fit_calibration(draw_samples(0, 4000, free_indices))
    assert calibration.support_weights["quality"] == pytest.approx(2, abs=0.3)
    assert calibration.support_weights["bias"] == pytest.approx(1, abs=0.3)
    assert calibration.rotation_weights["quality"] == pytest.approx(-0.3, abs=0.1)
    squared_distances = [
        sample.residual @ np.linalg.pinv(calibration.compute_covariance(sample.evidence)) @ sample.residual
        for sample in draw_samples(1, 1000, free_indices)
    ]
    assert np.mean(squared_distances < chi2.ppf(0.95, len(free_indices))) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("count", [0, 3])
def test_few_samples_leave_the_score_near_the_default(count):
    weights = fit_calibration(draw_samples(0, count)).support_weights
    for name, expected_weight in DEFAULT_CALIBRATION.support_weights.items():
        assert weights[name] == pytest.approx(expected_weight, abs=0.15)


def test_a_better_fit_never_lowers_the_score():
    samples = [
        replace(sample, evidence=make_evidence(mask_iou=-sample.evidence.features["quality"]))
        for sample in draw_samples(0, 1000)
    ]
    assert fit_calibration(samples).support_weights["mask_iou"] == 0


def test_feature_that_a_stored_calibration_lacks_has_the_default_weight():
    logit = CONSTANT_CALIBRATION.compute_support_logit({"bias": 1.0, "mask_iou": 2.0, "unknown": 9.0})
    assert logit == pytest.approx(5 + 2 * DEFAULT_CALIBRATION.support_weights["mask_iou"])


def test_calibration_is_stored_and_defaults_without_a_file(tmp_path):
    assert read_calibration(tmp_path) == DEFAULT_CALIBRATION
    write_calibration(CONSTANT_CALIBRATION, tmp_path)
    assert read_calibration(tmp_path) == CONSTANT_CALIBRATION


@pytest.mark.parametrize("changes", [{"format_version": 2}, {"support_weights": {"bias": float("nan")}}, None])
def test_corrupt_calibration_is_an_error_that_names_the_file(changes, tmp_path):
    text = json.dumps(DEFAULT_CALIBRATION.model_dump() | changes) if changes else "{"
    (tmp_path / "confidence.json").write_text(text)
    with pytest.raises(UserError, match=r"confidence\.json is corrupt"):
        read_calibration(tmp_path)
