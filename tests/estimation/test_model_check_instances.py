"""The model check in a scene that allows several instances, on real renders with an oracle instead of its networks."""

import json
from dataclasses import replace

import pytest
import trimesh

from activepose.geometry.poses import make_pose


@pytest.fixture(scope="module")
def harness(get_harness, tmp_path_factory):
    directory = tmp_path_factory.mktemp("instances")
    trimesh.creation.box((0.06, 0.04, 0.025)).export(directory / "box.stl")
    viewpoints = {"camera": {"anywhere": {"distance": [0.5, 0.6], "elevation_deg": [50, 80], "off_centre": 0.02}}}
    scene = {
        "camera": {"mount": "flange"},
        "parts": {"box": {"mesh": "box.stl", "units": "m", "area": [0.2, 0.2], "rest": "stable", "count": [1, 2]}},
        "transform_sets": {"views": dict.fromkeys("abcd", viewpoints)},
        "clutter": {"count": [0, 0]},
    }
    (directory / "cell.yaml").write_text(json.dumps(scene))
    return get_harness(directory / "cell.yaml")


def estimate_with_moved_part(harness, moved_view_index):
    """Return the best estimate of a single part that is 12 cm away in one view."""
    views = []
    for view_index, view in enumerate(harness.sample_group(0)):
        item = next(item for item in view.frame.items if item.mesh == "box")
        offset = (0.06 if view_index == moved_view_index else -0.06, 0, 0)
        pose = make_pose(item.world_from_mesh[:3, :3], item.world_from_mesh[:3, 3] * (0, 0, 1) + offset)
        views.append(replace(view, frame=replace(view.frame, items=(replace(item, world_from_mesh=pose),))))
    return next(estimate for estimate in harness.estimate_all(views) if len(estimate.inlier_views) == 3)


def test_pose_that_a_later_view_confirms_is_accepted(harness):
    assert estimate_with_moved_part(harness, moved_view_index=1).accepted


def test_part_that_moved_before_the_last_view_is_inconsistent(harness):
    estimate = estimate_with_moved_part(harness, moved_view_index=3)
    assert (estimate.verdict, estimate.cause) == ("inconsistent", "motion")
