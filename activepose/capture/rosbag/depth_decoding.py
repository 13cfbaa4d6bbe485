"""Decoding of depth images, raw as in REP 118 or from the `compressedDepth` transport."""

import struct

import numpy as np

from activepose.capture.rosbag.image_decoding import (
    ImageDecodingError,
    decompress_pixels,
    get_encoding,
    is_compressed,
    read_pixels,
)
from activepose.capture.rosbag.reader import Message
from activepose.geometry.cameras import MAX_IMAGE_SIDE
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array

DEPTH_SCALAR_TYPES = {"16uc1": np.uint16, "mono16": np.uint16, "32fc1": np.float32, "64fc1": np.float64}
_INTEGER_DEPTH_SCALE = 0.001
_CONFIG_HEADER = struct.Struct("<iff")  # A format code, and the two parameters of the inverse depth quantization.
_RVL_HEADER = struct.Struct("<II")  # width and height
_PNG_SIGNATURE = b"\x89PNG"


def decode_depth_image(message: Message, scale: float | None = None) -> DepthImage:
    """Decode a depth message.

    Args:
        message: An `Image` or a `CompressedImage`.
        scale: Meters per unit. By default integers are millimeters, and floats are meters.

    Returns:
        The depth image.

    Raises:
        ImageDecodingError: If the encoding or the pixel data is invalid.
    """
    encoding = get_encoding(message)
    if is_compressed(message):
        values = _decompress_depth(message, encoding)
    elif encoding in DEPTH_SCALAR_TYPES:
        values = read_pixels(message, DEPTH_SCALAR_TYPES[encoding], 1)
    else:
        raise ImageDecodingError(f'its encoding is "{message.encoding}", expected 16UC1 or 32FC1')
    return DepthImage(values, scale or (_INTEGER_DEPTH_SCALE if values.dtype == np.uint16 else None))


def _decompress_depth(message: Message, encoding: str) -> Array:
    header = message.data[: _CONFIG_HEADER.size].tobytes()
    payload = message.data[_CONFIG_HEADER.size :]
    is_rvl = "compressedDepth rvl" in message.format
    # The format string of older publishers does not name the transport, so the header is detected in the data.
    has_header = is_rvl or payload[: len(_PNG_SIGNATURE)].tobytes() == _PNG_SIGNATURE
    values = _decompress_rvl(payload) if is_rvl else decompress_pixels(payload if has_header else message.data)
    if values.ndim != 2 or values.dtype not in (np.uint16, np.float32):
        raise ImageDecodingError(f'its format "{message.format}" does not preserve depth: record compressedDepth')
    if encoding != "32fc1" or values.dtype == np.float32:
        return values
    if not has_header:
        raise ImageDecodingError("its inverse depth has no quantization parameters")
    _, numerator, offset = _CONFIG_HEADER.unpack(header)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(values > 0, numerator / (values.astype(np.float32) - offset), 0)


def _decompress_rvl(data: Array) -> Array:
    """Decode Wilson's RVL: runs of a zero count, a nonzero count, and that many zigzag-coded differences."""
    if len(data) < _RVL_HEADER.size + 4:
        raise ImageDecodingError("its RVL data is truncated")
    width, height = _RVL_HEADER.unpack(data[: _RVL_HEADER.size].tobytes())
    if not (0 < width <= MAX_IMAGE_SIDE and 0 < height <= MAX_IMAGE_SIDE):
        raise ImageDecodingError(f"its RVL header gives the invalid size {width}x{height}")
    numbers = _decode_rvl_numbers(data[_RVL_HEADER.size :])
    is_difference = np.zeros(len(numbers), bool)
    is_measured = np.zeros(width * height, bool)
    number_index = 0
    pixel_index = 0
    while pixel_index < len(is_measured) and number_index + 2 <= len(numbers):
        zero_count, nonzero_count = numbers[number_index : number_index + 2].tolist()
        number_index += 2 + nonzero_count
        pixel_index += zero_count + nonzero_count
        is_difference[number_index - nonzero_count : number_index] = True
        is_measured[pixel_index - nonzero_count : pixel_index] = True
    if pixel_index != len(is_measured) or number_index > len(numbers):
        raise ImageDecodingError("its RVL data is truncated or corrupt")
    codes = numbers[is_difference]
    values = np.zeros(len(is_measured), np.uint16)
    values[is_measured] = np.cumsum((codes >> 1) ^ -(codes & 1))
    return values.reshape(height, width)


def _decode_rvl_numbers(data: Array) -> Array:
    """Decode little-endian 32-bit words, highest nibble first. A nibble has a continuation bit and three value bits."""
    word_bytes = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1]
    nibbles = np.stack([word_bytes >> 4, word_bytes & 0xF], axis=-1).ravel().astype(np.int64)
    is_first = np.concatenate([[True], nibbles[:-1] < 8])
    starts = np.flatnonzero(is_first)
    digit_indices = np.arange(len(nibbles)) - starts[np.cumsum(is_first) - 1]
    return np.add.reduceat((nibbles & 7) << (3 * digit_indices), starts) & 0xFFFFFFFF
