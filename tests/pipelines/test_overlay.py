"""The geometry of overlays."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from activepose import Camera, Estimate, load_scene
from activepose.estimation.group_inputs import build_observations
from activepose.geometry.poses import make_pose, make_rotation_from_vector, transform_points
from activepose.pipelines.overlay import ACCEPTED_COLOR, REJECTED_COLOR, OverlayRenderer

CAMERA = Camera(width=640, height=480, fx=500, fy=500, cx=319.5, cy=239.5)
BACKGROUND = np.zeros((480, 640, 3), np.uint8)


@pytest.fixture(scope="module")
def scene():
    return load_scene("reference")


@pytest.fixture(scope="module")
def draw_overlay(scene):
    with OverlayRenderer(scene) as renderer:
        yield lambda camera, estimates: renderer.draw_estimates(
            BACKGROUND, build_observations(BACKGROUND, camera)[0].observed, estimates
        )


def make_estimate(scene, center_in_radii, verdict="accepted"):
    mesh = scene.parts["peg"].mesh
    rotation = make_rotation_from_vector((0.9, 0.5, 0.2))
    pose = make_pose(rotation, np.multiply(center_in_radii, mesh.radius) - rotation @ mesh.center)
    return Estimate(part="peg", reference="camera", frame_from_part=pose, verdict=verdict)


def find_color_pixels(overlay, color):
    return np.argwhere(np.abs(overlay.astype(int) - color).max(axis=2) < 70)[:, ::-1]


@pytest.mark.parametrize("distortion", [(), (-0.25, 0.08, 0.002, 0.001)])
def test_outline_bounds_the_projected_mesh(scene, draw_overlay, distortion):
    camera = replace(CAMERA, distortion=distortion)
    estimate = make_estimate(scene, (1.5, 0.9, 4.5))
    points = transform_points(estimate.frame_from_part, scene.parts["peg"].mesh.vertices)
    expected = cv2.projectPoints(points, np.zeros(3), np.zeros(3), *camera.opencv_intrinsics)[0].reshape(-1, 2)
    pixels = find_color_pixels(draw_overlay(camera, [estimate]), ACCEPTED_COLOR)
    assert pixels.min(axis=0) == pytest.approx(expected.min(axis=0), abs=2)
    assert pixels.max(axis=0) == pytest.approx(expected.max(axis=0), abs=2)
    assert not BACKGROUND.any()


def test_only_accepted_estimates_occlude_outlines(scene, draw_overlay):
    far = make_estimate(scene, (0, 0, 7), "ambiguous")
    pixel_counts = [
        len(find_color_pixels(draw_overlay(CAMERA, estimates), REJECTED_COLOR))
        for estimates in ([far], [make_estimate(scene, (0, 0, 4)), far])
    ]
    assert pixel_counts[1] < 0.6 * pixel_counts[0]
    near = make_estimate(scene, (0, 0, 4), "unsupported")
    accepted = replace(far, verdict="accepted")
    alone, behind = (
        find_color_pixels(draw_overlay(CAMERA, [accepted, *others]), ACCEPTED_COLOR) for others in ([], [near])
    )
    assert len(behind) > 0.8 * len(alone)


@pytest.mark.parametrize("center_in_radii", [(0, 0, -5), (0, 0, 0), (50, 0, 5)])
def test_estimate_outside_the_view_is_not_drawn(scene, draw_overlay, center_in_radii):
    assert not draw_overlay(CAMERA, [make_estimate(scene, center_in_radii)]).any()
