"""The test that an object's size in the color image is the one that its measured distance implies."""

import cv2
import numpy as np

from activepose.estimation.dense.depth.appearance import CHANCE_EDGE_AGREEMENT, find_contour_pixels
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.geometry.cameras import Camera
from activepose.geometry.edge_orientations import compute_orientation_field
from activepose.geometry.image_pyramid import resample_image
from activepose.geometry.poses import Array

_DIAMETER_PIXELS = 96
_SIDE = 128  # In pixels, as are the other lengths.
_MAX_POINT_COUNT = 120
_LOG_SCALES = np.array([0.0, -0.03, 0.03, -0.07, 0.07, -0.11, 0.11, -0.15, 0.15])
_TOLERATED_SCALE_COUNT = 3  # The first of those are no mismatch.
_SHIFT_RADIUS = 6
_MIN_SUPPORT_RATIO = 1.1
_MIN_SUPPORT_GAIN = 23.0  # In contour pixels. A thin part gains less than this from the edges of its shading.


def has_size_mismatch(hypothesis: MultiViewHypothesis) -> bool:
    """Return whether the contour fits the color edges far better after scaling by 7% or more, in the depth views.

    The part then has another size than its mesh, or the depth has a wrong scale. The fit itself tolerates either.
    """
    if not hypothesis.depth_views:
        return False
    supports = sum(
        (_measure_scaled_supports(hypothesis, view) for view in hypothesis.depth_views), np.zeros(len(_LOG_SCALES))
    )
    min_support = _MIN_SUPPORT_RATIO * max(0.0, supports[0]) + _MIN_SUPPORT_GAIN
    return bool(supports.argmax() >= _TOLERATED_SCALE_COUNT and supports.max() > min_support)


def _measure_scaled_supports(hypothesis: MultiViewHypothesis, view: int) -> Array:
    """Return for each of `_LOG_SCALES` the number of contour pixels on edges beyond chance, at the best shift."""
    consistency = hypothesis.inlier_views[view]
    comparison = consistency.depth
    assert comparison is not None
    solution = hypothesis.solution
    pixel_size = solution.diameter / _DIAMETER_PIXELS
    camera = Camera.from_crop_center(solution.get_center_in_camera(view), pixel_size, _SIDE)
    rendered = hypothesis.object_model.renderer.render_points(camera, solution.get_camera_from_body(view))
    is_contour, orientations = find_contour_pixels(rendered[..., 3] / np.float32(pixel_size))
    is_hidden = cv2.dilate(comparison.is_occluded.view(np.uint8), np.ones((3, 3), np.uint8))
    visible = np.flatnonzero(resample_image(is_hidden, comparison.camera, camera, cv2.INTER_NEAREST)[is_contour] == 0)
    stride = len(visible) // _MAX_POINT_COUNT + 1
    selected = visible[::stride]

    middle = (_SIDE - 1) / 2
    # A contour pixel's center is half a pixel inside the silhouette, which would make a thin part look larger.
    gradients = np.dstack(tuple(np.gradient((rendered[..., 3] > 0).astype(np.float32))))[is_contour]
    offsets = (np.argwhere(is_contour) - gradients)[selected] - middle
    pixels = middle + np.exp(_LOG_SCALES)[:, None, None] * offsets
    indices = np.rint(pixels).clip(_SHIFT_RADIUS, _SIDE - 1 - _SHIFT_RADIUS).astype(np.intp) @ (_SIDE, 1)
    shifts = np.arange(-_SHIFT_RADIUS, _SHIFT_RADIUS + 1)
    field = compute_orientation_field(consistency.prediction.pyramid.warp_to_camera(camera)).view(np.complex64)
    samples = field.take(indices[:, None] + (_SIDE * shifts[:, None] + shifts).reshape(-1, 1)).view(np.float32)
    agreements = (samples @ orientations[selected].ravel()).max(axis=1)
    return np.asarray(stride * (agreements - CHANCE_EDGE_AGREEMENT * len(selected)))
