"""Conversion of a tokenized pose file to poses, given its notation."""

from pathlib import Path

import numpy as np

from activepose.capture.notations import Notation
from activepose.capture.pose_frames import FRAME_LABELS, describe_frame_error
from activepose.capture.pose_headers import (
    END_EFFECTOR_COLUMNS,
    FormatOption,
    convert_angle_units,
    parse_column_header,
    resolve_length_unit,
    resolve_pose_columns,
)
from activepose.capture.pose_tables import (
    PoseTable,
    check_no_summary_row,
    check_no_thousands_separator,
    is_number,
    parse_values,
)
from activepose.errors import UserError
from activepose.geometry.poses import Array, Pose, invert_pose
from activepose.scenes.pose_formats import InvalidPoseError, PositionOutOfRangeError

_TOOL_OFFSET_COLUMNS = tuple(f"ftee{index}" for index in range(16))  # Franka's F_T_EE.
# These detect meters that were read as millimeters.
MIN_FLANGE_EXTENT_METERS = 0.02  # No flange stays this close to the base.
MIN_PART_EXTENT_METERS = 0.005  # A part can be near its frame's origin, so this is only what 5 m becomes.


def decode_poses(table: PoseTable, notation_option: FormatOption, unit_option: FormatOption, is_flange: bool) -> Pose:
    """Decode and validate every row's pose.

    Args:
        table: The file.
        notation_option: Its notation.
        unit_option: Its length unit. Without a value, the header's or the vendor's applies.
        is_flange: Whether the poses must be the flange's.

    Returns:
        (rows, 4, 4) poses in meters.

    Raises:
        UserError: If the file is invalid under these options.
    """
    path = table.path
    rows = table.rows
    _check_frames(table, is_flange)
    is_numeric = [is_number(cell) for cell in rows[0].cells]
    notation, column_indices, vendor_unit = resolve_pose_columns(path, table.column_names, is_numeric, notation_option)
    values = parse_values(path, rows, column_indices, table.header)
    check_no_summary_row(path, rows, values)

    pose_headers = [table.header[index] for index in column_indices]
    length_unit = resolve_length_unit(path, pose_headers, unit_option) or vendor_unit
    convert_angle_units(path, values, pose_headers, notation, notation_option.is_explicit)
    if length_unit is None:
        raise UserError(
            f"{path}: the length unit is unspecified. Set units to m or mm, or name a column like x_mm.",
            parameters=["units"],
        )
    if length_unit == "mm":
        check_no_thousands_separator(path, rows, column_indices)

    poses = _convert_values(table, notation, values, length_unit)
    if is_flange and table.column_names[column_indices[0]] == END_EFFECTOR_COLUMNS[0]:
        poses = poses @ invert_pose(_read_tool_offsets(table, notation, length_unit))
    _check_extent(path, poses, length_unit, pose_headers, is_flange)
    return poses


def _convert_values(table: PoseTable, notation: Notation, values: Array, length_unit: str) -> Pose:
    try:
        return notation.poses(values, length_unit)
    except InvalidPoseError as error:
        message = f"{table.path}: line {table.rows[error.row_index].line}: {error}. It was read as {notation.name}."
        if isinstance(error, PositionOutOfRangeError):
            raise UserError(
                f"{message} If the file is in millimeters, set units to mm.", parameters=["units"]
            ) from None
        raise UserError(f"{message} Check that row.") from None


def _read_tool_offsets(table: PoseTable, notation: Notation, length_unit: str) -> Pose:
    """Return each row's `flange_from_end_effector`, from Franka's F_T_EE columns."""
    if not set(_TOOL_OFFSET_COLUMNS) <= set(table.column_names):
        raise UserError(
            f"{table.path}: O_T_EE is the end effector's pose, not the flange's. Add the robot state's F_T_EE in the "
            "columns F_T_EE_0 to F_T_EE_15. If F_T_EE is the identity, rename O_T_EE to O_T_F instead."
        )
    column_indices = [table.column_names.index(name) for name in _TOOL_OFFSET_COLUMNS]
    values = parse_values(table.path, table.rows, column_indices, table.header)
    return _convert_values(table, notation, values, length_unit)


def _check_frames(table: PoseTable, is_flange: bool) -> None:
    if frame_error := describe_frame_error(table.labeled_frames, is_flange):
        raise UserError(f"{table.path}: a pose {frame_error}.")
    for index, name in enumerate(table.column_names):
        if name in FRAME_LABELS:
            for line, cells in table.rows:
                if frame_error := describe_frame_error([(name, cells[index])], is_flange):
                    raise UserError(f"{table.path}: line {line}: {frame_error}.")


def _check_extent(path: Path, poses: Pose, length_unit: str, pose_headers: list[str], is_flange: bool) -> None:
    """Reject positions so small that the file must be in meters, not millimeters."""
    extent = np.abs(poses[:, :3, 3]).max()
    if is_flange and extent < MIN_FLANGE_EXTENT_METERS:
        raise UserError(
            f"{path}: read in {length_unit}, the flange is never more than {1000 * extent:.3g} mm from the robot's "
            "base. If the file is in meters, set units to m.",
            parameters=["units"],
        )
    header_states_mm = any(parse_column_header(cell)[1] == "mm" for cell in pose_headers)
    if not is_flange and length_unit == "mm" and 0 < extent < MIN_PART_EXTENT_METERS and not header_states_mm:
        raise UserError(
            f"{path}: read in mm, no pose is more than {1000 * extent:.3g} mm from the origin. "
            "If that is correct, name the columns like x_mm. If the file is in meters, set units to m.",
            parameters=["units"],
        )
