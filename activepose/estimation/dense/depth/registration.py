"""The test that a depth image is registered to its color image, by comparing depth steps with color edges."""

import cv2
import numpy as np

from activepose.geometry.edge_orientations import compute_edge_orientations, compute_orientation_field
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array

_WIDTH = 256  # In pixels, as are the other lengths in the image.
_HOLE_RADIUS = 3
_MIN_STEP = 0.012  # Of the depth.
_MIN_STEP_SIGMAS = 8
_MIN_STEP_FRACTION = 0.6  # Of the depth range in a wider window. A slanted surface has less.
_ORIENTATION_BIN_COUNT = 4
_POINTS_PER_BIN = 60
_MIN_POINTS_PER_BIN = 25
_NEAR_SHIFTS = np.arange(-2, 3)
_SHIFTS = np.arange(-30, 31, 2)
_SCALES = np.exp(0.025 * np.arange(-20, 21))
_SUFFICIENT_SCORE = 0.36  # With this score at no displacement, nothing else is tried.
_PEAK_SCORE = 0.2  # With this one, only the scales within `_NEAR_LOG_SCALE` are.
_NEAR_LOG_SCALE = 0.08
_MIN_DISPLACED_SCORE = 0.24
_MIN_SCORE_RATIO = 1.45
_KERNEL_3X3 = np.ones((3, 3), np.uint8)


def find_registration_error(pyramid: ImagePyramid) -> str | None:
    """Search the translations and scales of the depth image for one at which its steps fit the color edges far better.

    Args:
        pyramid: An image with a `depth_map`.

    Returns:
        A description of the displacement, or None if there is none or the image has too few depth steps to tell.
    """
    depth_map = pyramid.depth_map
    assert depth_map is not None
    pixel_size = max(1.0, pyramid.camera.width / _WIDTH)
    camera = pyramid.camera.resize_to(*(max(1, round(side / pixel_size)) for side in pyramid.camera.size))
    steps = _find_depth_steps(depth_map.resample_depth(camera), depth_map.compute_noise_sigma(1.0))
    if steps is None:
        return None
    pixels, orientations = steps
    field = compute_orientation_field(pyramid.warp_to_camera(camera))
    aligned_score = float(_score_shifts(field, pixels, orientations, _NEAR_SHIFTS).max())
    if aligned_score >= _SUFFICIENT_SCORE:
        return None
    center = np.array([[camera.cx], [camera.cy]])
    # A peak at no displacement rules out a very different scale, and those take most of the time.
    scales = _SCALES[np.abs(np.log(_SCALES)) < (_NEAR_LOG_SCALE if aligned_score >= _PEAK_SCORE else np.inf)]
    scores = np.array(
        [_score_shifts(field, center + scale * (pixels - center), orientations, _SHIFTS) for scale in scales]
    )
    if scores.max() < max(_MIN_DISPLACED_SCORE, _MIN_SCORE_RATIO * aligned_score):
        return None
    scale_index, row, column = np.unravel_index(scores.argmax(), scores.shape)
    shift_x, shift_y = pixel_size * _SHIFTS[[column, row]]
    return (
        f"the depth is not aligned to the color image: its edges fit after a shift of ({shift_x:.0f}, {shift_y:.0f}) "
        f"pixels and a scale of {scales[scale_index]:.2f}. Register the depth to the color camera, and capture both "
        "at the same time"
    )


def _find_depth_steps(depth: Array, noise_coefficient: float) -> tuple[Array, Array] | None:
    """Return (2, n) pixels on depth steps and their (n, 2) doubled angles, equally many for each orientation."""
    for _ in range(_HOLE_RADIUS):  # A projector's shadow falls on the farther surface.
        depth = np.where(depth > 0, depth, cv2.dilate(depth, _KERNEL_3X3))
    depth = cv2.medianBlur(depth, 3)
    steps = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, _KERNEL_3X3)
    wide_kernel = np.ones((7, 7), np.uint8)
    nearest = cv2.erode(depth, wide_kernel)
    min_steps = np.maximum(_MIN_STEP * nearest, _MIN_STEP_SIGMAS * noise_coefficient * nearest * nearest)
    is_step = (steps > np.maximum(min_steps, _MIN_STEP_FRACTION * (cv2.dilate(depth, wide_kernel) - nearest))) & (
        nearest > 0
    )
    orientations = compute_edge_orientations(depth, is_step, 7)
    angles = np.arctan2(orientations[:, 1], orientations[:, 0])
    bins = np.rint(angles * (_ORIENTATION_BIN_COUNT / (2 * np.pi))).astype(int) % _ORIENTATION_BIN_COUNT
    # Edges of one orientation alone could fit an unrelated line by chance.
    members = [np.flatnonzero(bins == index) for index in range(_ORIENTATION_BIN_COUNT)]
    if min(map(len, members)) < _MIN_POINTS_PER_BIN:
        return None
    indices = np.concatenate(
        [member[np.arange(_POINTS_PER_BIN) * len(member) // _POINTS_PER_BIN] for member in members]
    )
    return np.argwhere(is_step)[indices].T[::-1], orientations[indices]


def _score_shifts(field: Array, pixels: Array, orientations: Array, shifts: Array) -> Array:
    """Return the (k, k) mean agreement of the orientations, for (k,) evenly spaced `shifts` along y and x."""
    radius = int(shifts[-1])
    height, width = field.shape[:2]
    columns, rows = np.rint(pixels).astype(int)
    is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    padded = cv2.copyMakeBorder(field, radius, radius, radius, radius, cv2.BORDER_CONSTANT)
    stride = int(shifts[1] - shifts[0])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * radius + 1,) * 2, axis=(0, 1))[
        ..., ::stride, ::stride
    ]
    scores = np.tensordot(orientations[is_inside], windows[rows[is_inside], columns[is_inside]], 2)
    return np.asarray(scores / max(np.count_nonzero(is_inside), 0.6 * len(is_inside)))
