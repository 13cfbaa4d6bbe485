"""Image and depth encodings, against pixel layouts that are built from their definitions."""

import io
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from activepose.capture.rosbag.depth_decoding import decode_depth_image
from activepose.capture.rosbag.image_decoding import ImageDecodingError, decode_color_image
from activepose.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
COLOR = (200, 120, 40)
MILLIMETERS = np.random.default_rng(0).integers(0, 3, (6, 8)) * np.random.default_rng(1).integers(300, 30000, (6, 8))


def make_image(pixels, encoding, padding=0, **fields):
    rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    defaults = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1]}
    is_bigendian = pixels.dtype.byteorder == ">"
    return SimpleNamespace(encoding=encoding, data=rows.ravel(), is_bigendian=is_bigendian, **defaults | fields)


def encode_file(pixels, codec="png", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, codec, **options)
    return buffer.getvalue()


def make_compressed_image(data, format_name):
    return SimpleNamespace(format=format_name, data=np.frombuffer(data, np.uint8))


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
@pytest.mark.parametrize("layout", ["rgb", "bgr", "rgba", "bgra"])
def test_channel_order_row_padding_and_byte_order(layout, dtype, padding):
    channels = np.dstack([RGB, RGB[..., :1]])[..., ["rgba".index(letter) for letter in layout]]
    pixels = channels if dtype == "u1" else (channels.astype(int) * 256 + 7).astype(dtype)
    assert np.array_equal(decode_color_image(make_image(pixels, f"{layout}{8 * pixels.itemsize}", padding)), RGB)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_pattern_names_the_first_block(pattern):
    mosaic = np.tile(np.array([COLOR["rgb".index(letter)] for letter in pattern], np.uint8).reshape(2, 2), (3, 4))
    for message in (
        make_image(mosaic, f"bayer_{pattern}8"),
        make_image(mosaic.astype(np.uint16) * 256, f"bayer_{pattern}16"),
        make_compressed_image(encode_file(mosaic), f"bayer_{pattern}8; png compressed "),
    ):
        assert (decode_color_image(message) == COLOR).all()


@pytest.mark.parametrize(
    ("encoding", "layout"),
    [("yuv422", "uyvy"), ("uyvy", "uyvy"), ("yuv422_yuy2", "yuyv"), ("yuyv", "yuyv"), ("nv12", "uv"), ("nv21", "vu")],
)
def test_yuv_follows_bt601(encoding, layout):
    matrix = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]])
    levels = dict(zip("yuv", np.rint(matrix @ COLOR / 255 + (16, 128, 128)), strict=True))
    block = np.array([levels[letter] for letter in layout], np.uint8)
    if "y" in layout:
        message = make_image(np.tile(block, (6, 4)).reshape(6, 8, 2), encoding, padding=2)
    else:
        planes = np.vstack([np.full((6, 8), levels["y"], np.uint8), np.tile(block, (3, 4))])
        message = make_image(planes, encoding, padding=2, height=6)
    np.testing.assert_allclose(decode_color_image(message), np.broadcast_to(COLOR, (6, 8, 3)), atol=2)


@pytest.mark.parametrize(
    ("format_name", "stored_pixels"),
    [("png", RGB), ("", RGB), ("rgb8; png compressed bgr8", RGB), ("rgb8; png compressed rgb8", RGB[..., ::-1])],
)
def test_compressed_channel_order(format_name, stored_pixels):
    assert np.array_equal(decode_color_image(make_compressed_image(encode_file(stored_pixels), format_name)), RGB)


def test_encoding_without_a_channel_order_must_be_replaced():
    message = make_image(RGB[..., ::-1], "8UC3")
    with pytest.raises(UserError, match=r"8uc3.*Set encoding"):
        decode_color_image(message)
    assert np.array_equal(decode_color_image(message, "bgr8"), RGB)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (make_image(RGB, "rgb8", height=7), "144 bytes with step 24"),
        (make_image(np.full((6, 8), 4000, np.uint16), "mono16"), "reach only 4000"),
        (make_compressed_image(encode_file(RGB, "jpeg")[:-10], "jpeg"), "truncated"),
        (make_compressed_image(b"", "jpeg"), "not a valid JPEG"),
    ],
)
def test_invalid_pixel_data_is_rejected(message, expected):
    with pytest.raises(ImageDecodingError, match=expected):
        decode_color_image(message)


def encode_rvl(values):
    numbers = []
    pixels = values.ravel().tolist()
    previous = 0
    while pixels:
        zero_count = next((index for index, value in enumerate(pixels) if value), len(pixels))
        run = pixels[zero_count : [*pixels, 0].index(0, zero_count)]
        numbers += [zero_count, len(run)]
        for value in run:
            numbers.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
        pixels = pixels[zero_count + len(run) :]
    nibbles = ""
    for number in numbers:
        *digits, last_digit = reversed(f"{number:o}")
        nibbles += "".join(f"{8 + int(digit):x}" for digit in digits) + last_digit
    words = [int(nibbles[start : start + 8].ljust(8, "0"), 16) for start in range(0, len(nibbles), 8)]
    return struct.pack(f"<{2 + len(words)}I", values.shape[1], values.shape[0], *words)


@pytest.mark.parametrize(
    "message",
    [
        make_image(MILLIMETERS.astype("<u2"), "16UC1"),
        make_image(MILLIMETERS.astype(">u2"), "16UC1", padding=1),
        make_image(np.where(MILLIMETERS, MILLIMETERS / 1000, np.nan).astype("<f4"), "32FC1", padding=4),
        make_image(np.where(MILLIMETERS, MILLIMETERS / 1000, np.inf).astype(">f4"), "32FC1"),
        make_compressed_image(encode_file(MILLIMETERS.astype(np.uint16)), "16UC1; png compressed "),
        make_compressed_image(bytes(12) + encode_file(MILLIMETERS.astype(np.uint16)), "16UC1; compressedDepth"),
        make_compressed_image(bytes(12) + encode_rvl(MILLIMETERS), "16UC1; compressedDepth rvl"),
    ],
)
def test_depth_is_decoded_to_meters(message):
    np.testing.assert_allclose(decode_depth_image(message).meters, MILLIMETERS / 1000, rtol=1e-6)


@pytest.mark.parametrize(("codec", "encode"), [("png", encode_file), ("rvl", encode_rvl)])
def test_compressed_float_depth_is_quantized_inverse_depth(codec, encode):
    meters = np.array([[0.5, 1.0, 2.0, np.nan]])
    numerator = 100 * 101
    offset = 1 - numerator / 10
    levels = np.nan_to_num(numerator / meters + offset).astype(np.uint16)
    data = struct.pack("<iff", 0, numerator, offset) + encode(levels)
    depth = decode_depth_image(make_compressed_image(data, f"32FC1; compressedDepth {codec}"))
    np.testing.assert_allclose(depth.meters, [[0.5, 1.0, 2.0, 0.0]], atol=5e-4)


@pytest.mark.parametrize(
    "message",
    [
        make_compressed_image(encode_file(RGB[..., 0], "jpeg"), "16UC1; jpeg compressed "),
        make_compressed_image(bytes(12) + encode_rvl(MILLIMETERS)[:-8], "16UC1; compressedDepth rvl"),
        make_image(RGB, "rgb8"),
    ],
)
def test_lossy_or_truncated_depth_is_rejected(message):
    with pytest.raises(ImageDecodingError):
        decode_depth_image(message)
