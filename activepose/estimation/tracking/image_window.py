"""The region of an image around one object, so that the cost of a frame does not depend on the image's size."""

import numpy as np

from activepose.estimation.observation import Observation
from activepose.geometry.cameras import undistort_image
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array

_ALIGNMENT_PIXELS = 32  # Successive frames then share a window, and so its cached undistortion map.


def create_window_pyramid(observation: Observation, center: Array, radius: float) -> ImagePyramid | None:
    """Undistort only the square around a point.

    Args:
        observation: The view.
        center: (3,) point in the camera frame, in meters, with z > 0.
        radius: Half the square's side at that depth, in meters.

    Returns:
        The part of the square that is inside the image, with its depth, or None if no part is.
    """
    camera = observation.observed.camera
    corners = camera.project(center + np.outer((-radius, radius), (1, 1, 0)))
    aligned_corners = _ALIGNMENT_PIXELS * (np.floor(corners / _ALIGNMENT_PIXELS) + np.array([[0], [1]]))
    (left, top), (right, bottom) = aligned_corners.clip(0, camera.size).astype(int).tolist()
    if left == right or top == bottom:
        return None
    window_camera = camera.to_pinhole().crop_to(left, top, right - left, bottom - top)
    depth = observation.depth
    if any(camera.distortion):
        image = undistort_image(observation.rgb, camera, window_camera)
        depth = None if depth is None else undistort_depth(depth, camera, window_camera)
    else:
        image = observation.rgb[top:bottom, left:right]
        depth = None if depth is None else depth[top:bottom, left:right]
    return ImagePyramid(image, window_camera, depth)
