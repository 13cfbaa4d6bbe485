"""No two accepted estimates intersect or claim the same pixels. The parts are boxes, which have an exact test."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from activepose.estimation.dense.configs.scene_consistency import SceneConsistencyConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.pose_constraints import UNCONSTRAINED_POSE
from activepose.estimation.dense.scene_consistency import enforce_scene_consistency
from activepose.estimation.estimate import Estimate
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import make_pose
from activepose.optimization.pose_solver import ExtrinsicErrorModel, ExtrinsicPrior

EXTENTS = {"block": np.array([0.05, 0.035, 0.02]), "sheet": np.array([0.05, 0.04, 0.0015])}
CAMERA = Camera(width=64, height=64, fx=100, fy=100, cx=31.5, cy=31.5)


@pytest.fixture(scope="module")
def make_candidate(get_harness, tmp_path_factory):
    """Return a function that makes an estimate and its hypothesis, which claims the pixels of `mask`."""
    directory = tmp_path_factory.mktemp("boxes")
    for name, extents in EXTENTS.items():
        trimesh.creation.box(extents).export(directory / f"{name}.stl")
    scene = {
        "camera": {"mount": "flange"},
        "parts": {name: {"mesh": f"{name}.stl", "units": "m", "rest": "stable"} for name in EXTENTS},
        "transform_sets": {"views": {"a": {"camera": {"anywhere": {"distance": [0.5, 0.6]}}}}},
        "clutter": {"count": [0, 0]},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    harness = get_harness(directory / "cell.yaml")
    object_models = {object_model.name: object_model for object_model in harness.estimator._object_models}
    prior = ExtrinsicPrior.from_error_model(ExtrinsicErrorModel([harness.sample_group(0)[0].observed], {}))

    def make(name, translation, rotation=None, *, support=0.99, mask=False, sigma=0.0, verdict="accepted"):
        pose = make_pose(rotation, np.add(translation, (0, 0, 0.5)))
        solution = object_models[name].initialize_solution(prior, 0, pose, UNCONSTRAINED_POSE)
        prediction = SimpleNamespace(camera=CAMERA, mask_logits=np.where(mask, 1.0, -np.ones((2, 64, 64))))
        hypothesis = MultiViewHypothesis(
            object_model=object_models[name],
            solution=solution,
            inlier_views={0: SimpleNamespace(prediction=prediction, depth=None)},
            candidate_view_count=1,
        )
        estimate = Estimate(
            part=name,
            reference="camera",
            frame_from_part=solution.frame_from_body,
            verdict=verdict,
            score=support,
            support=support,
            covariance=sigma**2 * np.eye(6),
        )
        return estimate, hypothesis

    return make


def select_estimates(*candidates):
    return enforce_scene_consistency(*zip(*candidates, strict=True), SceneConsistencyConfig())


def get_verdicts(*candidates):
    return [estimate.verdict for estimate in select_estimates(*candidates)]


def compute_penetration_depth(first, second):
    """Return the shortest translation that separates two boxes, by the separating axis theorem."""
    axes_a, axes_b = (estimate.frame_from_part[:3, :3].T for estimate in (first, second))
    axes = np.vstack([axes_a, axes_b, np.cross(axes_a[:, None], axes_b).reshape(-1, 3)])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    radii = (np.abs(axes @ axes_a.T) @ EXTENTS[first.part] + np.abs(axes @ axes_b.T) @ EXTENTS[second.part]) / 2
    return (radii - np.abs(axes @ (first.frame_from_part - second.frame_from_part)[:3, 3])).min()


@pytest.mark.parametrize("seed", range(8))
def test_accepted_estimates_never_intersect_and_separate_ones_stay_accepted(make_candidate, seed):
    rng = np.random.default_rng(seed)
    candidates = [
        make_candidate("block", rng.uniform(-0.08, 0.08, 3), rotation, support=1 - 10 ** rng.uniform(-6, -1))
        for rotation in Rotation.random(30, rng=rng).as_matrix()
    ]
    estimates = select_estimates(*candidates)
    accepted = [estimate for estimate in estimates if estimate.accepted]
    assert 5 < len(accepted) < len(estimates)
    assert max(itertools.starmap(compute_penetration_depth, itertools.combinations(accepted, 2))) < 0.005
    for estimate in estimates:
        depth = max(compute_penetration_depth(estimate, other) for other in estimates if other is not estimate)
        assert estimate.accepted or depth > 0.001
    assert get_verdicts(*candidates[::-1])[::-1] == [estimate.verdict for estimate in estimates]


@pytest.mark.parametrize("seed", range(8))
def test_accepted_estimates_never_share_most_of_their_pixels(make_candidate, seed):
    rng = np.random.default_rng(seed)
    masks = np.zeros((12, 64, 64), bool)
    for mask, (x, y, width, height) in zip(masks, rng.integers((0, 0, 8, 8), (40, 40, 24, 24), (12, 4)), strict=True):
        mask[y : y + height, x : x + width] = True
    candidates = [
        make_candidate("block", (0, 0, 0.1 * index), support=1 - 10 ** rng.uniform(-9, -1), mask=mask)
        for index, mask in enumerate(masks)
    ]
    accepted_masks = masks[[estimate.accepted for estimate in select_estimates(*candidates)]]
    assert 1 < len(accepted_masks) < len(masks)
    assert all((a & b).sum() <= a.sum() / 2 for a, b in itertools.permutations(accepted_masks, 2))


@pytest.mark.parametrize("name", EXTENTS)
def test_stacked_parts_with_a_small_error_are_both_accepted(make_candidate, name):
    upper = make_candidate(name, (0.005, 0.003, EXTENTS[name][2] - 0.001))
    assert get_verdicts(make_candidate(name, (0, 0, 0)), upper) == ["accepted", "accepted"]


def test_crossing_sheets_conflict(make_candidate):
    crossing = make_candidate(
        "sheet", (0.003, 0, 0), Rotation.from_euler("x", 50, degrees=True).as_matrix(), support=0.9
    )
    assert get_verdicts(make_candidate("sheet", (0, 0, 0)), crossing) == ["accepted", "unsupported"]


def test_part_inside_a_different_part_has_its_posterior_as_score(make_candidate):
    inner, outer = select_estimates(make_candidate("sheet", (0, 0, 0), support=0.9), make_candidate("block", (0, 0, 0)))
    assert (inner.verdict, outer.verdict) == ("unsupported", "accepted")
    assert inner.score == pytest.approx(0.9 * 0.01 / (1 - 0.9 * 0.99))


def test_conflict_with_equal_evidence_makes_both_ambiguous(make_candidate):
    assert get_verdicts(make_candidate("block", (0, 0, 0)), make_candidate("block", (0.02, 0.01, 0.005))) == [
        "ambiguous",
        "ambiguous",
    ]


def test_overlap_within_the_position_uncertainty_is_no_conflict(make_candidate):
    candidates = [
        make_candidate("block", (0.005 * index, 0.004 * index, 0.014 * index), sigma=0.005) for index in (0, 1)
    ]
    assert get_verdicts(*candidates) == ["accepted", "accepted"]


def test_rejected_estimate_does_not_displace_an_accepted_one(make_candidate):
    rejected = make_candidate("block", (0.02, 0.01, 0.005), support=0.9999, verdict="ambiguous")
    assert get_verdicts(make_candidate("block", (0, 0, 0)), rejected)[0] == "accepted"
