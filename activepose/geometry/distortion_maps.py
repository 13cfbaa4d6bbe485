"""The resampling maps that add lens distortion to a pinhole image."""

from functools import lru_cache

import cv2
import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array


@lru_cache(2)  # One entry for each camera of a stereo pair.
def compute_distortion_maps(camera: Camera) -> tuple[Camera, Array, Array]:
    """Return a pinhole camera that covers the field of view of `camera`, and the `cv2.remap` maps that distort it."""
    pixels = np.indices(camera.size, float).T  # (height, width, 2)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4)
    undistorted_pixels = cv2.undistortPoints(
        pixels.reshape(-1, 1, 2), *camera.opencv_intrinsics, P=camera.K, criteria=criteria
    ).reshape(pixels.shape)
    # The margins cover the bicubic kernel.
    top_left = np.floor(undistorted_pixels.min(axis=(0, 1))) - 2
    bottom_right = np.ceil(undistorted_pixels.max(axis=(0, 1))) + 3
    map_x, map_y = np.moveaxis(undistorted_pixels - top_left, 2, 0).astype(np.float32, order="C")
    left, top = top_left.tolist()
    width, height = (bottom_right - top_left).astype(int).tolist()
    return camera.to_pinhole().crop_to(left, top, width, height), map_x, map_y
