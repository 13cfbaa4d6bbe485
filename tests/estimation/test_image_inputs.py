"""Conversion of a caller's images, intrinsics and camera poses to observations."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from activepose.errors import UserError
from activepose.estimation.group_inputs import build_observations
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import look_at

K = [[60, 0, 31.5], [0, 61, 23.5], [0, 0, 1]]
CAMERA = Camera(width=64, height=48, fx=60, fy=61, cx=31.5, cy=23.5)
RGB = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
GRAY = RGB[..., 0]
POSE = look_at((0.1, -0.3, 0.4), (0, 0, 0))


@pytest.mark.parametrize(
    "image",
    [
        RGB[..., ::-1].copy()[..., ::-1],
        np.dstack([RGB, GRAY]),
        RGB / 255,
        (RGB / 255).astype(np.float16),
        RGB.astype(np.float32),
        RGB.astype(np.uint16) * 257,
        RGB.tolist(),
        Image.fromarray(RGB),
        Image.fromarray(RGB).convert("RGBA"),
        [RGB],
        RGB[None],
    ],
    ids=lambda image: type(image).__name__,
)
def test_color_image_forms_are_equivalent(image):
    (observation,) = build_observations(image, K)
    assert observation.rgb.dtype == np.uint8
    assert observation.rgb.flags.c_contiguous
    assert np.array_equal(observation.rgb, RGB)


@pytest.mark.parametrize(
    "image", [GRAY, GRAY[..., None], Image.fromarray(GRAY), Image.fromarray(GRAY.astype(np.uint16) * 257)], ids=type
)
def test_gray_image_is_repeated_in_each_channel(image):
    (observation,) = build_observations(image, K)
    assert np.array_equal(observation.rgb, np.dstack([GRAY] * 3))


def test_camera_forms_are_equivalent(tmp_path):
    (tmp_path / "camera.json").write_text(json.dumps({"K": K, "width": 64, "height": 48}))
    for camera in (K, np.float32(K), np.ravel(K), CAMERA, tmp_path / "camera.json", str(tmp_path / "camera.json")):
        assert build_observations(RGB, camera, distortion=np.zeros((1, 5)))[0].observed.camera == CAMERA
        (observation,) = build_observations(RGB, camera, distortion=np.array([[-0.1, 0.02, 0, 0, 0]]))
        assert observation.observed.camera.distortion == (-0.1, 0.02, 0, 0, 0)


def test_matrix_of_a_crop_is_accepted():
    expected = CAMERA.crop_to(20, 4, 40, 40)
    assert build_observations(RGB[4:44, 20:60], expected.K)[0].observed.camera == expected


def test_group_takes_one_depth_and_pose_for_each_image():
    depth_mm = np.full((48, 64), 450, np.uint16)
    first, second = build_observations(
        [RGB, RGB], K, depth=[None, depth_mm], depth_scale=0.001, camera_pose=[np.eye(4).tolist(), POSE[:3]]
    )
    assert first.depth is None
    assert second.depth == pytest.approx(0.45)
    assert np.array_equal(second.observed.world_from_camera, POSE)


def test_exif_rotation_is_ignored_unless_the_camera_needs_it(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "photo.png"
    Image.fromarray(RGB).save(path, exif=exif)
    assert np.array_equal(build_observations(path, CAMERA)[0].rgb, RGB)
    with Image.open(path) as image:
        assert np.array_equal(build_observations(image, CAMERA)[0].rgb, RGB)
    with pytest.raises(UserError, match="EXIF rotation"):
        build_observations(path, CAMERA.resize_to(48, 64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": None}, "image must be an array of numbers, got NoneType"),
        ({"image": []}, "one or more images"),
        ({"image": "missing.png"}, "missing.png cannot be read"),
        ({"image": RGB.transpose(2, 0, 1)}, "Move the channels last"),
        ({"image": RGB / 127.5 - 1}, "white level is unknown"),
        ({"image": RGB * np.nan}, "white level is unknown"),
        ({"image": RGB.astype(np.uint16) * 16}, "white level is unknown"),
        ({"image": [RGB, RGB]}, "each needs a camera_pose"),
        ({"image": [RGB, RGB], "camera_pose": [POSE]}, "one entry for each of the 2 images"),
        ({"image": [RGB, RGB], "camera_pose": POSE}, "one entry for each of the 2 images"),
        ({"image": [RGB, RGB[::2, ::2]], "camera_pose": [POSE, POSE]}, "Image 2 is 32x24"),
        ({"image": RGB.repeat(2, 0).repeat(2, 1)}, "suggests another size"),
        ({"image": np.zeros((72, 128), np.uint8)}, "suggests another size"),
        ({"image": np.rot90(RGB)}, "suggests another size"),
        ({"camera": CAMERA.resize_to(128, 96)}, "is 64x48, but the camera is for 128x96"),
        ({"camera": np.transpose(K)}, "of the form"),
        ({"camera": [[60, 0, 31.5], [0, 61]]}, "camera must be an array"),
        ({"camera": [60, 61, 31.5, 23.5]}, r"shape \(4,\)"),
        ({"camera": [[0.9, 0, 0.5], [0, 1.2, 0.5], [0, 0, 1]]}, "in pixels"),
        ({"distortion": [0.1, 0.01]}, "2 distortion coefficients"),
        ({"camera": Camera.from_matrix(K, 64, 48, [0.1, 0, 0, 0]), "distortion": [0.1, 0, 0, 0]}, "only one"),
        ({"camera_pose": look_at((100, -300, 400), (0, 0, 0))}, "millimeters"),
        ({"camera_pose": POSE.T}, "not a rigid transform"),
        ({"depth": np.ones((48, 64), np.uint16)}, "needs depth_scale"),
        ({"depth_scale": 0.001}, "no depth image"),
    ],
)
def test_invalid_argument_is_reported(arguments, message):
    with pytest.raises(UserError, match=message):
        build_observations(**{"image": RGB, "camera": K} | arguments)
