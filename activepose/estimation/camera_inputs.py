"""Conversion of a caller's intrinsics and camera poses to what an estimator takes."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from activepose.errors import UserError
from activepose.estimation.image_inputs import convert_to_array
from activepose.geometry.cameras import Camera, check_camera
from activepose.geometry.poses import Pose, is_rigid
from activepose.scenes.fields import MAX_SCENE_LENGTH

type CameraInput = ArrayLike | Camera | Path | str

_MATRIX_LAYOUT = "[[fx, 0, cx], [0, fy, cy], [0, 0, 1]]"
_MATRIX_TOLERANCE = 0.01
_MIN_FOCAL_LENGTH_IN_WIDTHS = 0.1  # A field of view of 157 degrees.
# Resizing an image moves a centered principal point along the diagonal. Both are fractions of the image size.
_MAX_DIAGONAL_OFFSET = 0.15
_DIAGONAL_TOLERANCE = 0.1
_TRANSPOSED_DISTANCE_RATIO = 0.25


def build_camera(camera: ArrayLike | Camera, distortion: ArrayLike | None, image_size: tuple[int, int]) -> Camera:
    """Build and validate the camera of an image.

    Args:
        camera: A camera, which keeps its own size, or a (3, 3) matrix in pixels, or its nine elements.
        distortion: Coefficients in OpenCV's order, or None.
        image_size: The image's width and height, which a matrix takes.

    Returns:
        The camera. If every distortion coefficient is zero, its `distortion` is empty.

    Raises:
        UserError: If the intrinsics are invalid, or both `camera` and `distortion` have distortion coefficients.
    """
    result = camera if isinstance(camera, Camera) else _parse_camera_matrix(camera, image_size)
    if distortion is not None:
        if any(result.distortion):
            raise UserError(
                "distortion is set, but camera has its own distortion coefficients. Give only one of them.",
                parameters=["distortion"],
            )
        coefficients = convert_to_array(distortion, "distortion").astype(float)
        result = replace(result, distortion=tuple(np.ravel(coefficients).tolist()))
    if not any(result.distortion):
        result = result.to_pinhole()
    try:
        check_camera(result)
    except ValueError as error:
        raise UserError(f"The camera is invalid: {error}.", parameters=["camera"]) from None
    return result


def parse_camera_pose(camera_pose: ArrayLike) -> Pose:
    """Validate a camera pose.

    Args:
        camera_pose: (4, 4) `world_from_camera` in meters, or its first three rows.

    Returns:
        A (4, 4) float64 copy.

    Raises:
        UserError: If it is not a rigid transform, or a coordinate is too large for meters.
    """
    matrix = convert_to_array(camera_pose, "camera_pose")
    if matrix.shape not in ((4, 4), (3, 4)):
        raise UserError(
            f"camera_pose has shape {matrix.shape}, expected (4, 4) for each image.", parameters=["camera_pose"]
        )
    pose = np.eye(4)
    pose[: len(matrix)] = matrix
    if not is_rigid(pose):
        raise UserError(
            "camera_pose is not a rigid transform. It needs a rotation matrix at [:3, :3], the position at [:3, 3] "
            "and the last row 0, 0, 0, 1.",
            parameters=["camera_pose"],
        )
    if (coordinate := np.abs(pose[:3, 3]).max()) > MAX_SCENE_LENGTH:
        raise UserError(
            f"camera_pose has a coordinate of {coordinate:g} m, above the limit of {MAX_SCENE_LENGTH:g} m. If it is "
            "in millimeters, divide its position by 1000.",
            parameters=["camera_pose"],
        )
    return pose


def _suggests_other_image_size(camera: Camera) -> bool:
    """Return whether the principal point is where resizing or rotating only the image would leave a centered one."""
    principal_point = np.array([camera.cx, camera.cy])
    offsets = principal_point / camera.size - 0.5
    is_resized = np.abs(offsets).min() > _MAX_DIAGONAL_OFFSET and np.ptp(offsets) < _DIAGONAL_TOLERANCE
    center = np.divide(camera.size, 2)
    transposed_distance = math.dist(principal_point, center[::-1])
    is_rotated = transposed_distance < _TRANSPOSED_DISTANCE_RATIO * math.dist(principal_point, center)
    return bool(is_resized or (is_rotated and np.abs(offsets).max() > _DIAGONAL_TOLERANCE))


def _parse_camera_matrix(values: ArrayLike, image_size: tuple[int, int]) -> Camera:
    matrix = convert_to_array(values, "camera")
    if matrix.shape not in ((3, 3), (9,)):
        raise UserError(
            f"camera has shape {matrix.shape}, expected the matrix {_MATRIX_LAYOUT}, a Camera or a camera file.",
            parameters=["camera"],
        )
    camera = Camera.from_matrix(matrix, *image_size)
    if not np.allclose(matrix.reshape(3, 3), camera.K, rtol=0, atol=_MATRIX_TOLERANCE):
        raise UserError(
            f"camera must be a finite matrix of the form {_MATRIX_LAYOUT}, got {matrix.tolist()}.",
            parameters=["camera"],
        )
    if 0 < camera.fx < _MIN_FOCAL_LENGTH_IN_WIDTHS * camera.width:
        raise UserError(
            f"camera has fx = {camera.fx:g} for an image that is {camera.width} pixels wide. Give it in pixels.",
            parameters=["camera"],
        )
    if _suggests_other_image_size(camera):
        raise UserError(
            f"camera has the principal point {camera.cx:g}, {camera.cy:g}, which suggests another size than the "
            f"image's {camera.width}x{camera.height}. Scale or rotate the matrix with the image. If it is correct, "
            f"as for a crop, pass Camera.from_matrix(K, {camera.width}, {camera.height}).",
            parameters=["camera"],
        )
    return camera
