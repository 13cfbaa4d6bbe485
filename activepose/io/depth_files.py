"""Reading of a user's depth file: PNG, TIFF, OpenEXR or NumPy."""

import math
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import cv2
import numpy as np
import OpenEXR
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from activepose.errors import UserError
from activepose.geometry.cameras import MAX_IMAGE_SIDE
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array
from activepose.io.images import MAX_IMAGE_PIXELS, InvalidImageError, open_image, revert_tiff_orientation
from activepose.io.tiff_tags import check_tiff_tag_sizes

_CORRUPTION_ERRORS = (RuntimeError, EOFError, IndexError, SyntaxError, TokenError, struct.error, cv2.error)
_MAX_CHANNEL_COUNT = 4
_EXR_DEPTH_CHANNELS = ("Z", "DEPTH")
_TIFF_TAGS = (ExifTags.Base.ImageLength, ExifTags.Base.ImageWidth, ExifTags.Base.Orientation)


class _DepthFormat(NamedTuple):
    read_shape: Callable[[Path], tuple[int, ...]]
    decode: Callable[[Path], Array]


def read_depth_file(path: Path, scale: float | None = None) -> DepthImage:
    """Read a depth image. The format is detected from the contents, and any orientation tag is ignored.

    Args:
        path: A 16-bit PNG, an integer or floating-point TIFF, an OpenEXR file or a `.npy` array. Equal color channels
            count as one, and alpha is discarded.
        scale: Meters per unit. Integers require it. For floats, None means meters.

    Returns:
        The file's values with `scale`.

    Raises:
        UserError: If the file is unreadable, too large, 8-bit or colorized, or `scale` is missing or invalid.
    """
    with _report_unreadable_file(path):
        depth_format = _detect_format(path)
        _check_shape(depth_format.read_shape(path))
        values = depth_format.decode(path)
    try:
        return DepthImage(_merge_equal_channels(values), scale)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameters=error.parameters) from None


def read_depth_shape(path: Path) -> tuple[int, ...]:
    """Read the shape that a depth file's header declares, without decoding it.

    Returns:
        The height and width, and the channel count of an OpenEXR file. For a `.npy` file, the array's shape.

    Raises:
        UserError: If the header is unreadable.
    """
    with _report_unreadable_file(path):
        return _detect_format(path).read_shape(path)


@contextmanager
def _report_unreadable_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, *_CORRUPTION_ERRORS) as error:
        reason = "its data is corrupt" if isinstance(error, _CORRUPTION_ERRORS) else error
        cause = f"cannot be read as a depth image: {getattr(error, 'strerror', None) or reason}"
        raise InvalidImageError.from_cause(path, cause) from None


def _detect_format(path: Path) -> _DepthFormat:
    with path.open("rb") as file:
        signature = file.read(4)
    match signature:
        case b"\x89PNG":
            return _DepthFormat(read_shape=_read_png_shape, decode=_decode_with_opencv)
        case b"II*\0" | b"MM\0*" | b"II+\0" | b"MM\0+":
            return _DepthFormat(read_shape=_read_tiff_shape, decode=_decode_tiff)
        case b"v/1\x01":
            return _DepthFormat(read_shape=_read_exr_shape, decode=_decode_exr)
        case b"\x93NUM":
            return _DepthFormat(read_shape=_read_npy_shape, decode=_decode_npy)
    raise ValueError("it is not a 16-bit PNG, a TIFF, an EXR or an NPY file")


def _read_png_shape(path: Path) -> tuple[int, ...]:
    with open_image(path) as image:
        return image.height, image.width


def _read_tiff_tags(path: Path) -> dict[int, object]:
    # Only the tags are read with Pillow, which cannot open a float64 TIFF.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        header = file.read(16)
        tags = ImageFileDirectory_v2(header if b"+" in header[:4] else header[:8])  # BigTIFF has the longer header.
        file.seek(tags.next)
        tags.load(file)
        return {tag: tags[tag] for tag in _TIFF_TAGS if tag in tags}


def _read_tiff_shape(path: Path) -> tuple[int, ...]:
    check_tiff_tag_sizes(path)
    tags = _read_tiff_tags(path)
    height = tags.get(ExifTags.Base.ImageLength)
    width = tags.get(ExifTags.Base.ImageWidth)
    if not (isinstance(height, int) and isinstance(width, int)):
        raise ValueError("its header is truncated or corrupt")
    return height, width


def _decode_tiff(path: Path) -> Array:
    if _read_tiff_tags(path).get(ExifTags.Base.Orientation, 1) == 1:
        return _decode_with_opencv(path)
    with open_image(path) as image:
        return np.asarray(revert_tiff_orientation(image))


def _decode_with_opencv(path: Path) -> Array:
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)  # Pillow reduces 16-bit color to 8 bits.
    if values is None:
        raise ValueError("its pixel data is truncated or corrupt")
    return values


def _read_exr_shape(path: Path) -> tuple[int, ...]:
    """Return a shape that bounds all parts of the file together, since the library decodes them all."""
    headers = [dict(part.header) for part in OpenEXR.File(str(path), header_only=True).parts]
    if not headers:
        raise ValueError("its header is truncated or corrupt")
    if any(header.get("type") in (OpenEXR.deepscanline, OpenEXR.deeptile) for header in headers):
        raise ValueError("it is a deep image, with several samples for each pixel")
    corners = np.array([header["dataWindow"] for header in headers], np.int64)
    width, height = (corners[:, 1] - corners[:, 0] + 1).max(axis=0).tolist()
    return height, width, sum(len(header["channels"]) for header in headers)


def _decode_exr(path: Path) -> Array:
    file = OpenEXR.File(str(path), separate_channels=True)
    if not file.parts:
        raise ValueError("its pixel data is truncated or corrupt")
    channels = file.channels()
    components = {name: name.rpartition(".")[2].upper() for name in channels}
    names = [name for name, component in components.items() if component in _EXR_DEPTH_CHANNELS]
    if "X" in components.values():  # A vector layer, whose Z is not a depth.
        names = []
    names = names or [name for name, component in components.items() if component != "A"] or list(channels)
    return np.dstack([channels[name].pixels for name in names])


def _read_npy_shape(path: Path) -> tuple[int, ...]:
    return tuple(np.load(path, mmap_mode="r", allow_pickle=False).shape)


def _decode_npy(path: Path) -> Array:
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    return np.array(values[0] if values.ndim == 3 and len(values) == 1 else values)


def _check_shape(shape: tuple[int, ...]) -> None:
    if max(shape, default=0) > MAX_IMAGE_SIDE or math.prod(shape) > MAX_IMAGE_PIXELS:
        raise ValueError(
            f"its shape is {shape}, over the limit of {MAX_IMAGE_SIDE} pixels a side or "
            f"{MAX_IMAGE_PIXELS // 10**6} million values"
        )


def _merge_equal_channels(values: Array) -> Array:
    if values.ndim != 3 or not 1 < values.shape[2] <= _MAX_CHANNEL_COUNT or values.dtype.kind not in "fiu":
        return values
    first, *others = np.moveaxis(values[..., :3], 2, 0)
    return first.copy() if all(np.array_equal(first, other, equal_nan=True) for other in others) else values
