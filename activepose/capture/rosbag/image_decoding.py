"""Decoding of `sensor_msgs/Image` and `sensor_msgs/CompressedImage` to color images."""

import re

import cv2
import numpy as np

from activepose.capture.rosbag.reader import Message
from activepose.errors import UserError
from activepose.geometry.poses import Array

_MAX_12_BIT_VALUE = 0xFFF
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_SCAN_MARKER = b"\xff\xda"
_JPEG_END_MARKER = b"\xff\xd9"

# By encoding without its bit depth: the channel count, and OpenCV's conversion to RGB.
# ROS names a Bayer pattern by its first 2x2 block, as OpenCV's four-letter constants do.
_PIXEL_FORMATS: dict[str, tuple[int, int | None]] = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2RGB),
}
_PACKED_YUV_CONVERSIONS = {
    "uyvy": cv2.COLOR_YUV2RGB_UYVY,
    "yuv422": cv2.COLOR_YUV2RGB_UYVY,
    "yuyv": cv2.COLOR_YUV2RGB_YUY2,
    "yuv422_yuy2": cv2.COLOR_YUV2RGB_YUY2,
}
_PLANAR_YUV_CONVERSIONS = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
_GRAY_ENCODINGS = {"8uc1": "mono8", "16uc1": "mono16"}
_PIXEL_FORMAT_BY_CHANNEL_COUNT = {1: "mono", 3: "bgr", 4: "bgra"}  # as `cv2.imdecode` returns them


class ImageDecodingError(Exception):
    """One message's pixel data is invalid. The other messages of its topic may be valid."""


def is_compressed(message: Message) -> bool:
    """Return whether `message` is a `CompressedImage` rather than an `Image`."""
    return hasattr(message, "format")


def get_encoding(message: Message) -> str:
    """Return an image's encoding in lower case. For a compressed image it is that before compression, if stated."""
    return str(message.format.partition(";")[0] if is_compressed(message) else message.encoding).strip().lower()


def decode_color_image(message: Message, encoding: str | None = None) -> Array:
    """Decode an image message.

    Args:
        message: An `Image` or a `CompressedImage`.
        encoding: Replaces the message's own encoding.

    Returns:
        (height, width, 3) uint8 RGB image.

    Raises:
        ImageDecodingError: If the pixel data is invalid.
        UserError: If the encoding is not supported.
    """
    encoding = encoding.lower() if encoding else get_encoding(message)
    if is_compressed(message):
        return _decode_compressed_image(message, encoding)
    if encoding in _PACKED_YUV_CONVERSIONS:
        return _convert_color(read_pixels(message, np.uint8, 2), _PACKED_YUV_CONVERSIONS[encoding])
    if encoding in _PLANAR_YUV_CONVERSIONS:
        planes = read_pixels(message, np.uint8, 1, row_count=message.height * 3 // 2)
        return _convert_color(planes, _PLANAR_YUV_CONVERSIONS[encoding])
    match = re.fullmatch(r"(\D+)(8|16)", _GRAY_ENCODINGS.get(encoding, encoding))
    if match is None or match[1] not in _PIXEL_FORMATS:
        raise UserError(
            f'the encoding "{encoding}" is not a supported color layout. Set encoding to the actual one: '
            f"{', '.join(_PIXEL_FORMATS)}, each followed by 8 or 16, or "
            f"{', '.join(_PACKED_YUV_CONVERSIONS | _PLANAR_YUV_CONVERSIONS)}.",
            parameters=["encoding"],
        )
    channel_count, _ = _PIXEL_FORMATS[match[1]]
    return _convert_to_rgb(read_pixels(message, np.uint8 if match[2] == "8" else np.uint16, channel_count), match[1])


def read_pixels(message: Message, scalar_type: type, channel_count: int, row_count: int | None = None) -> Array:
    """Read the pixels of an `Image`, without its row padding and in native byte order.

    Args:
        message: The image.
        scalar_type: The NumPy type of one channel.
        channel_count: The channels of a pixel.
        row_count: The number of rows, if it is not the image's height.

    Returns:
        (row_count, width, channel_count) array.

    Raises:
        ImageDecodingError: If the size, `step` and the data's length are inconsistent.
    """
    row_count = message.height if row_count is None else row_count
    dtype: np.dtype = np.dtype(scalar_type).newbyteorder(">" if message.is_bigendian else "<")
    row_bytes = message.width * channel_count * dtype.itemsize
    # Hand-written publishers often leave `step` at 0 or set it to the width. Unpadded data is unambiguous.
    step = row_bytes if len(message.data) == row_count * row_bytes else message.step
    if not (row_count and 0 < row_bytes <= step and len(message.data) == row_count * step):
        raise ImageDecodingError(
            f"{len(message.data)} bytes with step {message.step} are not a {message.width}x{message.height} "
            f"{message.encoding} image"
        )
    rows = np.ascontiguousarray(message.data.reshape(row_count, step)[:, :row_bytes])
    return rows.view(dtype).reshape(row_count, message.width, channel_count).astype(scalar_type, copy=False)


def decompress_pixels(data: Array) -> Array:
    """Decode the bytes of a JPEG, PNG or TIFF file to its stored channels and dtype, ignoring EXIF orientation.

    Raises:
        ImageDecodingError: If `data` is not such a file, or is truncated.
    """
    content = data.tobytes()
    # libjpeg fills the missing rows of a truncated image with gray.
    if content.startswith(_JPEG_START_MARKER) and content.rfind(_JPEG_END_MARKER) < content.rfind(_JPEG_SCAN_MARKER):
        raise ImageDecodingError("its JPEG data is truncated")
    try:
        pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise ImageDecodingError("its data is not a valid JPEG, PNG or TIFF image")
    return pixels


def _decode_compressed_image(message: Message, encoding: str) -> Array:
    pixels = np.atleast_3d(decompress_pixels(message.data))
    pixel_format = _PIXEL_FORMAT_BY_CHANNEL_COUNT.get(pixels.shape[2])
    if pixel_format is None or pixels.dtype not in (np.uint8, np.uint16):
        raise ImageDecodingError(f"its {pixels.shape[2]} channels of {pixels.dtype} are not a color image")
    original_format = encoding.rstrip("0123456789")
    if pixel_format == "mono" and original_format.startswith("bayer") and original_format in _PIXEL_FORMATS:
        pixel_format = original_format
    elif pixel_format == "bgr" and "compressed rgb" in message.format:
        pixel_format = "rgb"  # The publisher gave RGB pixels to OpenCV's encoder, which expects BGR.
    return _convert_to_rgb(pixels, pixel_format)


def _convert_to_rgb(pixels: Array, pixel_format: str) -> Array:
    _, conversion = _PIXEL_FORMATS[pixel_format]
    rgb = pixels if conversion is None else _convert_color(pixels, conversion)
    if rgb.dtype == np.uint8:
        return rgb
    if 0 < rgb.max() <= _MAX_12_BIT_VALUE:
        raise ImageDecodingError(
            f"its 16-bit values reach only {rgb.max()}, so it is nearly black. If the camera has 10 or 12 bits, "
            "scale them to 16, or record with 8"
        )
    return (rgb >> 8).astype(np.uint8)


def _convert_color(pixels: Array, conversion: int) -> Array:
    try:
        return cv2.cvtColor(pixels, conversion)
    except cv2.error:
        raise ImageDecodingError("its size is not valid for its encoding") from None
