"""Resolution of a pose file's notation and units from its header, the caller's arguments and the cell file."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from activepose.capture.notations import NOTATIONS, Notation, is_equivalent_notation
from activepose.errors import UserError
from activepose.geometry.poses import Array
from activepose.scenes.pose_formats import METERS_PER_UNIT

LABEL_COLUMNS = ("image", "depth", "group", "transform", "part")
_UNIT_SUFFIX_PATTERN = r"[\s_/([]+(mm|m|cm|in|inch|deg|degrees|°|rad|radians|millimet(?:er|re)s|met(?:er|re)s)[\s)\]]*$"
_UNIT_BY_PREFIX = {"mil": "mm", "met": "m", "°": "deg"}  # Any other unit is abbreviated to its first three letters.
_ANGLE_UNITS = ("deg", "rad")
_COLUMN_SYNONYMS = {
    r"(image|img|picture|photo|file)(file)?(name|path)?|path": "image",
    r"depth(image|img|map)?(file)?(name|path)?": "depth",
    r"(?:t|p|pos|position|translation|tcp)([xyz])": r"\1",
    r"(?:quat|quaternion|orientation)([wxyz])": r"q\1",
}
_ROTATION_COLUMNS = {"rx", "ry", "rz", *"abcwpr", "qw", "qx", "qy", "qz", "roll", "pitch", "yaw"}
_ROLL_PITCH_YAW_NAMES = ("rpy", "rpy-rad")
END_EFFECTOR_COLUMNS = tuple(f"otee{index}" for index in range(16))  # Franka's O_T_EE.
# Notation names with the columns that identify them. For one notation, the first match wins.
_KNOWN_HEADERS = [
    *(
        (name, NOTATIONS[name].columns)
        for name in (
            "ur",
            "franka",
            "kuka",
            "mitsubishi",
            "doosan",
            "fanuc",
            "abb",
            "quat-wxyz",
            *_ROLL_PITCH_YAW_NAMES,
        )
    ),
    *((name, NOTATIONS[name].alternative_columns) for name in _ROLL_PITCH_YAW_NAMES),
    ("franka", END_EFFECTOR_COLUMNS),
    *(
        ("matrix", tuple(f"{letter}{row + base}{column + base}" for row in range(row_count) for column in range(4)))
        for row_count in (4, 3)
        for letter in "mt"
        for base in (0, 1)
    ),
    ("matrix", ("r11", "r12", "r13", "x", "r21", "r22", "r23", "y", "r31", "r32", "r33", "z")),
]


@dataclass(frozen=True)
class FormatOption:
    """A notation or unit that is specified outside the pose file.

    Attributes:
        option_name: The parameter of `read_poses`: "notation" or "units".
        value: The value, or None if it is unspecified.
        source: Where the value comes from, for error messages.
        is_explicit: Whether the value was specified for this file, as opposed to being a default.
    """

    option_name: str
    value: str | None
    source: str
    is_explicit: bool

    @classmethod
    def from_sources(
        cls,
        path: Path,
        option_name: str,
        explicit_value: str | None,
        default_value: str | None,
        valid_values: Collection[str],
    ) -> FormatOption:
        """Take the caller's `explicit_value`, or else the cell file's `default_value`.

        Raises:
            UserError: If the value is not in `valid_values`.
        """
        value = explicit_value or default_value
        source = f"the {option_name} argument" if explicit_value else "the cell file"
        if value is not None and value not in valid_values:
            raise UserError(
                f'{path}: {source} specifies "{value}". Expected one of: {", ".join(valid_values)}.',
                parameters=[option_name] if explicit_value else [],
            )
        return cls(option_name=option_name, value=value, source=source, is_explicit=bool(explicit_value))

    def make_conflict_error(self, path: Path, columns: str, header_value: str) -> UserError:
        """Build the error for header `columns` that imply `header_value` instead of this option's value."""
        return UserError(
            f"{path}: the header's {columns} means {header_value}, but {self.source} specifies {self.value}. "
            f"Set {self.option_name} to {header_value}, or correct the header.",
            parameters=[self.option_name],
        )


def parse_column_header(header_text: str) -> tuple[str, str | None]:
    """Return a column's canonical name and its unit, if any: "Position X [mm]" gives ("x", "mm")."""
    name = header_text.lower()
    unit = None
    if suffix := re.search(_UNIT_SUFFIX_PATTERN, name):
        name = name[: suffix.start()]
        unit_prefix = suffix[1][:3]
        unit = _UNIT_BY_PREFIX.get(unit_prefix, unit_prefix)
    name = re.sub(r"[\W_]", "", name)
    for pattern, template in _COLUMN_SYNONYMS.items():
        if synonym := re.fullmatch(pattern, name):
            name = synonym.expand(template)
    return name, unit


def list_header_notations(column_names: Sequence[str]) -> list[str]:
    """Return the notations that have all their columns among the canonical `column_names`.

    Roll, pitch and yaw columns count only if no other columns hold the rotation, because their unit is often unknown.
    """
    other_columns = [name for name in column_names if name != "roll"]
    return list(_match_known_headers(other_columns) or _match_known_headers(column_names))


def resolve_pose_columns(
    path: Path, column_names: Sequence[str], is_numeric: Sequence[bool], notation_option: FormatOption
) -> tuple[Notation, list[int], str | None]:
    """Determine which columns hold the pose, and in which notation.

    Args:
        path: The pose file, for error messages.
        column_names: The canonical name of each column.
        is_numeric: For each column, whether its first cell is a number.
        notation_option: The selected notation. Its value is None only if `list_header_notations` is empty.

    Returns:
        The notation, the indices of its columns in its order, and the vendor's length unit, if it has one.

    Raises:
        UserError: If the header identifies no pose, or contradicts the selected notation.
    """
    requested = NOTATIONS.get(notation_option.value or "")
    header_matches = _match_known_headers(column_names)
    if requested and requested.alternative_columns and set(requested.alternative_columns) <= set(column_names):
        header_matches.setdefault(requested.name, list(requested.alternative_columns))
    compatible_names = [name for name in header_matches if requested and is_equivalent_notation(name, requested.name)]
    if compatible_names:
        notation = NOTATIONS[compatible_names[0]]
        pose_columns = header_matches[notation.name]
        for name in (*pose_columns, *LABEL_COLUMNS):
            if column_names.count(name) > 1:
                raise UserError(f"{path}: the header has two columns for {name}. Keep one of them.")
        vendor_unit = requested.unit if requested and requested.unit else notation.unit
        return notation, [column_names.index(name) for name in pose_columns], vendor_unit
    if header_matches:
        pose_columns = next(iter(header_matches.values()))
        names = [name for name, columns in header_matches.items() if columns == pose_columns]
        raise notation_option.make_conflict_error(path, ",".join(pose_columns), " or ".join(names))

    indices = [index for index, name in enumerate(column_names) if is_numeric[index] and name not in LABEL_COLUMNS]
    if requested and requested.is_valid_value_count(len(indices)) and _ROTATION_COLUMNS.isdisjoint(column_names):
        return requested, indices, requested.unit
    raise _make_unknown_columns_error(path, column_names, len(indices), requested)


def resolve_length_unit(path: Path, pose_headers: Sequence[str], unit_option: FormatOption) -> str | None:
    """Return the length unit that the pose columns' header cells or `unit_option` specify, if either does.

    Raises:
        UserError: If the units are mixed, unsupported or contradictory.
    """
    cells_by_unit = {unit: cell for unit, cell in _index_by_unit(pose_headers).items() if unit not in _ANGLE_UNITS}
    if len(cells_by_unit) > 1 or cells_by_unit.keys() - METERS_PER_UNIT.keys():
        raise UserError(
            f"{path}: the header has {' and '.join(cells_by_unit.values())}. Give all lengths in m or all in mm."
        )
    for unit, cell in cells_by_unit.items():
        if unit_option.value not in (None, unit):
            raise unit_option.make_conflict_error(path, cell, unit)
    return next(iter(cells_by_unit), unit_option.value)


def convert_angle_units(
    path: Path, values: Array, pose_headers: Sequence[str], notation: Notation, is_notation_explicit: bool
) -> None:
    """Convert angles in place from the header's unit to the notation's.

    Args:
        path: The pose file, for error messages.
        values: (rows, columns) values in the notation's column order.
        pose_headers: The header cell of each of those columns.
        notation: The file's notation.
        is_notation_explicit: Whether the caller named it. Only then is `rx_deg` read as a rotation vector.

    Raises:
        UserError: If the units are mixed, or the columns could be Euler angles.
    """
    cells_by_unit = {unit: cell for unit, cell in _index_by_unit(pose_headers).items() if unit in _ANGLE_UNITS}
    if len(cells_by_unit) > 1:
        raise UserError(f"{path}: the header has {' and '.join(cells_by_unit.values())}. Give all angles in one unit.")
    if "deg" in cells_by_unit and notation.angle_unit == "rad":
        if "rx" in notation.columns and not is_notation_explicit:
            raise UserError(
                f"{path}: {cells_by_unit['deg']} is in degrees, so it may be an Euler angle. Set notation to rpy for "
                "rotations about the fixed x, y and z axes, or to rotvec for a rotation vector in degrees.",
                parameters=["notation"],
            )
        values[:, 3:] = np.radians(values[:, 3:])
    if "rad" in cells_by_unit and notation.angle_unit == "deg":
        values[:, 3:] = np.degrees(values[:, 3:])


def _index_by_unit(header_cells: Sequence[str]) -> dict[str, str]:
    """Map each unit in the header to the last cell that states it."""
    return {unit: cell for cell in header_cells if (unit := parse_column_header(cell)[1])}


def _match_known_headers(column_names: Sequence[str]) -> dict[str, list[str]]:
    """Map each notation whose columns are all present to their canonical names."""
    matches: dict[str, list[str]] = {}
    for name, columns in _KNOWN_HEADERS:
        pose_columns = [parse_column_header(column)[0] for column in columns]
        has_joint_angles = name == "abb" and "q5" in column_names  # q1 to q6 are joints, not a quaternion.
        if has_joint_angles or not set(pose_columns) <= set(column_names):
            continue
        if name == "quat-wxyz" and column_names.index("qw") > column_names.index("qx"):
            matches.setdefault("quat-xyzw", list(NOTATIONS["quat-xyzw"].columns))
        else:
            matches.setdefault(name, pose_columns)
    return matches


def _make_unknown_columns_error(
    path: Path, column_names: Sequence[str], value_count: int, requested: Notation | None
) -> UserError:
    parameters = []
    if requested:
        hint = f"Name its columns {requested.column_summary}"
    elif _ROTATION_COLUMNS.intersection(column_names):
        hint = "Name the columns x,y,z and then rx,ry,rz or a,b,c or w,p,r or roll,pitch,yaw or qw,qx,qy,qz"
    else:
        hint = f"Set notation to one of: {', '.join(NOTATIONS)}"
        parameters = ["notation"]
    return UserError(f"{path}: no header identifies the {value_count} numbers in a row. {hint}.", parameters=parameters)
