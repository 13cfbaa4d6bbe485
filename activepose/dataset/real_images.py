"""Read a camera image from a file, and encode it losslessly for a dataset."""

from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags

from activepose.dataset.records import ImageRecord, decode_image
from activepose.geometry.cameras import MAX_IMAGE_SIDE
from activepose.geometry.poses import Array
from activepose.io.images import InvalidImageError, check_bit_depth, open_image, revert_tiff_orientation, to_rgb_array

_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_AND_PNG_SIGNATURES = (b"\xff\xd8", b"\x89P")


def read_camera_image(path: Path, calibrated_size: tuple[int, int] | None = None) -> Array:
    """Read an image in sensor orientation. EXIF orientation is ignored, since a calibration refers to the sensor.

    Args:
        path: The image file.
        calibrated_size: The camera's width and height, if known.

    Returns:
        (h, w, 3) uint8 RGB image.

    Raises:
        InvalidImageError: If the file is unreadable or too large, has an unsupported bit depth, or has
            `calibrated_size` only after its EXIF rotation.
    """
    with open_image(path) as image:
        if max(image.size) > MAX_IMAGE_SIDE:
            raise ValueError(f"it is {image.width}x{image.height}, and a side may be {MAX_IMAGE_SIDE} pixels at most")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        rgb = to_rgb_array(revert_tiff_orientation(image))
    height, width = rgb.shape[:2]
    if orientation in _AXIS_SWAPPING_ORIENTATIONS and height != width and calibrated_size == (height, width):
        raise InvalidImageError.from_cause(
            path,
            f"is stored as {width}x{height}, and only its EXIF rotation, which is ignored, makes it {height}x{width}",
            "Save it upright, or calibrate the camera on the images as they are stored",
        )
    check_bit_depth(path, rgb)
    return rgb


def encode_lossless_image(rgb: Array, source: Path | Array | None = None) -> ImageRecord:
    """Encode an image without loss.

    Args:
        rgb: (h, w, 3) uint8 image.
        source: The file that `rgb` was read from, or its bytes, if any.

    Returns:
        The `colour` column: the file's bytes if it is a JPEG or PNG that decodes to exactly `rgb`, or else a PNG.
    """
    if source is not None:
        data = source if isinstance(source, np.ndarray) else np.fromfile(source, np.uint8)
        if data[:2].tobytes() in _JPEG_AND_PNG_SIGNATURES:
            decoded = decode_image(data, as_rgb=True)
            if decoded.shape == rgb.shape and cv2.norm(decoded, rgb, cv2.NORM_INF) == 0:
                return {"colour": data}
    return {"colour": cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].ravel()}
