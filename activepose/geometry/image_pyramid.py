"""An undistorted image pyramid, for resampling one image at any scale without aliasing."""

import cv2
import numpy as np

from activepose.geometry.cameras import Camera, undistort_image
from activepose.geometry.depth_map import DepthMap
from activepose.geometry.poses import Array

_MAX_DOWNSAMPLING_FACTOR = 1.8  # Bilinear sampling aliases little up to this factor.


class ImagePyramid:
    """An undistorted copy of an image, with half-resolution levels that are built on demand.

    Args:
        image: (height, width, ...) image from `camera`.
        camera: The source camera, with its distortion.
        depth: (height, width) z in meters, registered to `image`, with 0 for no measurement.

    Attributes:
        camera: The pinhole camera of the full-resolution level.
        depth_map: The undistorted `depth`, or None.
    """

    def __init__(self, image: Array, camera: Camera, depth: Array | None = None) -> None:
        self.camera = camera.to_pinhole()
        self.depth_map = None if depth is None else DepthMap(depth, camera)
        undistorted = undistort_image(image, camera) if any(camera.distortion) else image.copy()
        self._levels = [(undistorted, self.camera)]

    def get_level(self, focal_length: float) -> tuple[Array, Camera]:
        """Return the image and camera of the finest level that resamples to `focal_length` pixels without aliasing."""
        index = 0
        image, camera = self._levels[0]
        while camera.fx > _MAX_DOWNSAMPLING_FACTOR * focal_length and min(camera.size) >= 4:
            index += 1
            if index == len(self._levels):
                self._levels.append(_resize_with_camera(image, camera, camera.width // 2, camera.height // 2))
            image, camera = self._levels[index]
        return image, camera

    def resize_image(self, scale: float) -> tuple[Array, Camera]:
        """Resize the full-resolution level by `scale`, and return the image with its camera."""
        image, camera = self._levels[0]
        width = max(1, round(scale * camera.width))
        height = max(1, round(scale * camera.height))
        return _resize_with_camera(image, camera, width, height)

    def warp_to_camera(self, target_camera: Camera) -> Array:
        """Resample to a pinhole camera with the same pose. Pixels outside the source's field of view are zero."""
        image, camera = self.get_level(target_camera.fx)
        return resample_image(image, camera, target_camera)

    def contains_points(self, points_in_camera: Array, margin: float = 0.0) -> Array:
        """Test which points project inside the image.

        Args:
            points_in_camera: (..., 3) points in the camera frame.
            margin: The minimum distance from the image border, in pixels.

        Returns:
            (...) boolean mask, false for points behind the camera.
        """
        is_in_front = points_in_camera[..., 2:] > 0
        pixels = self.camera.project(np.where(is_in_front, points_in_camera, 1.0))
        max_pixel = np.subtract(self.camera.size, 1 + margin)
        return np.asarray((is_in_front & (pixels >= margin) & (pixels <= max_pixel)).all(-1))


def resample_image(
    image: Array,
    source_camera: Camera,
    target_camera: Camera,
    interpolation: int = cv2.INTER_LINEAR,
    border_value: float = 0,
) -> Array:
    """Resample an image between two pinhole cameras with the same pose.

    Args:
        image: (height, width, ...) image from `source_camera`.
        source_camera: The input's intrinsics.
        target_camera: The output's size and intrinsics.
        interpolation: An OpenCV interpolation flag.
        border_value: The value of pixels outside the source's field of view.

    Returns:
        The image as `target_camera` would capture it.
    """
    scale_x = source_camera.fx / target_camera.fx
    scale_y = source_camera.fy / target_camera.fy
    source_from_target = np.array(
        [
            [scale_x, 0, source_camera.cx - scale_x * target_camera.cx],
            [0, scale_y, source_camera.cy - scale_y * target_camera.cy],
        ]
    )
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, source_from_target, target_camera.size, flags=flags, borderValue=border_value)


def _resize_with_camera(image: Array, camera: Camera, width: int, height: int) -> tuple[Array, Camera]:
    interpolation = cv2.INTER_AREA if width < camera.width else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation), camera.resize_to(width, height)
