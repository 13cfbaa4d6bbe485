"""Registration of a depth camera's image to a color camera."""

import math

import cv2
import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.distortion_maps import compute_distortion_maps
from activepose.geometry.poses import Array, Pose

_SAMPLES_PER_COLOR_PIXEL = 1.3  # Along each axis. The margin above 1 avoids gaps where parallax stretches a surface.


def register_depth(depth: Array, depth_camera: Camera, color_camera: Camera, color_from_depth: Pose) -> Array:
    """Reproject a depth image, keeping the nearest surface in each color pixel.

    Args:
        depth: (height, width) float32 z in meters in the depth camera's frame, with 0 for no measurement.
        depth_camera: The intrinsics of `depth`.
        color_camera: The intrinsics of the result, including its distortion.
        color_from_depth: (4, 4) pose of the depth camera, in meters.

    Returns:
        float32 z in meters in the color camera's frame, at its size, with 0 where no measurement projects.
    """
    factor = max(1.0, _SAMPLES_PER_COLOR_PIXEL * color_camera.fx / depth_camera.fx)
    size = (math.ceil(factor * depth_camera.width), math.ceil(factor * depth_camera.height))
    upsampled_depth = cv2.resize(undistort_depth(depth, depth_camera), size, interpolation=cv2.INTER_NEAREST_EXACT)
    source = depth_camera.resize_to(*size)
    target, map_x, map_y = compute_distortion_maps(color_camera)

    # `cv2.registerDepth` is not used: in OpenCV 5.1 it corrupts the heap.
    homography = (target.K @ color_from_depth[:3, :3] @ np.linalg.inv(source.K)).astype(np.float32)
    epipole = (target.K @ color_from_depth[:3, 3]).astype(np.float32)
    rows, columns = (np.arange(length, dtype=np.float32) for length in upsampled_depth.shape)
    x, y, z = (
        upsampled_depth * (a * columns + (b * rows + c)[:, None]) + offset
        for (a, b, c), offset in zip(homography, epipole, strict=True)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        x = np.rint(x / z)
        y = np.rint(y / z)
    is_visible = (upsampled_depth > 0) & (z > 0) & (x >= 0) & (x < target.width) & (y >= 0) & (y < target.height)
    pixel_indices = y[is_visible].astype(np.intp) * target.width + x[is_visible].astype(np.intp)
    z_buffer = np.full((target.height, target.width), np.inf, np.float32)
    np.minimum.at(z_buffer.ravel(), pixel_indices, z[is_visible])
    z_buffer[np.isinf(z_buffer)] = 0
    return cv2.remap(z_buffer, map_x, map_y, cv2.INTER_NEAREST)
