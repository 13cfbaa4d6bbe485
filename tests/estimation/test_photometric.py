"""Render-and-compare for parts with colors, on rasterized images of a box that only its colors orient."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from activepose.estimation.dense.image_pair import render_image_pair
from activepose.estimation.dense.patch_matching import PatchCorrelation
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.mesh.texture_padding import pad_texture
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import (
    compute_pose_difference,
    invert_pose,
    make_pose,
    make_pose_from_twist,
    make_rotation_from_vector,
    transform_points,
)


@pytest.fixture(scope="module")
def harness(get_harness, tmp_path_factory):
    directory = tmp_path_factory.mktemp("colored_box")
    mesh = trimesh.creation.box((0.09, 0.06, 0.04)).subdivide().subdivide()
    mesh.visual.vertex_colors = np.random.default_rng(0).integers(20, 236, (len(mesh.vertices), 3), np.uint8)
    mesh.export(directory / "part.ply")
    viewpoints = {"camera": {"anywhere": {"distance": [0.35, 0.45], "elevation_deg": [40, 60], "off_centre": 0.05}}}
    part = {"mesh": "part.ply", "units": "m", "area": [0.05, 0.05], "finish": "matte", "colours": "own"}
    scene = {
        "camera": {"mount": "flange"},
        "parts": {"part": part | {"symmetries": {}}},
        "transform_sets": {"views": dict.fromkeys("ab", viewpoints)},
        "clutter": {"count": [0, 0]},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return get_harness(directory / "cell.yaml")


@pytest.fixture(scope="module")
def rendered_view(harness):
    """The object model, an image of it, and its true `camera_from_body`."""
    view = harness.sample_group(0)[0]
    pyramid = ImagePyramid(harness.predictor.render_image(view.frame), view.observed.camera)
    return harness.estimator._object_models[0], pyramid, get_true_pose(view)


def get_true_pose(view):
    (item,) = (item for item in view.frame.items if item.mesh == "part")
    return invert_pose(view.frame.world_from_camera) @ item.world_from_mesh


def degrade_predictions(predictor, monkeypatch, depth_factor):
    """Make the correspondences nearly uninformative, and the predicted depth wrong by `depth_factor`."""
    predict_correspondences = predictor.predict_correspondences

    def predict_degraded(pyramid, detections):
        return [
            replace(
                prediction,
                center=prediction.center * depth_factor,
                candidate_points=prediction.candidate_points * depth_factor,
                candidate_probabilities=0.05 * prediction.candidate_probabilities,
            )
            for prediction in predict_correspondences(pyramid, detections)
        ]

    monkeypatch.setattr(predictor, "predict_correspondences", predict_degraded)


def test_agreement_is_highest_at_the_true_pose(rendered_view):
    object_model, pyramid, pose = rendered_view
    flipped_pose = pose @ make_pose(make_rotation_from_vector((0, 0, np.pi)))
    shifted_pose = make_pose(translation=(0.006, 0.006, 0)) @ pose
    true_agreement, *wrong_agreements = (
        PatchCorrelation(object_model, pyramid, candidate, 96).agreement
        for candidate in (pose, flipped_pose, shifted_pose)
    )
    assert true_agreement > 0.5
    assert max(wrong_agreements) < 0.7 * true_agreement


def test_correlation_equals_that_of_an_explicit_composite(rendered_view):
    object_model, pyramid, pose = rendered_view
    correlation = PatchCorrelation(object_model, pyramid, pose, 48, radius=1)
    pair = correlation.pair
    for index, (row, column) in enumerate(zip(correlation._rows, correlation._columns, strict=True)):
        window = np.s_[row : row + 5, column : column + 5]
        observed = pair.observed_colors[:, 2:][window].reshape(-1, 3)  # One pixel up and to the right.
        background = 1 - pair.coverage[window].reshape(-1, 1)
        background_color = (background * observed).sum(axis=0) / (background.sum() + 1e-4)
        composite = pair.rendered_colors[window].reshape(-1, 3) + background * background_color
        a, b = ((colors - colors.mean(axis=0)).ravel() for colors in (composite, observed))
        expected = a @ b / np.sqrt((a @ a + 0.01) * (b @ b + 0.01))
        assert correlation._correlations[index, 2] == pytest.approx(expected, abs=2e-3)


def test_similarity_search_recovers_position_and_scale(rendered_view):
    object_model, pyramid, pose = rendered_view
    center = transform_points(pose, object_model.center)
    initial_pose = object_model.translate_to_center(pose, 1.2 * center + (0.008, -0.008, 0))
    best_pose, _ = PatchCorrelation(object_model, pyramid, initial_pose, 40, radius=7).search_similarities()
    found_center = transform_points(best_pose, object_model.center)
    assert found_center[2] == pytest.approx(center[2], rel=0.06)
    np.testing.assert_allclose(found_center * center[2] / found_center[2], center, atol=0.004)


def test_pose_outside_the_image_has_no_agreement_or_residuals(rendered_view):
    object_model, pyramid, pose = rendered_view
    outside_pose = make_pose_from_twist(np.array([2.0, 0, 0, 0, 0, 0])) @ pose
    correlation = PatchCorrelation(object_model, pyramid, outside_pose, 40, radius=7)
    assert correlation.agreement == 0
    assert not correlation.make_residuals().weights.size
    assert np.isfinite(correlation.search_similarities()).all()
    assert render_image_pair(object_model, pyramid, outside_pose, 40, 0).compute_color_separation() == 0


@pytest.mark.parametrize("view_count", [1, 2])
def test_search_finds_the_pose_that_an_uncertain_network_misses(harness, monkeypatch, view_count):
    degrade_predictions(harness.predictor, monkeypatch, depth_factor=1.2)
    views = harness.sample_group(1)[:view_count]
    (estimate,) = harness.estimate_all(views)
    distance, angle = compute_pose_difference(estimate.camera_from_part(views[0].observed), get_true_pose(views[0]))
    assert distance < 0.002
    assert angle < 0.02
    assert len(estimate.inlier_views) == view_count
    assert "merit_margin" in estimate.evidence.features


def test_confident_pose_is_not_searched(harness):
    (estimate,) = harness.estimate_all(harness.sample_group(1))
    assert estimate.accepted
    assert "photometric_agreement" in estimate.evidence.features
    assert "merit_margin" not in estimate.evidence.features


def test_part_without_colors_is_listed_and_rejected_if_all_scores_are_low(harness, monkeypatch):
    degrade_predictions(harness.predictor, monkeypatch, depth_factor=1.0)
    monkeypatch.setattr(harness.estimator._object_models[0], "has_color_pattern", False)
    (estimate,) = harness.estimate_all(harness.sample_group(1)[:1])
    assert not estimate.accepted
    assert "photometric_agreement" not in estimate.evidence.features


def test_padding_replaces_only_unused_texels():
    texture = np.zeros((8, 8, 3), np.uint8)
    texture[4:, :4] = np.random.default_rng(0).integers(100, 256, (4, 4, 3))
    uv = np.array([(0.5, 0.5), (3.5, 0.5), (3.5, 3.5), (0.5, 3.5)], np.float32) / 8
    mesh = Mesh(np.eye(4, 3), np.array([(0, 1, 2), (0, 2, 3)]), uv=uv, texture=texture)
    np.testing.assert_array_equal(pad_texture(mesh), np.pad(texture[4:, :4], ((4, 0), (0, 4), (0, 0)), mode="edge"))
    assert pad_texture(replace(mesh, uv=4 * uv)) is texture
