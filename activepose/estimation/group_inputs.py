"""Assembly of a caller's images, intrinsics, depth and camera poses into the observations of one group."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from activepose.dataset.bop.reader import CAMERA_POSE_NOISE
from activepose.errors import UserError
from activepose.estimation.camera_inputs import CameraInput, build_camera, parse_camera_pose
from activepose.estimation.image_inputs import ImageInput, load_depth, load_rgb
from activepose.estimation.observation import Observation
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array
from activepose.io.camera_files import read_camera
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA


def build_observations(
    image: ImageInput | Sequence[ImageInput],
    camera: CameraInput,
    *,
    depth: ImageInput | Sequence[ImageInput | None] | None = None,
    depth_scale: float | None = None,
    distortion: ArrayLike | None = None,
    camera_pose: ArrayLike | Sequence[ArrayLike] | None = None,
) -> list[Observation]:
    """Convert the arguments of `Model.estimate_poses`, which documents them, to one observation for each image.

    The observations equal those of a BOP directory with the same contents.

    Raises:
        UserError: If an argument is invalid, the counts differ, or several images have no camera poses.
    """
    images: list[Any] = [image]
    depths: list[Any] = [depth]
    camera_poses: list[Any] = [camera_pose]
    if _is_image_sequence(image):
        images = _list_per_image(image, "image")
        depths = _list_per_image(depth, "depth", len(images))
        camera_poses = _list_per_image(camera_pose, "camera_pose", len(images))
    if len(images) > 1 and any(pose is None for pose in camera_poses):
        raise UserError(
            f"The {len(images)} images form one group, so each needs a camera_pose. For unrelated images, make one "
            "call for each.",
            parameters=["camera_pose"],
        )
    if depth_scale is not None and all(view_depth is None for view_depth in depths):
        raise UserError("depth_scale is set, but there is no depth image.", parameters=["depth_scale"])

    intrinsics = read_camera(Path(camera)) if isinstance(camera, str | os.PathLike) else camera
    calibrated_size = intrinsics.size if isinstance(intrinsics, Camera) else None
    rgb_images = [load_rgb(view_image, calibrated_size) for view_image in images]
    height, width = rgb_images[0].shape[:2]
    group_camera = build_camera(intrinsics, distortion, (width, height))
    observations = []
    for index, (rgb, view_depth, view_pose) in enumerate(zip(rgb_images, depths, camera_poses, strict=True)):
        _check_image_size(rgb, group_camera, _describe_input(images[index], f"Image {index + 1}"), camera)
        observed = Observed(
            transform=f"view_{index + 1}",
            camera_name=CAMERA,
            camera=group_camera,
            world_from_camera=np.eye(4) if view_pose is None else parse_camera_pose(view_pose),
            world_from_frame={},
            mount_sigma=(0.0, 0.0),
            move_sigma=CAMERA_POSE_NOISE.sigma if len(images) > 1 else (0.0, 0.0),
            has_cell_poses=False,
        )
        meters = None if view_depth is None else load_depth(view_depth, depth_scale)
        observations.append(Observation(rgb=rgb, observed=observed, depth=meters))
    return observations


def _is_image_sequence(image: object) -> bool:
    """Tell a sequence of images, or a batch, from one image, which may be a list of rows."""
    if isinstance(image, list | tuple):
        first = next(iter(image), "")
        return isinstance(first, str | os.PathLike | Image.Image) or getattr(first, "ndim", 0) >= 2
    return getattr(image, "ndim", 0) == 4


def _list_per_image(values: Any, parameter: str, image_count: int | None = None) -> list[Any]:
    if values is None:
        return [None] * (image_count or 0)
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 2
    entries = list(values) if is_sequence else [values]
    if not entries or image_count not in (None, len(entries)):
        raise UserError(
            f"{parameter} must have one entry for each of the {image_count or 'one or more'} images, "
            f"got {len(entries)}.",
            parameters=[parameter],
        )
    return entries


def _describe_input(value: object, default: str) -> str:
    return str(value) if isinstance(value, str | os.PathLike) else default


def _check_image_size(rgb: Array, camera: Camera, image_name: str, camera_input: CameraInput) -> None:
    height, width = rgb.shape[:2]
    if (width, height) != camera.size:
        raise UserError(
            f"{image_name} is {width}x{height}, but {_describe_input(camera_input, 'the camera')} is for "
            f"{camera.width}x{camera.height}. Use the image at the calibrated size, or intrinsics for this size: "
            "resizing, cropping and rotating all change them.",
            parameters=["camera"],
        )
