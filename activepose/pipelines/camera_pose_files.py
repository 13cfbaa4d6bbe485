"""Reading of a pose file that holds camera poses, and the assignment of its rows to images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.capture.pose_files import PoseRow, read_poses
from activepose.errors import UserError
from activepose.geometry.poses import Pose
from activepose.scenes.fields import Noise


class CameraPoses(NamedTuple):
    """The result of `read_camera_poses`.

    Attributes:
        world_from_cameras: (4, 4) pose in meters for each image.
        mount_sigma: The hand-eye calibration's uncertainty, as in `Observed`. Zeros without a calibration.
    """

    world_from_cameras: list[Pose]
    mount_sigma: tuple[float, float]


def read_camera_poses(
    poses_path: Path,
    image_paths: Sequence[Path],
    notation: str | None,
    units: str | None,
    hand_eye_path: Path | None = None,
) -> CameraPoses:
    """Read each image's camera pose. No file that the rows name is accessed.

    Args:
        poses_path: A pose file. If its rows name images, they are matched by path, or else by filename, and other
            rows are ignored. Otherwise it has one row for each image, in order.
        image_paths: The images.
        notation: See `read_poses`.
        units: See `read_poses`.
        hand_eye_path: The calibration of a camera on the flange, if the rows are flange poses.

    Returns:
        The poses, and the error that they share.

    Raises:
        UserError: If a file is invalid, or an image has no row or several.
    """
    flange_from_camera, uncertainty = (np.eye(4), Noise()) if hand_eye_path is None else _read_mount(hand_eye_path)
    rows = read_poses(poses_path, notation, units, images=False, flange=hand_eye_path is not None)
    poses = [row.pose @ flange_from_camera for row in _match_rows(poses_path, rows, image_paths)]
    return CameraPoses(world_from_cameras=poses, mount_sigma=uncertainty.sigma)


def _read_mount(hand_eye_path: Path) -> tuple[Pose, Noise]:
    """Return `flange_from_camera` and its uncertainty."""
    from activepose.capture.calibration.hand_eye_files import read_hand_eye  # It loads the solvers, which is slow.

    calibration = read_hand_eye(hand_eye_path)
    if calibration.mount != "flange":
        raise UserError(
            f"{hand_eye_path} calibrates a fixed camera, whose pose does not depend on the flange's. Give that pose "
            "in the pose file, and omit the calibration.",
            parameters=["hand_eye_path"],
        )
    return calibration.mount_from_camera, calibration.uncertainty


def _match_rows(poses_path: Path, rows: list[PoseRow], image_paths: Sequence[Path]) -> list[PoseRow]:
    if any(row.image for row in rows):
        matched_rows = [_find_image_row(poses_path, rows, image_path) for image_path in image_paths]
        if len({row.line for row in matched_rows}) < len(matched_rows):
            raise UserError(
                f"{poses_path}: several images match the same row. Give each image once, and name it by its path "
                "relative to this file.",
                parameters=["poses_path"],
            )
        return matched_rows
    if len(rows) != len(image_paths):
        raise UserError(
            f"{poses_path}: the row count is {len(rows)} and the image count is {len(image_paths)}. Give one row for "
            "each image, or name the images in a column named image.",
            parameters=["poses_path"],
        )
    return rows


def _find_image_row(poses_path: Path, rows: Sequence[PoseRow], image_path: Path) -> PoseRow:
    candidates = [row for row in rows if row.image and row.image.name == image_path.name]
    absolute_path = os.path.normpath(image_path.absolute())
    matches = [
        row for row in candidates if row.image and os.path.normpath(row.image.absolute()) == absolute_path
    ] or candidates
    if len(matches) != 1:
        raise UserError(
            f"{poses_path}: {len(matches)} rows name the image {image_path.name}, expected 1.",
            parameters=["poses_path"],
        )
    return matches[0]
