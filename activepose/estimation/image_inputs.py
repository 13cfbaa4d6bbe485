"""Conversion of a caller's color and depth images, as arrays, Pillow images or files, to what an estimator takes."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from activepose.dataset.real_images import read_camera_image
from activepose.errors import UserError
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array
from activepose.io.depth_files import read_depth_file
from activepose.io.images import revert_tiff_orientation, to_rgb_array
from activepose.redaction import quote_value

type ImageInput = ArrayLike | Image.Image | Path | str

_MAX_CHANNEL_COUNT = 4
_MAX_12_BIT_VALUE = 0xFFF
_UNIT_RANGE_TOLERANCE = 1e-3


def convert_to_array(value: object, parameter: str) -> Array:
    """Convert an argument to a numeric array.

    Args:
        value: An array, a tensor or nested lists.
        parameter: The argument's name, for the error message.

    Returns:
        The array, which may share memory with `value`.

    Raises:
        UserError: If `value` is not a rectangular array of numbers.
    """
    try:
        array = np.asanyarray(value)
    except ValueError, TypeError, RuntimeError:
        array = None
    if array is None or array.dtype.kind not in "fiu":
        raise UserError(
            f"{parameter} must be an array of numbers, got {type(value).__name__} {quote_value(value)}.",
            parameters=[parameter],
        )
    return array


def load_rgb(image: ImageInput, calibrated_size: tuple[int, int] | None = None) -> Array:
    """Convert one image to 8-bit RGB. Alpha is discarded, and any EXIF orientation is ignored.

    Args:
        image: A file, a Pillow image, or a (height, width) or (height, width, channels) array of gray, RGB or RGBA
            values: uint8, uint16, or floats from 0 to 1.
        calibrated_size: The camera's width and height, if known.

    Returns:
        (height, width, 3) C-contiguous uint8 RGB image.

    Raises:
        UserError: If the file is unreadable, or the shape or the value range is invalid.
    """
    if isinstance(image, str | os.PathLike):
        return read_camera_image(Path(image), calibrated_size)
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        return to_rgb_array(revert_tiff_orientation(image))
    pixels = np.asarray(convert_to_array(image, "image"))
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] not in (1, 3, 4):
        is_channels_first = pixels.ndim == 3 and len(pixels) <= _MAX_CHANNEL_COUNT
        hint = " Move the channels last: image.transpose(1, 2, 0)." if is_channels_first else ""
        raise UserError(
            f"image has shape {pixels.shape}, expected (height, width) or (height, width, 1, 3 or 4).{hint}",
            parameters=["image"],
        )
    levels = _convert_to_uint8(np.atleast_3d(pixels)[..., :3])
    return np.ascontiguousarray(np.broadcast_to(levels, (*levels.shape[:2], 3)))


def load_depth(depth: ImageInput, depth_scale: float | None) -> Array:
    """Convert one depth image to meters.

    Args:
        depth: A depth file, a Pillow image or a (height, width) array.
        depth_scale: Meters per unit. Integers require it. For floats, None means meters.

    Returns:
        (height, width) float32 z in meters, with 0 for no measurement.

    Raises:
        UserError: If the file is unreadable, the shape or the dtype is invalid, or `depth_scale` is missing or invalid.
    """
    if isinstance(depth, str | os.PathLike):
        return read_depth_file(Path(depth), depth_scale).meters
    values = convert_to_array(depth, "depth")
    if depth_scale is None and values.dtype.kind != "f" and values.dtype.itemsize > 1:
        raise UserError(
            f"depth has dtype {values.dtype}, so it needs depth_scale in meters per unit, such as 0.001 for "
            "millimeters.",
            parameters=["depth_scale"],
        )
    return DepthImage(values, depth_scale).meters


def _convert_to_uint8(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    minimum = pixels.min()
    maximum = pixels.max()
    if pixels.dtype.name == "uint16" and maximum > _MAX_12_BIT_VALUE:
        return (pixels >> 8).astype(np.uint8)
    if pixels.dtype.kind == "f" and minimum >= -_UNIT_RANGE_TOLERANCE and maximum <= 1 + _UNIT_RANGE_TOLERANCE:
        return np.rint(255 * pixels.astype(np.float32)).astype(np.uint8)
    if minimum >= 0 and maximum <= 255 and not (pixels % 1).any():
        return pixels.astype(np.uint8)
    raise UserError(
        f"image has {pixels.dtype} values from {minimum:g} to {maximum:g}, so its white level is unknown. Give "
        "integers from 0 to 255, floats from 0 to 1, or uint16 values that are scaled to all 16 bits.",
        parameters=["image"],
    )
