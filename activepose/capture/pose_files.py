"""Reading and writing of pose files: CSV files with one image and one robot pose per row."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from activepose.capture.notations import NOTATIONS, is_equivalent_notation
from activepose.capture.pose_decoding import decode_poses
from activepose.capture.pose_headers import LABEL_COLUMNS, FormatOption, list_header_notations
from activepose.capture.pose_signatures import NOTATION_COLUMN, detect_writer_notation, read_declared_notation
from activepose.capture.pose_tables import PoseTable, is_number, read_table
from activepose.errors import UserError
from activepose.geometry.poses import Pose
from activepose.io.atomic import write_atomic
from activepose.scenes.pose_formats import METERS_PER_UNIT

_FILE_SOURCE = "the file"


@dataclass(frozen=True)
class PoseRow:
    """One row of a pose file.

    Attributes:
        line: The 1-based line number.
        pose: (4, 4) pose in meters: `base_from_flange`, or a grasp frame's pose in a ground truth file.
        image: The image path, resolved against the file's directory.
        group: The group label. Like `transform` and `part`, it is None if its cell is absent or empty.
        transform: The transform name.
        part: The part name.
        depth: The depth image's path, resolved like `image`.
    """

    line: int
    pose: Pose
    image: Path | None = None
    group: str | None = None
    transform: str | None = None
    part: str | None = None
    depth: Path | None = None


def read_poses(
    path: Path | str,
    notation: str | None = None,
    units: str | None = None,
    *,
    images: bool = True,
    flange: bool = True,
    defaults: tuple[str | None, str | None] = (None, None),
    robot_notation: str | None = None,
) -> list[PoseRow]:
    """Read a pose file.

    Args:
        path: The CSV file.
        notation: A key of `NOTATIONS`. It must not contradict the file. It is required if the header fits several
            notations, unless the file's content, `defaults` or `robot_notation` selects one.
        units: The length unit, "m" or "mm". It must not contradict the header.
        images: Whether every row must name an existing image file.
        flange: Whether these are flange poses. Other poses, such as a part's, may all be near the origin.
        defaults: The cell file's notation and unit, which `notation` and `units` override.
        robot_notation: The notation that the cell's robot implies. It applies only if the header fits it.

    Returns:
        The rows, in file order. There is at least one.

    Raises:
        UserError: If the file is invalid or ambiguous.
    """
    table = read_table(Path(path))
    default_notation, default_unit = defaults
    notation_option = _select_notation(table, notation, default_notation, robot_notation)
    # The cell file's unit applies only to the cell file's notation. `teach` and URScript always write meters.
    is_ur_file = notation_option.source == _FILE_SOURCE and notation_option.value == "ur"
    if is_ur_file or default_notation not in (None, notation_option.value):
        default_unit = None
    unit_option = FormatOption.from_sources(table.path, "units", units, default_unit, METERS_PER_UNIT)
    if notation_option.value is None and (names := list_header_notations(table.column_names)):
        name = names[0] if len(names) == 1 else _select_notation_by_values(table, names, unit_option, flange)
        notation_option = replace(notation_option, value=name)
    return _build_pose_rows(table, decode_poses(table, notation_option, unit_option, flange), images)


def read_pose_candidates(
    path: Path | str, notation: str | None = None, units: str | None = None
) -> dict[str, list[PoseRow]]:
    """Read a file of images and flange poses in every notation that it may have, for the images to select from.

    Args:
        path: The CSV file.
        notation: See `read_poses`.
        units: See `read_poses`. If the notation is unknown too, the unit is the one that puts the flange within reach.

    Returns:
        The rows by notation name. There are several entries only if `read_poses` finds the notation ambiguous.

    Raises:
        UserError: If the file is invalid.
    """
    table = read_table(Path(path))
    notation_option = _select_notation(table, notation, None, None)
    unit_option = FormatOption.from_sources(table.path, "units", units, None, METERS_PER_UNIT)
    names = [notation_option.value] if notation_option.value else list_header_notations(table.column_names)
    if len(names) > 1:
        poses_by_name = _remove_duplicates(_decode_candidates(table, names, unit_option, is_flange=True))
    else:
        notation_option = replace(notation_option, value=next(iter(names), None))
        poses = decode_poses(table, notation_option, unit_option, is_flange=True)
        poses_by_name = {names[0]: poses}
    return {name: _build_pose_rows(table, poses, require_images=True) for name, poses in poses_by_name.items()}


def write_poses(path: Path | str, rows: Sequence[tuple[str, Pose]]) -> None:
    """Write a pose file atomically, in the `ur` notation, which its last column states.

    Args:
        path: The CSV file.
        rows: Each image's path, relative to the file, and its (4, 4) pose in meters.
    """
    notation = NOTATIONS["ur"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["image", *notation.columns, NOTATION_COLUMN])
    for image_name, pose in rows:
        writer.writerow([image_name, *(f"{value:z.9f}" for value in notation.values(pose)), notation.name])
    write_atomic(Path(path), text.getvalue().encode())


def _select_notation(
    table: PoseTable, explicit_name: str | None, default_name: str | None, robot_name: str | None
) -> FormatOption:
    """Return the notation that the caller, the file or the cell specifies. Its value is None if none of them does."""
    option = FormatOption.from_sources(table.path, "notation", explicit_name, default_name, NOTATIONS)
    if declared_name := read_declared_notation(table):
        if explicit_name and not is_equivalent_notation(explicit_name, declared_name):
            raise UserError(
                f"{table.path}: states its notation as {declared_name}, but {option.source} specifies {explicit_name}.",
                parameters=["notation"],
            )
        return replace(option, value=declared_name, source=_FILE_SOURCE, is_explicit=True)
    if explicit_name:
        return option
    header_names = list_header_notations(table.column_names)
    writer_name = detect_writer_notation(table)
    if writer_name is not None and writer_name in header_names:
        if default_name in header_names and default_name != writer_name:
            raise _make_ambiguity_error(table, [writer_name, default_name])
        return replace(option, value=writer_name, source=_FILE_SOURCE)
    if default_name is None and robot_name in header_names:
        return replace(option, value=robot_name)
    return option


def _select_notation_by_values(table: PoseTable, names: list[str], unit_option: FormatOption, is_flange: bool) -> str:
    """Return the first of the notations `names` if the choice cannot change the poses. Otherwise, raise UserError."""
    poses_by_name = _decode_candidates(table, names, unit_option, is_flange)
    # Only the unit of roll, pitch and yaw is open. Elsewhere, the last valid name may not be the vendor's convention.
    is_exhaustive = len(poses_by_name) == len(names) or names[0] == "rpy"
    if not is_exhaustive or len(_remove_duplicates(poses_by_name)) > 1:
        raise _make_ambiguity_error(table, names)
    return next(iter(poses_by_name))


def _decode_candidates(
    table: PoseTable, names: list[str], unit_option: FormatOption, is_flange: bool
) -> dict[str, Pose]:
    """Decode in each notation that is valid with some length unit. If none is, raise the first one's UserError."""
    poses_by_name = {}
    errors = []
    units: list[str | None] = [unit_option.value] if unit_option.value else [None, *METERS_PER_UNIT]
    for name in names:
        notation_option = FormatOption.from_sources(table.path, "notation", name, None, NOTATIONS)
        for unit in units:
            try:
                poses_by_name[name] = decode_poses(table, notation_option, replace(unit_option, value=unit), is_flange)
                break
            except UserError as error:
                errors.append(error)
    if not poses_by_name:
        raise errors[0]
    return poses_by_name


def _remove_duplicates(poses_by_name: dict[str, Pose]) -> dict[str, Pose]:
    """Keep the first of any notations that give the same poses."""
    distinct: dict[str, Pose] = {}
    for name, poses in poses_by_name.items():
        if not any(np.allclose(poses, kept_poses, rtol=0, atol=1e-6) for kept_poses in distinct.values()):
            distinct[name] = poses
    return distinct


def _make_ambiguity_error(table: PoseTable, names: Sequence[str]) -> UserError:
    return UserError(
        f"{table.path}: the header fits several notations, which give different poses. "
        f"Set notation to one of: {', '.join(names)}.",
        parameters=["notation"],
    )


def _build_pose_rows(table: PoseTable, poses: Pose, require_images: bool) -> list[PoseRow]:
    path = table.path
    rows = table.rows
    column_names = table.column_names
    label_indices = {name: column_names.index(name) for name in LABEL_COLUMNS if name in column_names}
    filename_indices = [
        index
        for index, cell in enumerate(rows[0].cells)
        if re.search(r"\.[a-z]{3,4}$", cell.lower()) and column_names[index] != "depth"
    ]
    if "image" not in label_indices and len(filename_indices) == 1:
        label_indices["image"] = filename_indices[0]
    is_file = cache(Path.is_file)
    pose_rows = []
    for (line, cells), pose in zip(rows, poses, strict=True):
        labels = {name: cells[index] for name, index in label_indices.items() if cells[index]}
        image_path = _resolve_path(path, labels.pop("image")) if "image" in labels else None
        if require_images and image_path is None:
            raise UserError(f"{path}: line {line}: names no image. Put its path in a column named image.")
        if require_images and not is_file(image_path):
            raise UserError(
                f"{path}: line {line}: image: {image_path} is not a file. Use a path relative to the CSV file."
            )
        depth_name = labels.pop("depth", None)  # A number there is a length, not a file.
        depth_path = None if depth_name is None or is_number(depth_name) else _resolve_path(path, depth_name)
        pose_rows.append(PoseRow(line=line, pose=pose, image=image_path, depth=depth_path, **labels))
    return pose_rows


def _resolve_path(pose_file: Path, cell: str) -> Path:
    return pose_file.parent / cell.replace("\\", "/")
