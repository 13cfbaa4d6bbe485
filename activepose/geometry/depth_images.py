"""A measured depth image with its scale, and the checks of it that need no pose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import cv2
import numpy as np

from activepose.errors import UserError
from activepose.geometry.cameras import Camera, compute_undistortion_maps
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array

_SATURATED_LEVEL = 0xFFFF  # Some sensors mark an invalid pixel of a 16-bit image with it.
_BACKGROUND_VALUE = 1e9  # Renderers mark the background of a floating-point image with a larger value.
_MIN_RANGE_METERS = 0.02
_MAX_RANGE_METERS = 10.0
_MIN_PART_PIXELS = 4  # Extends the range to where the largest part spans this many pixels.
_RANGE_SAMPLE_COUNT = 4096


@dataclass(frozen=True, eq=False)
class DepthImage:
    """The z coordinate of each pixel of a color image, as a sensor or a file gives it.

    Zero, a negative value, NaN, infinity, and 65535 in a uint16 image all mean no measurement.

    Attributes:
        values: (height, width) or (height, width, 1) integers of at least 16 bits, or floats.
        scale: Meters per unit, such as 0.001 for millimeters. Integers require it. For floats, None means meters.

    Raises:
        UserError: If `values` has another shape or dtype, or `scale` is missing or not positive.
    """

    values: Array
    scale: float | None = None

    def __post_init__(self) -> None:
        values = self.values
        if not isinstance(values, np.ndarray):
            raise UserError(f"depth must be a NumPy array, got {type(values).__name__}.")
        if values.ndim < 2 or values.shape[2:] not in ((), (1,)) or not values.size:
            raise UserError(
                f"depth has shape {values.shape}, expected (height, width). A colorized image or a point cloud is not "
                "a depth image: use the sensor's raw z values."
            )
        if values.dtype.kind not in "fiu" or values.dtype.itemsize < 2:
            raise UserError(
                f"depth has dtype {values.dtype}, expected 16-bit integers or floats. An 8-bit image is only a "
                "visualization: use the sensor's raw z values."
            )
        if self.scale is None and values.dtype.kind != "f":
            raise UserError(
                f"depth has dtype {values.dtype} and no scale, so its unit is unknown. Give the scale in meters per "
                "unit, such as 0.001 for millimeters, or floats in meters.",
                parameters=["depth_scale"],
            )
        if self.scale is not None:
            check_depth_scale(self.scale)
        object.__setattr__(self, "values", values.reshape(values.shape[:2]))

    @cached_property
    def meters(self) -> Array:
        """(height, width) float32 z in meters, with 0 for no measurement."""
        values = np.ma.filled(self.values, 0)
        # A float64 limit, since it would overflow float16.
        limit = _SATURATED_LEVEL if values.dtype.name == "uint16" else np.float64(_BACKGROUND_VALUE)
        is_in_range = values.min() >= 0 and values.max() < limit  # Far faster than the masks. NaN fails it.
        measured_values = values.copy() if is_in_range else np.where((values > 0) & (values < limit), values, 0)
        scaled_values = measured_values if self.scale is None else np.multiply(measured_values, self.scale, dtype=float)
        return scaled_values.astype(np.float32, order="C", copy=False)


def check_depth_scale(scale: float) -> None:
    """Raise `UserError` unless `scale` is a positive finite number."""
    if not (isinstance(scale, Real) and 0 < float(scale) < math.inf):
        raise UserError(
            f"the depth scale must be a positive number of meters per unit, got {scale!r}.", parameters=["depth_scale"]
        )


def find_depth_error(depth: Array, camera: Camera, part_meshes: Sequence[Mesh]) -> str | None:
    """Check that a depth image has its color image's size, and values at which the parts could be imaged.

    Args:
        depth: (height, width) z in meters, with 0 for no measurement.
        camera: The color camera.
        part_meshes: The meshes of the scene's parts, in meters.

    Returns:
        A description of the first error, or None.
    """
    height, width = depth.shape
    if (width, height) != camera.size:
        return (
            f"the depth is {width}x{height} and the color image is {camera.width}x{camera.height}, so they are not "
            "aligned. Register the depth to the color camera: resizing it is not sufficient"
        )
    measured = depth[depth > 0]
    if not measured.size:
        return None
    nearest, median = np.quantile(measured[:: math.ceil(measured.size / _RANGE_SAMPLE_COUNT)], (0.01, 0.5))
    part_diameters = [2 * mesh.radius for mesh in part_meshes]
    min_range = min(_MIN_RANGE_METERS, *part_diameters)
    max_range = max(_MAX_RANGE_METERS, camera.fx * max(part_diameters) / _MIN_PART_PIXELS)
    if median < min_range or nearest > max_range:
        return (
            f"the median depth is {median:.3g} m, outside the range of {min_range:.3g} to {max_range:.3g} m for these "
            "parts, so its unit is wrong. Correct the depth scale"
        )
    return None


def undistort_depth(depth: Array, camera: Camera, target_camera: Camera | None = None) -> Array:
    """Resample depth as `undistort_image` does, but by nearest neighbor, which never mixes two surfaces."""
    if not camera.distortion and target_camera is None:
        return depth
    map_x, map_y = compute_undistortion_maps(camera, (target_camera or camera).to_pinhole())
    return cv2.remap(depth, map_x, map_y, cv2.INTER_NEAREST)
