"""Pose formats: conversion between 4x4 matrices and the vendors' rows of numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from activepose.errors import ActivePoseError
from activepose.geometry.poses import Array, Pose
from activepose.geometry.units import UNIT_TO_METERS
from activepose.scenes.fields import MAX_SCENE_LENGTH, compute_euler_degrees

METERS_PER_UNIT = {unit: UNIT_TO_METERS[unit] for unit in ("m", "mm")}  # The length units that robots use.
ROTATION_ROUNDING_TOLERANCE = 0.005  # Admits a quaternion or matrix that was rounded to three decimals.


class InvalidPoseError(ActivePoseError, ValueError):
    """Values that do not describe a rigid pose.

    Attributes:
        row_index: The index of the first invalid row of a batch.
    """

    def __init__(self, message: str, row_index: int = 0) -> None:
        super().__init__(message)
        self.row_index = row_index


class PositionOutOfRangeError(InvalidPoseError):
    """A position beyond any robot's reach, which usually means that millimeters were read as meters."""


@dataclass(frozen=True)
class PoseFormat:
    """A convention for writing a pose as a row of numbers.

    Attributes:
        name: Its key in `POSE_FORMATS`.
        columns: The names of the values, in order.
        unit: The vendor's length unit, or None for a vendor-neutral notation.
        decode: Converts (n, columns) values to (n, 3) positions and n rotations.
        encode: Converts a pose to its values.
        format_string: The `str.format` template of the values.
        angle_unit: "deg" or "rad", or None if the values contain no angles.
        alternative_columns: Other names for `columns` that teach pendants show.
    """

    name: str
    columns: tuple[str, ...]
    unit: str | None
    decode: Callable[[Array], tuple[Array, Rotation]]
    encode: Callable[[Pose], ArrayLike]
    format_string: str
    angle_unit: str | None = None
    alternative_columns: tuple[str, ...] = ()

    def pose(self, values: ArrayLike, unit: str | None = None) -> Pose:
        """Convert one row of values to a (4, 4) pose in meters. See `poses`."""
        rows = np.reshape(np.asarray(values, float), (1, -1))
        return self.poses(rows, unit)[0]

    def poses(self, rows: Array, unit: str | None = None) -> Pose:
        """Convert rows of values to poses.

        Args:
            rows: (n, columns) values.
            unit: Their length unit, "m" or "mm"; by default the vendor's.

        Returns:
            (n, 4, 4) poses in meters.

        Raises:
            InvalidPoseError: If a row is not a pose, or the unit is unknown.
        """
        if not self.is_valid_value_count(rows.shape[1]):
            raise InvalidPoseError(
                f"has {rows.shape[1]} numbers, but {self.name} has {len(self.columns)}: {self.column_summary}"
            )
        _check_rows(np.asarray(np.isfinite(rows).all(axis=1)), lambda _: "has a number that is not finite")
        with np.errstate(over="ignore", invalid="ignore"):  # Values that overflow also fail the decoder's checks.
            positions, rotations = self.decode(rows)
        max_coordinates = np.abs(positions).max(axis=1)
        unit = self._resolve_unit(unit)
        _check_rows(
            max_coordinates * METERS_PER_UNIT[unit] <= MAX_SCENE_LENGTH,
            lambda index: f"has a coordinate of {max_coordinates[index]:g} {unit}, beyond any robot's reach",
            PositionOutOfRangeError,
        )
        poses = np.tile(np.eye(4), (len(rows), 1, 1))
        poses[:, :3, :3] = rotations.as_matrix()
        poses[:, :3, 3] = positions * METERS_PER_UNIT[unit]
        return poses

    def values(self, pose: Pose, unit: str | None = None) -> tuple[float, ...]:
        """Convert a (4, 4) pose in meters to its values, with lengths in `unit`, by default the vendor's."""
        scaled_pose = np.array(pose, float)
        scaled_pose[:3, 3] /= METERS_PER_UNIT[self._resolve_unit(unit)]
        return tuple(np.ravel(self.encode(scaled_pose)).tolist())

    def text(self, pose: Pose) -> str:
        """Format a pose in the syntax of the vendor's programs. A vendor-neutral notation uses meters."""
        return self.format_string.format(*self.values(pose, self.unit or "m"))

    def is_valid_value_count(self, value_count: int) -> bool:
        """Return whether a row may have `value_count` values. A row-major matrix may omit its last row."""
        return value_count == len(self.columns) or (self.decode is _decode_row_major and value_count == 12)

    @property
    def column_summary(self) -> str:
        """The column names for an error message, abbreviated for a matrix."""
        return ", ".join(self.columns) if len(self.columns) < 8 else f"{self.columns[0]} to {self.columns[-1]}"

    def _resolve_unit(self, unit: str | None) -> str:
        unit = unit or self.unit
        if unit is None or unit not in METERS_PER_UNIT:
            raise InvalidPoseError(f"{self.name} needs a unit, one of: {', '.join(METERS_PER_UNIT)}")
        return unit


def _check_rows(
    is_valid: Array, describe_row: Callable[[int], str], error_type: type[InvalidPoseError] = InvalidPoseError
) -> None:
    if not is_valid.all():
        row_index = int(np.argmin(is_valid))
        raise error_type(describe_row(row_index), row_index)


def _decode_rotation_vector(rows: Array) -> tuple[Array, Rotation]:
    rotation_vectors = rows[:, 3:]
    angles = np.linalg.norm(rotation_vectors, axis=1)
    _check_rows(
        angles <= 2 * math.pi + ROTATION_ROUNDING_TOLERANCE,
        lambda index: f"has a rotation vector of length {angles[index]:g}, over 2 pi, so it is not in radians",
    )
    return rows[:, :3], Rotation.from_rotvec(rotation_vectors)


def _decode_euler_angles(axes: str, rows: Array) -> tuple[Array, Rotation]:
    angles = rows[:, 3:]
    _check_rows(np.abs(angles).max(axis=1) <= 360, lambda _: "has an angle of over 360 degrees")
    return rows[:, :3], Rotation.from_euler(axes, angles, degrees=True)


def _decode_roll_pitch_yaw_radians(rows: Array) -> tuple[Array, Rotation]:
    angles = rows[:, 3:]
    _check_rows(
        np.abs(angles).max(axis=1) <= 2 * math.pi + ROTATION_ROUNDING_TOLERANCE,
        lambda _: "has an angle of over 2 pi, so it is not in radians",
    )
    return rows[:, :3], Rotation.from_euler("xyz", angles)


def _decode_quaternion(scalar_first: bool, rows: Array) -> tuple[Array, Rotation]:
    quaternions = rows[:, 3:]
    norms = np.linalg.norm(quaternions, axis=1)
    _check_rows(
        np.abs(norms - 1) < ROTATION_ROUNDING_TOLERANCE,
        lambda index: f"has a quaternion of length {norms[index]:.4g}, not 1",
    )
    return rows[:, :3], Rotation.from_quat(quaternions, scalar_first=scalar_first)


def _decode_row_major(rows: Array, order_name: str = "row by row") -> tuple[Array, Rotation]:
    matrices = rows.reshape(len(rows), -1, 4)  # (n, 3, 4) or (n, 4, 4)
    rotations = matrices[:, :3, :3]
    orthogonality_errors = np.abs(rotations @ rotations.mT - np.eye(3))
    last_row_errors = np.abs(matrices[:, 3:] - (0, 0, 0, 1))
    is_rigid = (orthogonality_errors < ROTATION_ROUNDING_TOLERANCE).all(axis=(1, 2))
    is_rigid &= np.linalg.det(rotations) > 0
    is_rigid &= (last_row_errors < 1e-6).all(axis=(1, 2))
    _check_rows(is_rigid, lambda _: f"is not a rigid pose when read {order_name}")
    return matrices[:, :3, 3], Rotation.from_matrix(rotations)


def _decode_column_major(rows: Array) -> tuple[Array, Rotation]:
    return _decode_row_major(rows.reshape(-1, 4, 4).mT.reshape(-1, 16), "column by column")


def _make_encoder(encode_rotation: Callable[[Rotation], Array]) -> Callable[[Pose], ArrayLike]:
    return lambda pose: [*pose[:3, 3], *encode_rotation(Rotation.from_matrix(pose[:3, :3]))]


def _make_format_string(value_count: int, decimals: int = 6) -> str:
    return ", ".join([f"{{:z.{decimals}f}}"] * value_count)


def _make_euler_format(name: str, angle_columns: Sequence[str], axes: str, format_string: str) -> PoseFormat:
    return PoseFormat(
        name=name,
        columns=(*"xyz", *angle_columns),
        unit="mm",
        decode=partial(_decode_euler_angles, axes),
        encode=_make_encoder(partial(compute_euler_degrees, axes=axes)),
        format_string=format_string,
        angle_unit="deg",
    )


def _make_quaternion_format(order: str) -> PoseFormat:
    scalar_first = order[0] == "w"
    return PoseFormat(
        name=f"quat-{order}",
        columns=(*"xyz", *(f"q{axis}" for axis in order)),
        unit=None,
        decode=partial(_decode_quaternion, scalar_first),
        encode=_make_encoder(lambda rotation: rotation.as_quat(canonical=True, scalar_first=scalar_first)),
        format_string=_make_format_string(7),
    )


_ROTATION_VECTOR_FORMAT = PoseFormat(
    name="rotvec",
    columns=("x", "y", "z", "rx", "ry", "rz"),
    unit=None,
    decode=_decode_rotation_vector,
    encode=_make_encoder(Rotation.as_rotvec),
    format_string=_make_format_string(6),
    angle_unit="rad",
)
_ROLL_PITCH_YAW_FORMAT = replace(
    _make_euler_format("rpy", ("roll", "pitch", "yaw"), "xyz", _make_format_string(6)),
    unit=None,
    alternative_columns=_ROTATION_VECTOR_FORMAT.columns,
)
_POSITION_AND_ANGLES_FORMAT = f"{_make_format_string(3, decimals=3)}, {_make_format_string(3, decimals=4)}"
POSE_FORMATS: dict[str, PoseFormat] = {
    pose_format.name: pose_format
    for pose_format in (
        replace(_ROTATION_VECTOR_FORMAT, name="ur", unit="m", format_string=f"p[{_make_format_string(6)}]"),
        PoseFormat(
            name="franka",
            columns=tuple(f"O_T_F_{index}" for index in range(16)),
            unit="m",
            decode=_decode_column_major,
            encode=np.transpose,
            format_string=f"[{_make_format_string(16)}]",
        ),
        # In SciPy, uppercase axes are intrinsic and lowercase axes extrinsic, so both ZYX and xyz are Rz Ry Rx.
        _make_euler_format(
            "kuka", "abc", "ZYX", "{{X {:z.3f}, Y {:z.3f}, Z {:z.3f}, A {:z.4f}, B {:z.4f}, C {:z.4f}}}"
        ),
        _make_euler_format("mitsubishi", "abc", "xyz", f"({_POSITION_AND_ANGLES_FORMAT})"),
        replace(
            _make_euler_format("doosan", "abc", "ZYZ", f"posx({_POSITION_AND_ANGLES_FORMAT})"),
            alternative_columns=tuple("xyzwpr"),
        ),
        _make_euler_format("fanuc", "wpr", "xyz", "X {:z.3f}  Y {:z.3f}  Z {:z.3f}  W {:z.4f}  P {:z.4f}  R {:z.4f}"),
        replace(
            _make_quaternion_format("wxyz"),
            name="abb",
            columns=("x", "y", "z", "q1", "q2", "q3", "q4"),
            unit="mm",
            format_string=f"[[{_make_format_string(3, decimals=3)}], [{_make_format_string(4)}]]",
        ),
        _ROTATION_VECTOR_FORMAT,
        _ROLL_PITCH_YAW_FORMAT,
        replace(
            _ROLL_PITCH_YAW_FORMAT,
            name="rpy-rad",
            decode=_decode_roll_pitch_yaw_radians,
            encode=_make_encoder(lambda rotation: np.radians(compute_euler_degrees(rotation))),
            angle_unit="rad",
        ),
        _make_quaternion_format("wxyz"),
        _make_quaternion_format("xyzw"),
        PoseFormat(
            name="matrix",
            columns=tuple(f"m{row}{column}" for row in range(4) for column in range(4)),
            unit=None,
            decode=_decode_row_major,
            encode=np.ravel,
            format_string=_make_format_string(16),
        ),
    )
}
