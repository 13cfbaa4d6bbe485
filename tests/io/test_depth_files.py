"""Depth files as other programs write them."""

import cv2
import numpy as np
import OpenEXR
import pytest
from PIL import ExifTags, Image

from activepose.errors import UserError
from activepose.io.depth_files import read_depth_file, read_depth_shape

MILLIMETERS = np.random.default_rng(0).integers(300, 4000, (6, 8), np.uint16)
MILLIMETERS[0, :2] = 0
METERS = (MILLIMETERS / 1000).astype(np.float32)


def write_exr(path, **channels):
    OpenEXR.File({"type": OpenEXR.scanlineimage}, channels).write(str(path))


def write_rotated_tiff(path, values):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(values).save(path, exif=exif)


def replace_holes(values, marker):
    return np.where(values > 0, values, marker).astype(values.dtype)


@pytest.mark.parametrize(
    ("filename", "write_file", "scale"),
    [
        ("gray.png", lambda path: Image.fromarray(MILLIMETERS).save(path), 0.001),
        ("saturated.png", lambda path: cv2.imwrite(path, replace_holes(MILLIMETERS, 65535)), 0.001),
        ("replicated.png", lambda path: cv2.imwrite(path, np.dstack([MILLIMETERS] * 3)), 0.001),
        ("misnamed.jpg", lambda path: Image.fromarray(MILLIMETERS).save(path, "PNG"), 0.001),
        ("big_endian.tif", lambda path: Image.fromarray(MILLIMETERS.astype(">u2")).save(path), 0.001),
        ("signed.tif", lambda path: Image.fromarray(replace_holes(MILLIMETERS.astype(np.int32), -1)).save(path), 0.001),
        ("bigtiff.tif", lambda path: Image.fromarray(MILLIMETERS).save(path, big_tiff=True), 0.001),
        ("rotated.tif", lambda path: write_rotated_tiff(path, MILLIMETERS), 0.001),
        ("rotated_float.tif", lambda path: write_rotated_tiff(path, METERS), None),
        ("nan.tiff", lambda path: Image.fromarray(replace_holes(METERS, np.nan)).save(path), None),
        ("big.tiff", lambda path: Image.fromarray(METERS).save(path, big_tiff=True), None),
        ("double.tiff", lambda path: cv2.imwrite(path, METERS.astype(float)), None),
        ("millimeters.tiff", lambda path: cv2.imwrite(path, MILLIMETERS.astype(np.float32)), 0.001),
        ("background.exr", lambda path: write_exr(path, **dict.fromkeys("RGB", replace_holes(METERS, 1e10))), None),
        ("with_color.exr", lambda path: write_exr(path, R=METERS * 2, G=METERS * 3, B=METERS * 4, Z=METERS), None),
        ("gray.exr", lambda path: write_exr(path, Y=replace_holes(METERS, np.inf), A=METERS * 2), None),
        ("double.npy", lambda path: np.save(path, np.asfortranarray(METERS, float)), None),
        ("channel_first.npy", lambda path: np.save(path, MILLIMETERS.astype(">u2")[None]), 0.001),
        ("channel_last.npy", lambda path: np.save(path, METERS[..., None]), None),
    ],
)
def test_each_encoding_gives_the_same_meters(tmp_path, filename, write_file, scale):
    write_file(tmp_path / filename)
    meters = read_depth_file(tmp_path / filename, scale).meters
    assert meters.dtype == np.float32
    assert np.allclose(meters, METERS, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("filename", "write_file", "message"),
    [
        ("gray.png", lambda path: cv2.imwrite(path, MILLIMETERS.astype(np.uint8)), "8-bit"),
        ("jet.png", lambda path: cv2.imwrite(path, cv2.applyColorMap(MILLIMETERS.astype(np.uint8), 2)), "colorized"),
        ("lossy.jpg", lambda path: cv2.imwrite(path, MILLIMETERS.astype(np.uint8)), "not a 16-bit PNG"),
        ("points.exr", lambda path: write_exr(path, X=METERS * 2, Y=METERS * 3, Z=METERS), "point cloud"),
        ("objects.npy", lambda path: np.save(path, METERS.astype(object)), "cannot be read"),
        ("empty.npy", lambda path: np.save(path, np.empty((0, 8))), "shape"),
        ("wide.npy", lambda path: np.save(path, np.ones((2, 100_000), np.uint16)), "over the limit"),
        ("empty.png", lambda path: path.touch(), "cannot be read"),
        ("directory.png", lambda path: path.mkdir(), "Is a directory"),
    ],
)
def test_file_that_is_not_a_depth_image_is_rejected(tmp_path, filename, write_file, message):
    write_file(tmp_path / filename)
    with pytest.raises(UserError, match=f"{filename}.*{message}"):
        read_depth_file(tmp_path / filename, 0.001)


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".exr", ".npy"])
@pytest.mark.parametrize("kept_fraction", [0.1, 0.6])
def test_truncated_file_is_rejected(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"depth{suffix}"
    values = np.tile(MILLIMETERS, (2, 2))
    if suffix == ".exr":
        write_exr(path, Z=np.random.default_rng(0).random((32, 32), np.float32))
    else:
        (np.save if suffix == ".npy" else cv2.imwrite)(path, values)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match="cannot be read"):
        read_depth_file(path, 0.001)


@pytest.mark.parametrize("scale", [None, 0, -0.001, float("nan"), float("inf")])
def test_integer_file_needs_a_positive_scale(tmp_path, scale):
    cv2.imwrite(tmp_path / "depth.png", MILLIMETERS)
    with pytest.raises(UserError, match="scale") as error:
        read_depth_file(tmp_path / "depth.png", scale)
    assert error.value.parameters == ("depth_scale",)


def test_shape_of_a_multipart_exr_bounds_all_parts(tmp_path):
    parts = [
        OpenEXR.Part({"displayWindow": ((0, 0), (7, 5))}, {"Z": values}, name)
        for name, values in {"small": METERS, "wide": np.ones((2, 9000), np.float32)}.items()
    ]
    OpenEXR.File(parts).write(str(tmp_path / "depth.exr"))
    assert read_depth_shape(tmp_path / "depth.exr") == (6, 9000, 2)
    with pytest.raises(UserError, match="over the limit"):
        read_depth_file(tmp_path / "depth.exr")
