"""OpenCV's camera model: x right, y down, z forward, and pixel (0, 0) at the center of the first pixel."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike

from activepose.geometry.poses import Array

MAX_IMAGE_SIDE = 8192
DISTORTION_COEFFICIENT_COUNTS = (0, 4, 5, 8, 12, 14)
_MIN_BILINEAR_SCALE = 0.75  # Below this scale, bilinear sampling skips pixels and aliases.


@dataclass(frozen=True)
class Camera:
    """An image size and intrinsics, in pixels.

    The constructor validates nothing, since a crop may exclude the principal point. See `check_camera`.

    Attributes:
        width: Image width.
        height: Image height.
        fx: Focal length along x.
        fy: Focal length along y.
        cx: Principal point's x coordinate.
        cy: Principal point's y coordinate.
        distortion: k1, k2, p1, p2[, k3[, k4, k5, k6[, s1, s2, s3, s4[, tx, ty]]]], or empty for a pinhole camera.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()

    @classmethod
    def from_matrix(cls, K: ArrayLike, width: int, height: int, distortion: ArrayLike = ()) -> Camera:
        """Build a camera from an intrinsic matrix.

        Args:
            K: The (3, 3) matrix, or its nine elements in row-major order. Skew is ignored.
            width: Image width, in pixels.
            height: Image height, in pixels.
            distortion: Coefficients in OpenCV's order, in an array of any shape.
        """
        fx, _, cx, _, fy, cy = np.asarray(K, float).reshape(9)[:6].tolist()
        coefficients = tuple(np.asarray(distortion, float).ravel().tolist())
        return cls(width=int(width), height=int(height), fx=fx, fy=fy, cx=cx, cy=cy, distortion=coefficients)

    @classmethod
    def from_crop_center(cls, point_in_camera: Array, pixel_size: float, side_pixels: int) -> Camera:
        """Build the pinhole camera of a square crop that is centered on a point.

        Args:
            point_in_camera: (3,) crop center in the camera frame, in meters.
            pixel_size: The length that one pixel spans at the point's depth, in meters.
            side_pixels: The crop's width and height.
        """
        x, y, z = point_in_camera.tolist()
        focal_length = z / pixel_size
        center = (side_pixels - 1) / 2
        return cls(
            width=side_pixels,
            height=side_pixels,
            fx=focal_length,
            fy=focal_length,
            cx=center - x / pixel_size,
            cy=center - y / pixel_size,
        )

    @property
    def size(self) -> tuple[int, int]:
        """The width and height, in pixels."""
        return self.width, self.height

    @property
    def K(self) -> Array:
        """The (3, 3) intrinsic matrix, which maps points in the camera frame to homogeneous pixels."""
        return np.array([[self.fx, 0.0, self.cx], [0.0, self.fy, self.cy], [0.0, 0.0, 1.0]])

    @property
    def opencv_intrinsics(self) -> tuple[Array, Array]:
        """The `cameraMatrix` and `distCoeffs` arguments of OpenCV's functions."""
        return self.K, np.array(self.distortion or (0.0,) * 4, float)

    def resize_to(self, width: int, height: int) -> Camera:
        """Return the camera of this camera's image after `cv2.resize` to `width` by `height` pixels."""
        scale_x = width / self.width
        scale_y = height / self.height
        # The fixed point of the scaling is the image corner, at (-0.5, -0.5).
        return Camera(
            width=width,
            height=height,
            fx=self.fx * scale_x,
            fy=self.fy * scale_y,
            cx=(self.cx + 0.5) * scale_x - 0.5,
            cy=(self.cy + 0.5) * scale_y - 0.5,
            distortion=self.distortion,
        )

    def crop_to(self, left: float, top: float, width: int, height: int) -> Camera:
        """Return the camera of the crop whose first pixel is (`left`, `top`). It may extend outside the image."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def to_pinhole(self) -> Camera:
        """Return this camera without lens distortion."""
        return replace(self, distortion=())

    def project(self, points_in_camera: ArrayLike) -> Array:
        """Project points with the pinhole model. Distortion is ignored.

        Args:
            points_in_camera: (..., 3) points in the camera frame, with z > 0.

        Returns:
            (..., 2) pixel coordinates.
        """
        points = np.asarray(points_in_camera)
        return points[..., :2] / points[..., 2:] * (self.fx, self.fy) + (self.cx, self.cy)

    def unproject_pixels(self, pixels: ArrayLike | None = None) -> Array:
        """Back-project pixels with the pinhole model. Distortion is ignored.

        Args:
            pixels: (..., 2) pixel coordinates. The default is the whole (height, width, 2) grid.

        Returns:
            (..., 3) points on the plane z = 1 in the camera frame.
        """
        if pixels is None:
            pixels = np.indices((self.width, self.height)).T
        normalized = (np.asarray(pixels) - (self.cx, self.cy)) / (self.fx, self.fy)
        return np.concatenate([normalized, np.ones_like(normalized[..., :1])], axis=-1)


@lru_cache(maxsize=16)
def compute_grid_centers(width: int, height: int, stride: int) -> Array:
    """Compute the center of each `stride` by `stride` cell of a grid over an image.

    Returns:
        (cell_count, 2) pixel coordinates in row-major order. The array is cached, and so read-only.
    """
    cell_indices = np.indices((width // stride, height // stride)).T.reshape(-1, 2)
    centers = (cell_indices + 0.5) * stride - 0.5
    centers.flags.writeable = False
    return centers


def undistort_image(image: Array, camera: Camera, target_camera: Camera | None = None) -> Array:
    """Remove lens distortion and resample an image to a pinhole camera with the same pose.

    Args:
        image: (height, width, ...) image from `camera`.
        camera: The source camera, with its distortion.
        target_camera: The output's size and intrinsics; its distortion is ignored. The default is `camera`.

    Returns:
        The resampled image. Pixels outside the source's field of view are zero.

    Raises:
        ValueError: The image's size is not the camera's.
    """
    if image.shape[:2] != (camera.height, camera.width):
        raise ValueError(
            f"the image is {image.shape[1]}x{image.shape[0]}, but the camera is {camera.width}x{camera.height}"
        )
    pinhole = (target_camera or camera).to_pinhole()
    if pinhole.fx < _MIN_BILINEAR_SCALE * camera.fx or pinhole.fy < _MIN_BILINEAR_SCALE * camera.fy:
        width = max(1, round(camera.width * min(1.0, pinhole.fx / camera.fx)))
        height = max(1, round(camera.height * min(1.0, pinhole.fy / camera.fy)))
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        camera = camera.resize_to(width, height)
    map_x, map_y = compute_undistortion_maps(camera, pinhole)
    return cv2.remap(image, map_x, map_y, cv2.INTER_LINEAR)


def is_valid_camera_image(image: Array, camera: Camera) -> bool:
    """Return whether `image` is a (camera.height, camera.width, 3) uint8 array."""
    return image.shape == (camera.height, camera.width, 3) and image.dtype == np.uint8


def check_camera(camera: Camera) -> None:
    """Check that `camera` could describe the full image of a physical camera.

    Raises:
        ValueError: The size, focal lengths, principal point or distortion are invalid. The message is a clause for
            the caller to prefix with the file and field.
    """
    size = f"{camera.width}x{camera.height}"
    if not (1 <= camera.width <= MAX_IMAGE_SIDE and 1 <= camera.height <= MAX_IMAGE_SIDE):
        raise ValueError(f"the image size is {size}, but each side must be from 1 to {MAX_IMAGE_SIDE} pixels")
    for name, focal_length in (("fx", camera.fx), ("fy", camera.fy)):
        if not 0 < focal_length < math.inf:
            raise ValueError(f"the focal length {name} is {focal_length:g}, but must be a positive number of pixels")
    if not (-0.5 <= camera.cx <= camera.width - 0.5 and -0.5 <= camera.cy <= camera.height - 0.5):
        raise ValueError(
            f"the principal point cx, cy = {camera.cx:g}, {camera.cy:g} lies outside the {size} image. "
            "Give the image size at which the camera was calibrated"
        )
    _check_distortion(camera)


def _check_distortion(camera: Camera) -> None:
    coefficients = list(camera.distortion)
    # Decimal commas split each coefficient of a YAML list into two integers.
    if np.count_nonzero(coefficients) > 2 and all(value % 1 == 0 for value in coefficients):
        raise ValueError(f"the distortion coefficients {coefficients} are all integers. Use decimal points, not commas")
    if len(coefficients) not in DISTORTION_COEFFICIENT_COUNTS:
        raise ValueError(
            f"there are {len(coefficients)} distortion coefficients, but OpenCV's model takes 4, 5, 8, 12 or 14, "
            "in the order k1, k2, p1, p2, k3"
        )
    if not np.isfinite(coefficients).all():
        raise ValueError(f"the distortion coefficients {coefficients} must all be finite numbers")
    if any(coefficients) and not _is_distortion_invertible(camera):
        raise ValueError(
            f"the distortion {coefficients} is not invertible inside the image, so images cannot be undistorted. "
            "Calibrate again with the target in the image's corners too, or with fewer coefficients"
        )


@lru_cache(maxsize=4)
def compute_undistortion_maps(camera: Camera, pinhole: Camera) -> tuple[Array, Array]:
    """Compute, for each pixel of `pinhole`, its x and y coordinates in the distorted image of `camera`."""
    matrix, distortion = camera.opencv_intrinsics
    return cv2.initUndistortRectifyMap(matrix, distortion, np.eye(3), pinhole.K, pinhole.size, cv2.CV_32FC1)


def _is_distortion_invertible(camera: Camera) -> bool:
    """Return whether the distortion's Jacobian preserves orientation throughout the undistorted image.

    Barrel distortion moves the raw image's corners outside that image. Calibrations often diverge there, harmlessly.
    """
    map_x, map_y = compute_undistortion_maps(camera, camera.to_pinhole().resize_to(256, 256))
    dx_dv, dx_du = np.gradient(map_x.astype(float))
    dy_dv, dy_du = np.gradient(map_y.astype(float))
    return bool(((dx_du > 0) & (dx_du * dy_dv > dx_dv * dy_du)).all())
