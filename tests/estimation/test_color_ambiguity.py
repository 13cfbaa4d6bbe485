"""The verdict of a pose from the photometric search, for a box that only its colors can orient."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import trimesh

from activepose.estimation.dense import classification
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.dense.verdicts import classify_estimate


@pytest.mark.parametrize(("has_symmetric_colors", "expected_verdict"), [(False, "accepted"), (True, "ambiguous")])
def test_searched_pose_is_ambiguous_if_a_near_symmetry_has_the_same_colors(
    get_harness, tmp_path, has_symmetric_colors, expected_verdict
):
    mesh = trimesh.creation.box((0.09, 0.06, 0.04)).subdivide().subdivide()
    positions = np.abs(mesh.vertices) if has_symmetric_colors else mesh.vertices
    _, color_indices = np.unique(positions.round(6), axis=0, return_inverse=True)
    mesh.visual.vertex_colors = np.random.default_rng(0).integers(20, 236, (len(positions), 3), np.uint8)[color_indices]
    mesh.export(tmp_path / "part.ply")
    part = {"mesh": "part.ply", "units": "m", "area": [0.05, 0.05], "finish": "matte", "colours": "own"}
    viewpoint = {"camera": {"anywhere": {"distance": [0.35, 0.45], "elevation_deg": [40, 60], "off_centre": 0.05}}}
    scene = {
        "camera": {"mount": "flange"},
        "parts": {"part": part | {"symmetries": {}}},
        "transform_sets": {"views": {"a": viewpoint}},
        "clutter": {"count": [0, 0]},
    }
    (tmp_path / "cell.yaml").write_text(json.dumps(scene))
    harness = get_harness(tmp_path / "cell.yaml")
    with patch.object(classification, "classify_estimate", wraps=classify_estimate) as classify:
        harness.estimate_all(harness.sample_group(0))
    instance = classify.call_args.args[0]
    searched_instance = replace(instance, competitors=(), refined=replace(instance.refined, merit_margin=0.2))
    assert classify_estimate(searched_instance, VerdictConfig())[0] == expected_verdict
