"""Decoding of 8-bit and 16-bit image files to 8-bit RGB arrays."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from activepose.errors import UserError
from activepose.geometry.poses import Array
from activepose.io.tiff_tags import check_tiff_tag_sizes

MAX_IMAGE_PIXELS = 150_000_000
_TOO_LARGE_MESSAGE = f"it has over {MAX_IMAGE_PIXELS // 10**6} million pixels"
_ROWS_PER_STRIP = 256
_MAX_12_BIT_LEVEL = 0xFFF >> 8  # The brightest 8-bit level of unscaled 12-bit data in a 16-bit file.
_INVERSE_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class InvalidImageError(UserError):
    """An image file that cannot be used.

    Attributes:
        cause: The problem, as a predicate whose subject is the file's name.
    """

    cause: str

    @classmethod
    def from_cause(cls, path: Path, cause: str, hint: str = "Replace it or remove it") -> InvalidImageError:
        """Build the error, with the message "`path` `cause`. `hint`."."""
        error = cls(f"{path} {cause}. {hint}.")
        error.cause = cause
        return error


@contextmanager
def open_image(path: Path, formats: tuple[str, ...] | None = None) -> Iterator[Image.Image]:
    """Open an image lazily: only the header is read until the block loads the pixels.

    Args:
        path: The image file.
        formats: Pillow's names of the accepted formats, or None for all.

    Raises:
        InvalidImageError: The file is unreadable, corrupt or too large, or the block raised a ValueError or OSError.
    """
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=formats) as image,
        ):
            check_pixel_count(image)
            if image.format == "TIFF":
                check_tiff_tag_sizes(path)
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reasons = {
            Image.DecompressionBombError: _TOO_LARGE_MESSAGE,
            UnidentifiedImageError: "it is not a JPEG, PNG, TIFF, BMP or WebP file of 8 or 16 bits",
        }
        reason = reasons.get(type(error), error)
        raise InvalidImageError.from_cause(path, f"cannot be read as an image: {reason}") from None


def check_pixel_count(image: Image.Image) -> None:
    """Check the size in an image's header, before it is decoded.

    Raises:
        ValueError: The image has more than `MAX_IMAGE_PIXELS` pixels.
    """
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(_TOO_LARGE_MESSAGE)


def revert_tiff_orientation(image: Image.Image) -> Image.Image:
    """Return an unloaded image in its stored orientation. Pillow applies the orientation tag to TIFF files only."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    is_transposed = image.format == "TIFF" and orientation in _INVERSE_EXIF_TRANSPOSES
    return image.transpose(_INVERSE_EXIF_TRANSPOSES[orientation]) if is_transposed else image


def to_rgb_array(image: Image.Image) -> Array:
    """Decode an image to a (height, width, 3) uint8 RGB array, discarding any alpha channel.

    Raises:
        ValueError: The pixel format has no defined white level. See `convert_to_8_bit`.
    """
    image.load()
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    # Converting the full image at once would hold three more copies of it in memory.
    for top in range(0, image.height, _ROWS_PER_STRIP):
        bottom = min(top + _ROWS_PER_STRIP, image.height)
        strip = image.crop((0, top, image.width, bottom))
        rgb[top:bottom] = np.asarray(convert_to_8_bit(strip).convert("RGB"))
    return rgb


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit grayscale to 8 bits. Pillow would clip it, whereas it scales 16-bit color while decoding.

    Raises:
        ValueError: The values are floating-point, or outside the unsigned 16-bit range.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("its values are not unsigned integers of 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))


def check_bit_depth(path: Path, pixels: Array) -> None:
    """Reject a 16-bit file that holds unscaled 10-bit or 12-bit data, and so decodes as nearly black.

    The data is not rescaled, since one image's maximum does not determine the camera's bit depth.

    Args:
        path: The image file.
        pixels: Its decoded uint8 values.

    Raises:
        InvalidImageError: The file has 16-bit values that all fit in 12 bits, and are not all zero.
    """
    if pixels.max() > _MAX_12_BIT_LEVEL:
        return
    raw_values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if raw_values is not None and raw_values.dtype == np.uint16 and raw_values.any():
        raise InvalidImageError.from_cause(
            path,
            cause=f"has 16-bit values that reach only {raw_values.max()}, so it is nearly black",
            hint="If the camera has 10 or 12 bits, scale them to 16, or save with 8",
        )
