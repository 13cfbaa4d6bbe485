"""Pose notations: the pose formats, with a parser for what an operator types or pastes."""

import re
from dataclasses import dataclass

import numpy as np

from activepose.capture.pose_frames import describe_frame_error, find_labeled_frames
from activepose.geometry.poses import Pose
from activepose.scenes.pose_formats import (
    METERS_PER_UNIT,
    POSE_FORMATS,
    InvalidPoseError,
    PoseFormat,
    PositionOutOfRangeError,
)

_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
# Program syntax that identifies a vendor whose labels, or lack of labels, other notations share.
_VENDOR_SYNTAX_PATTERNS = {
    "ur": r"\bp\[[^][]*,",
    "kuka": r"\{\s*(e6pos\s*:\s*|pos\s*:\s*|frame\s*:\s*)?x\s+[-+.\d]|\be6pos\b",
    "doosan": r"\bposx\s*\(",
    "mitsubishi": r"\)\s*\(\s*\d+\s*,\s*\d+\s*\)",
}
_NEUTRAL_EQUIVALENTS = {"ur": "rotvec", "abb": "quat-wxyz"}


@dataclass(frozen=True)
class Notation(PoseFormat):
    """A pose format that also parses the vendor's syntax."""

    def parse(self, text: str) -> Pose:
        """Parse a typed or pasted pose.

        Args:
            text: The values, optionally labeled. Lengths are in the unit of `text()` unless one has the suffix m or mm.

        Returns:
            (4, 4) pose in meters.

        Raises:
            InvalidPoseError: If `text` is not a pose in this notation, or names a user frame or a tool.
        """
        if frame_error := describe_frame_error(find_labeled_frames(text), is_flange=True):
            raise InvalidPoseError(frame_error)
        text = _normalize_typed_text(text)
        if "o_t_ee" in text:
            raise InvalidPoseError("is O_T_EE, the end effector's pose. The flange's is O_T_EE times F_T_EE's inverse")
        units = set(re.findall(r"(?<![a-z_])(mm|cm|m|in)\b(?!\s*[:=])", text))
        if len(units) > 1 or units - set(METERS_PER_UNIT):
            raise InvalidPoseError(f"has lengths in {' and '.join(sorted(units))}. Give them all in m or all in mm")
        syntax_hint = f"Write it like this: {self.text(np.eye(4))}"
        for name, pattern in _VENDOR_SYNTAX_PATTERNS.items():
            if re.search(pattern, text) and not is_equivalent_notation(name, self.name):
                raise InvalidPoseError(f"has the syntax of {name}, but the notation is {self.name}. {syntax_hint}")
        wrong_angle_unit = r"\d\s*(deg|°)" if self.angle_unit == "rad" else r"\d\s*rad"
        if re.search(wrong_angle_unit, text):
            raise InvalidPoseError(f"has angles in another unit than {self.name}'s. {syntax_hint}")
        unit = units.pop() if units else self.unit or "m"
        try:
            return self.pose(self._extract_values(text), unit)
        except InvalidPoseError as error:
            is_unit_missing = isinstance(error, PositionOutOfRangeError) and unit == "m"
            hint = 'Put "mm" after millimeters' if is_unit_missing else syntax_hint
            raise InvalidPoseError(f"{error}. {hint}") from None

    def _extract_values(self, text: str) -> list[float]:
        # Labels may be in any order, and mixed with others, such as KUKA's S and T.
        labeled_value_pattern = rf"\b([a-z]+\d*)(?:\s*[:=]\s*|\s+|(?<=[a-z])(?=[-+\d]))({_NUMBER_PATTERN})"
        values_by_label = dict(re.findall(labeled_value_pattern, text))
        for columns in filter(None, (self.columns, self.alternative_columns)):
            if set(columns) <= set(values_by_label):
                return [float(values_by_label[column]) for column in columns]
        foreign_labels = set(values_by_label) & (_COLUMN_LABELS - set(self.columns))
        if foreign_labels:
            raise InvalidPoseError(
                f"has {', '.join(sorted(foreign_labels))}, but {self.name} has {self.column_summary}"
            )
        if self.name == "abb" and (robtarget_pose := re.search(r"\[\s*\[[^][]*]\s*,\s*\[[^][]*]", text)):
            text = robtarget_pose[0]  # Drops the arm configuration and the external axes.
        if self.name == "mitsubishi" and (position := re.search(r"\((?:[^(),]+,){5}[^(),]+", text)):
            text = position[0]  # Drops the additional axes and the structure flags.
        if text.count("=") == 1:
            text = text.rpartition("=")[2]
        values = []
        for token in re.findall(r"[^\s,;:=()[\]{}\"']+", text):
            if token[0] in "+-.0123456789":
                number = re.fullmatch(rf"({_NUMBER_PATTERN})(?:mm|m|rad|deg|°)?", token)
                if number is None:
                    raise InvalidPoseError("has a mistyped number")
                values.append(float(number[1]))
        return values


def is_equivalent_notation(name_a: str, name_b: str) -> bool:
    """Return whether two notations have the same values, apart from their default length unit."""
    return _NEUTRAL_EQUIVALENTS.get(name_a, name_a) == _NEUTRAL_EQUIVALENTS.get(name_b, name_b)


def _normalize_typed_text(text: str) -> str:
    """Convert to lowercase, with ASCII minus signs and decimal points."""
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    is_semicolon_separated = ";" in text.strip(" ;")
    is_space_separated = re.search(r"\d\s+[-+\da-z]", text) and not re.search(r",\s|\.\d", text)
    if is_semicolon_separated or is_space_separated:  # A comma between digits is then a decimal mark.
        return re.sub(r"(?<=\d),(?=\d)", ".", text)
    return text


NOTATIONS = {name: Notation(**vars(pose_format)) for name, pose_format in POSE_FORMATS.items()}
# "p" is excluded because it also prefixes URScript's pose literal, p[...].
_COLUMN_LABELS = {column for notation in NOTATIONS.values() for column in notation.columns} - {"p"}
