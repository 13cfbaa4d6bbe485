"""A measured depth image without lens distortion, with its noise level and its dominant plane."""

import math
from functools import cached_property

import cv2
import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.planes import fit_dominant_plane
from activepose.geometry.poses import Array

_NOISE_BASELINE_ANGLE = 0.008  # In radians. A stereo matcher's errors are correlated over less than this.
_NOISE_SAMPLE_FRACTION = 0.7  # The larger second differences come from edges.
_TRIMMED_MEAN_PER_SIGMA = 1.16  # Of the magnitudes of that fraction of the second differences of Gaussian noise.
_PLANE_SAMPLE_COUNT = 1500
_PLANE_RELATIVE_TOLERANCE = 0.003  # Of the depth. It allows for a sensor's warp.
_MIN_PLANE_FRACTION = 0.15
_MAX_SLOPE = 4.0  # The tangent of the largest angle between a valid normal and the optical axis.


class DepthMap:
    """An undistorted depth image. It is never interpolated, since that would invent points between two surfaces.

    Args:
        depth: (height, width) z in meters, with 0 for no measurement.
        camera: The camera of `depth`, with its distortion.

    Attributes:
        depth: (height, width) float32 z in meters in `camera`, with 0 for no measurement.
        camera: The pinhole camera.
    """

    def __init__(self, depth: Array, camera: Camera) -> None:
        self.camera = camera.to_pinhole()
        self.depth = undistort_depth(np.array(depth, np.float32), camera)

    def resample_depth(self, target_camera: Camera) -> Array:
        """Return the nearest measurement for each pixel of a pinhole camera with the same pose, or 0 if it has none."""
        camera = self.camera
        x, y = compute_ray_slopes(target_camera)
        columns = np.rint(x * camera.fx + camera.cx).astype(np.intp)
        rows = np.rint(y * camera.fy + camera.cy).astype(np.intp)
        depth: Array = self.depth.take(rows[:, None] * camera.width + columns, mode="clip")
        depth[(rows < 0) | (rows >= camera.height)] = 0
        depth[:, (columns < 0) | (columns >= camera.width)] = 0
        return depth

    def compute_noise_sigma(self, depth: float) -> float:
        """Return the standard deviation of a measurement at `depth`, in meters, as estimated from this image."""
        return self._noise_coefficient * depth**2

    @cached_property
    def support_plane(self) -> Array | None:
        """The largest plane as (4,) coefficients in the camera frame, or None if none covers 15% of the measurements.

        Its dot product with a homogeneous point is that point's height in meters, which is positive for the camera.
        """
        stride = max(1, math.isqrt(self.depth.size // _PLANE_SAMPLE_COUNT))
        rows, columns = (stride * indices for indices in np.nonzero(self.depth[::stride, ::stride]))
        points = unproject_depth(self.depth, self.camera, rows, columns).T
        depths = points[:, 2]
        tolerances = np.hypot(2 * self._noise_coefficient * depths**2, _PLANE_RELATIVE_TOLERANCE * depths)
        return fit_dominant_plane(points, tolerances, _MIN_PLANE_FRACTION)

    @cached_property
    def _noise_coefficient(self) -> float:
        """The standard deviation of the inverse depth, which is constant under triangulation and linear on a plane."""
        stride = max(1, round(_NOISE_BASELINE_ANGLE * self.camera.fx))
        samples = self.depth[::stride, ::stride]
        inverse_depths = 1 / np.where(samples > 0, samples, np.nan)
        differences = np.abs(np.concatenate([np.diff(inverse_depths, 2, axis).ravel() for axis in (0, 1)]))
        differences = np.sort(differences[np.isfinite(differences)])
        differences = differences[: round(_NOISE_SAMPLE_FRACTION * len(differences))]
        return float(differences.sum()) / max(1, len(differences)) / _TRIMMED_MEAN_PER_SIGMA


def compute_ray_slopes(camera: Camera) -> tuple[Array, Array]:
    """Return x / z for each column and y / z for each row of a pinhole `camera`."""
    return (np.arange(camera.width) - camera.cx) / camera.fx, (np.arange(camera.height) - camera.cy) / camera.fy


def unproject_depth(depth: Array, camera: Camera, rows: Array, columns: Array) -> Array:
    """Return the (3, n) camera-frame points of a pinhole `camera`'s `depth` image at (n,) `rows` and `columns`."""
    z = depth[rows, columns]
    return np.array([(columns - camera.cx) / camera.fx * z, (rows - camera.cy) / camera.fy * z, z])


def fill_holes(depth: Array) -> Array:
    """Return a float32 `depth` image with its small holes filled from their neighbors, after a median filter."""
    counts = cv2.blur((depth > 0).astype(np.float32), (5, 5))
    means = cv2.blur(depth, (5, 5)) / np.maximum(counts, 0.01)
    return cv2.medianBlur(np.where(depth > 0, depth, means * (counts > 0.01)), 3)


def compute_depth_normals(depth: Array, camera: Camera, rows: Array, columns: Array, step: int) -> tuple[Array, Array]:
    """Estimate surface normals by finite differences. Van Albada's limiter ignores the side that crosses an edge.

    Args:
        depth: (height, width) z in meters, with 0 for no measurement.
        camera: Its pinhole camera.
        rows: (n,) rows of pixels that have a measurement.
        columns: (n,) columns of those pixels.
        step: The distance of the neighbors, in pixels.

    Returns:
        The (3, n) unit normals in the camera frame, which face the camera, and the (n,) mask of the reliable ones.
    """
    padded = cv2.copyMakeBorder(depth, step, step, step, step, cv2.BORDER_CONSTANT)
    width = padded.shape[1]
    indices = (rows + step) * width + columns + step
    z = padded.take(indices)
    offsets = np.array([[step], [step * width]])
    scales = np.array([[camera.fx / step], [camera.fy / step]]) / z
    forward = (padded.take(indices + offsets) - z) * scales
    backward = (z - padded.take(indices - offsets)) * scales
    forward_weights = backward * backward + 1
    backward_weights = forward * forward + 1
    slope_x, slope_y = (forward * forward_weights + backward * backward_weights) / (forward_weights + backward_weights)
    is_reliable = np.minimum(forward_weights, backward_weights).max(axis=0) < 1 + _MAX_SLOPE**2
    normal_z = -1 - slope_x * (columns - camera.cx) / camera.fx - slope_y * (rows - camera.cy) / camera.fy
    normals = np.array([slope_x, slope_y, normal_z])
    return normals / np.sqrt(np.einsum("in,in->n", normals, normals)), is_reliable
